//! Gathering one head's keys or values from their pages into a tile of f32 rows.

use std::ops::Range;

use super::MAX_TILE_KEYS;
use crate::cpu::{
    call::Call,
    element::{widen, with_element},
    rows::Rows,
    simd::Simd,
};

/// Where one head of each of `keys` lies in `tensor`.
#[inline(always)]
pub fn locate<'a>(
    call: &Call<'_>,
    tensor: &Rows<'_>,
    kv_head: usize,
    keys: &Range<usize>,
    offsets: &'a mut [usize; MAX_TILE_KEYS],
) -> impl Iterator<Item = usize> + use<'a> {
    let (head, offsets) = (tensor.layout.offset([0, 0, kv_head]), &mut offsets[..keys.len()]);
    call.locate(&tensor.layout, keys.start, offsets);
    offsets.iter().map(move |offset| offset + head)
}

/// Widens one head of `keys` of K or of V into `rows`.
pub fn widen_keys<'a, S: Simd>(
    simd: S,
    call: &Call<'_>,
    tensor: &Rows<'_>,
    (kv_head, keys): (usize, &Range<usize>),
    rows: impl Iterator<Item = &'a mut [S::Vector]>,
) {
    let mut offsets = [0; MAX_TILE_KEYS];
    let offsets = locate(call, tensor, kv_head, keys, &mut offsets);
    simd.enter(
        #[inline(always)]
        move || {
            let tensor = *tensor;
            with_element!(tensor.layout.dtype(), E => for (offset, to) in offsets.zip(rows) {
                widen::<S, E>(simd, tensor.row_at(offset), to);
            });
        },
    );
}
