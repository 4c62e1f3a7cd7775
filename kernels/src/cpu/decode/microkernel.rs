//! Reads a group of keys for each head and each pass of rows, by a loop made for its format.

use std::array::from_fn;

use super::{
    group::{Group, Rows, SCORE_STRIDE},
    quad::Quad,
};
use crate::cpu::{
    blocking::PASS_ROWS,
    format::{BLOCK_LEN, Format, padded_vectors},
    simd::{Simd, lanes_mut},
};

/// Tokens that are shorter than this share a few pages of memory, in whichever order they are read.
const LONG_TOKEN_BYTES: usize = 512;

/// An instance of [`read`].
pub type Microkernel<S> = unsafe fn(S, &Group<'_>, Rows<'_, S>);

/// The loop for K or for V in format `F`, for heads of so many rows in one pass or in two.
pub fn select<S: Simd, F: Format, const VALUES: bool>(rows: usize) -> Microkernel<S> {
    match rows / rows.div_ceil(PASS_ROWS) {
        1 => read::<S, F, 1, VALUES>,
        2 => read::<S, F, 2, VALUES>,
        3 => read::<S, F, 3, VALUES>,
        _ => read::<S, F, PASS_ROWS, VALUES>,
    }
}

/// # Safety
///
/// Each of the group's heads of each of its keys lies within its tensor, as do their scales.
unsafe fn read<S: Simd, F: Format, const R: usize, const VALUES: bool>(
    simd: S,
    group: &Group<'_>,
    rows: Rows<'_, S>,
) {
    let (Rows { vectors, stride, scores }, passes) = (rows, group.head_rows / R);
    let (&Group { tensor, first_slot, quads, ahead, .. }, heads) = (group, group.heads.clone());
    let scores = lanes_mut(scores);
    let scale_of_block = &tensor.scale_of_block[..tensor.dim.div_ceil(BLOCK_LEN)];
    let last_block =
        tensor.rows.layout.row_bytes.checked_sub(F::BLOCK_BYTES).expect("a row has a block");

    let last_row = heads.len() * passes * R - 1;
    assert!(last_row * stride + padded_vectors::<S>(tensor.dim) <= vectors.len());
    assert!(last_row * SCORE_STRIDE + first_slot + 4 * quads.len() <= scores.len());

    let (vectors, scores) = (vectors.as_mut_ptr(), scores.as_mut_ptr());
    let (data, scales) = (tensor.rows, tensor.scales);
    // Memory is quickest when it is read in order. So where a token's heads lie side by side and
    // memory is the limit, a quad is read for every head before the next quad.
    let [_, token_stride, head_stride] = data.layout.byte_strides;
    let by_tokens = passes == 1 && token_stride >= LONG_TOKEN_BYTES.max(head_stride);
    let together = if by_tokens { 1 } else { quads.len() };
    simd.enter(
        #[inline(always)]
        move || {
            let mut first = 0;
            while first < quads.len() {
                let end = quads.len().min(first + together);
                for (index, head) in heads.clone().enumerate() {
                    let data = data.bytes.as_ptr().wrapping_add(data.layout.offset([0, 0, head]));
                    let scales =
                        scales.bytes.as_ptr().wrapping_add(scales.layout.offset([0, 0, head]));
                    let start = ahead.start + head * ahead.head_stride;
                    for pass in 0..passes {
                        let row = (index * passes + pass) * R;
                        let vectors = from_fn(|r| vectors.wrapping_add((row + r) * stride));
                        let scores = scores.wrapping_add(row * SCORE_STRIDE + first_slot);
                        for (place, keys) in (first..end).zip(&quads[first..end]) {
                            // Two passes share the prefetching, so that memory is busy during both.
                            let next = &ahead.quads[((4 * pass + place) >> (passes - 1)) % 4];
                            let quad = Quad {
                                rows: from_fn(|key| data.wrapping_add(keys[key][0])),
                                scales: from_fn(|key| scales.wrapping_add(keys[key][1])),
                                scale_of_block,
                                last_block,
                                ahead: from_fn(|key| start + next[key][0]),
                            };
                            let scores = from_fn(|r| {
                                scores.wrapping_add(r * SCORE_STRIDE + 4 * place).cast()
                            });
                            // SAFETY: the checks above cover these `R` rows, and the caller the quad's.
                            unsafe {
                                // As many keys at once as share an operand, if the registers allow.
                                match (VALUES, R == 1, 4 * (R + 3) <= S::REGISTERS) {
                                    (false, true, _) => {
                                        quad.score::<S, F, R, 1>(simd, vectors, scores)
                                    }
                                    (false, _, true) => {
                                        quad.score::<S, F, R, 4>(simd, vectors, scores)
                                    }
                                    (false, ..) => quad.score::<S, F, R, 2>(simd, vectors, scores),
                                    (true, true, _) => {
                                        quad.add_to_one_row::<S, F>(simd, vectors[0], scores[0])
                                    }
                                    (true, _, true) => {
                                        quad.add_values::<S, F, R, 4>(simd, vectors, scores)
                                    }
                                    (true, ..) => {
                                        quad.add_values::<S, F, R, 2>(simd, vectors, scores)
                                    }
                                }
                            }
                        }
                    }
                }
                first = end;
            }
        },
    );
}
