//! Reading the boolean mask and the bias, and the survey that lets a kernel skip what they hide.
//!
//! Where all heads share them, one pass finds each token's first and last shown key before the
//! kernels run. Most masks are solid between the two, and are then never read again.

use heedful_hal::cpu::{Block, CpuLimits, CpuSource};

use super::{
    call::{Bounds, Call},
    element::{Element, F32},
    launch::{Size, params_of},
    leaf::{Keys, LEAF_KEYS, Slots, slot_bits, span},
    rows::{RowLayout, RowsMut},
    simd::Simd,
};
use crate::Spec;

/// Tokens in a block of the survey.
const SURVEY_TOKENS: usize = 16;

/// Reading an entry takes about as long as this many multiply-adds.
const WORK_PER_ENTRY: usize = 4;

/// Whether a survey may pay. With key lists it would read far more than attention does.
pub fn may_survey(spec: &Spec) -> bool {
    (spec.mask || spec.bias) && spec.key_lists.is_none()
}

/// The entries of `row` for a leaf's keys. They are gathered in `spare` unless they lie together.
#[inline(always)]
pub fn entries<'a, const SIZE: usize>(
    row: &'a [u8],
    keys: Keys<'_>,
    spare: &'a mut Option<[[u8; SIZE]; LEAF_KEYS]>,
) -> &'a [u8] {
    let row = row.as_chunks::<SIZE>().0;
    let entries = match keys {
        Keys::From(first) => {
            let (skipped, rest) = ((-first).max(0) as usize, &row[first.max(0) as usize..]);
            match rest.first_chunk() {
                Some(whole) if skipped == 0 => whole,
                _ => {
                    let (spare, len) =
                        (spare.insert([[0; SIZE]; _]), rest.len().min(LEAF_KEYS - skipped));
                    spare[skipped..][..len].copy_from_slice(&rest[..len]);
                    spare
                }
            }
        }
        Keys::Listed(keys) => spare.insert(keys.map(|key| row[key as usize])),
    };
    entries.as_flattened()
}

/// The `index`th vector of a leaf's biases.
#[inline(always)]
pub fn bias_vector<S: Simd>(simd: S, biases: &[u8], index: usize) -> S::Vector {
    let bytes = &biases[index * size_of::<S::Vector>()..][..size_of::<S::Vector>()];
    // SAFETY: the slice is a whole vector.
    unsafe { F32::load(simd, bytes.as_ptr()) }
}

/// The slots whose bias is not `value`.
#[inline(always)]
fn bias_differs<S: Simd>(simd: S, biases: &[u8], value: f32) -> Slots {
    let mut slots = 0;
    for index in 0..LEAF_KEYS / S::LANES {
        let lanes = simd.differing_lanes(bias_vector(simd, biases, index), simd.splat(value));
        slots |= Slots::from(lanes) << (index * S::LANES);
    }
    slots
}

/// The slots that neither the mask nor the bias hides from the row at `index`.
#[inline(always)]
pub fn shown<S: Simd>(simd: S, call: &Call<'_>, index: [usize; 3], keys: Keys<'_>) -> Slots {
    let mut slots = Slots::MAX;
    if let Some(mask) = &call.mask {
        let spare = &mut None;
        let halves = entries::<1>(mask.row(index), keys, spare).as_chunks().0;
        slots = Slots::from(simd.nonzero_bytes(&halves[0]))
            | Slots::from(simd.nonzero_bytes(&halves[1])) << 64;
    }
    if let Some(bias) = &call.bias {
        slots &=
            bias_differs(simd, entries::<4>(bias.row(index), keys, &mut None), f32::NEG_INFINITY);
    }
    slots
}

pub fn survey_size(limits: &CpuLimits, call: &Call<'_>) -> Size {
    let entries = call.batch.sequences.iter().map(|each| each.queries.len * each.visible.len());
    let blocks = call.schedule.tokens.div_ceil(SURVEY_TOKENS);
    Size::new(limits, blocks, entries.sum::<usize>() * WORK_PER_ENTRY)
}

pub fn source<S: Simd>() -> CpuSource {
    CpuSource::new(survey::<S>, 0)
}

/// # Safety
///
/// The block is one of a launch that [`CpuPlan`](super::plan::CpuPlan) made for this program.
unsafe fn survey<S: Simd>(block: Block<'_>) {
    let layout =
        RowLayout { row_bytes: size_of::<Bounds>(), byte_strides: [size_of::<Bounds>(), 0, 0] };
    // SAFETY: the launch was given a call, and only this block's tokens are written.
    let (call, mut all): (&Call<'_>, _) =
        unsafe { (params_of(&block), RowsMut::new(&block.outputs[0], layout)) };
    let (simd, sequences) = (S::token(), &call.batch.sequences);
    let first = block.index[0] as usize * SURVEY_TOKENS;
    for token in first..call.schedule.tokens.min(first + SURVEY_TOKENS) {
        let sequence = &sequences[sequences.partition_point(|each| each.first_query <= token) - 1];
        let query = token - sequence.first_query;
        let index = [sequence.queries.row, sequence.queries.start + query, 0];
        let (mut bounds, mut count) = (Bounds::default(), 0);
        simd.enter(
            #[inline(always)]
            || {
                for keys in call.batch.ranges_of(sequence, query) {
                    for key in keys.clone().step_by(LEAF_KEYS) {
                        let leaf = Keys::From(key as isize);
                        let slots = shown(simd, call, index, leaf)
                            & slot_bits(0..(keys.end - key) as isize);
                        if slots == 0 {
                            continue;
                        }
                        if count == 0 {
                            bounds.start = (key + span(slots, 1).start) as u32;
                        }
                        (bounds.end, count) =
                            ((key + span(slots, 1).end) as u32, count + slots.count_ones());
                        if let (Some(bias), 0) = (&call.bias, bounds.has_bias) {
                            let nonzero = bias_differs(
                                simd,
                                entries::<4>(bias.row(index), leaf, &mut None),
                                0.0,
                            );
                            bounds.has_bias = (slots & nonzero != 0).into();
                        }
                    }
                }
            },
        );
        bounds.has_holes = (count < bounds.end - bounds.start).into();
        all.row([token, 0, 0]).copy_from_slice(bytemuck::bytes_of(&bounds));
    }
}
