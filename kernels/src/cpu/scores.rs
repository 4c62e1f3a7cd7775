//! The optional changes to scores. Each is a pass of its own, so one that is off costs one branch.

use std::{hint::select_unpredictable, ops::Range};

use super::{
    call::{Call, Query},
    math::tanh,
    rows::f32_at,
    simd::Simd,
};

/// Caps every score, if the call has a softcap.
#[inline(always)]
pub fn apply_softcap<S: Simd>(simd: S, call: &Call<'_>, scores: &mut [S::Vector]) {
    if call.params.softcap != 0.0 {
        let (cap, reciprocal) =
            (simd.splat(call.params.softcap), simd.splat(call.params.softcap.recip()));
        for score in scores {
            *score = simd.mul(cap, tanh(simd, simd.mul(*score, reciprocal)));
        }
    }
}

/// A query's ALiBi slope, negated, and the key that its distances are counted from.
#[inline(always)]
pub fn alibi_terms(call: &Call<'_>, slopes: &[u8], query: &Query) -> (f32, f32) {
    (-f32_at(slopes, query.head), call.work.sequence.nearest_key(query.token).0 as f32)
}

/// Applies the bias and the boolean mask to one query's scores for `keys`.
///
/// A hidden key's score is replaced rather than added to, so a NaN in its K goes no further.
#[inline(always)]
pub fn apply_tensors(call: &Call<'_>, query: &Query, keys: Range<usize>, scores: &mut [f32]) {
    if let Some(bias) = &call.bias {
        for (score, &bytes) in
            scores.iter_mut().zip(&bias.row(query.index).as_chunks().0[keys.clone()])
        {
            let bias = f32::from_le_bytes(bytes);
            *score = if bias == f32::NEG_INFINITY { bias } else { *score + bias };
        }
    }
    if let Some(mask) = &call.mask {
        for (score, &shown) in scores.iter_mut().zip(&mask.row(query.index)[keys]) {
            *score = select_unpredictable(shown != 0, *score, f32::NEG_INFINITY);
        }
    }
}
