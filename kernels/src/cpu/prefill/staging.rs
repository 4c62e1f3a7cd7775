//! Gathering one head's keys or values from their pages into a tile of f32 rows.

use std::ops::Range;

use super::MAX_TILE_KEYS;
use crate::cpu::{
    call::Call,
    element::{widen, with_element},
    lookahead::Run,
    rows::Rows,
    simd::Simd,
};

/// Where the block's head of each of `keys` lies in `rows`.
#[inline(always)]
fn locate<'a>(
    call: &Call<'_>,
    rows: &Rows<'_>,
    keys: &Range<usize>,
    offsets: &'a mut [usize; MAX_TILE_KEYS],
) -> impl Iterator<Item = usize> + use<'a> {
    let head = rows.layout.offset([0, 0, call.work.kv_heads.start]);
    let offsets = &mut offsets[..keys.len()];
    call.locate(&rows.layout, keys.start, offsets);
    offsets.iter().map(move |offset| offset + head)
}

/// Widens `keys` of K or of V into rows of `tile` that are `stride` vectors apart.
pub fn widen_keys<S: Simd>(
    simd: S,
    call: &Call<'_>,
    rows: &Rows<'_>,
    keys: Range<usize>,
    tile: &mut [S::Vector],
    stride: usize,
) {
    let mut offsets = [0; MAX_TILE_KEYS];
    let pairs = locate(call, rows, &keys, &mut offsets).zip(tile.chunks_exact_mut(stride));
    simd.enter(
        #[inline(always)]
        || {
            with_element!(rows.layout.dtype(), E => for (offset, to) in pairs {
                widen::<S, E>(simd, rows.row_at(offset), to);
            });
        },
    );
}

/// The bytes that [`widen_keys`] will read for `keys`, in K and then in V.
pub fn key_runs<'a>(
    call: &Call<'_>,
    keys: Range<usize>,
    runs: &'a mut [Run; 2 * MAX_TILE_KEYS],
) -> &'a [Run] {
    let mut offsets = [0; MAX_TILE_KEYS];
    for (rows, first) in [(&call.k, 0), (&call.v, keys.len())] {
        for (run, offset) in runs[first..].iter_mut().zip(locate(call, rows, &keys, &mut offsets)) {
            *run = Run::new(rows.bytes.as_ptr().wrapping_add(offset), rows.layout.row_bytes);
        }
    }
    &runs[..2 * keys.len()]
}
