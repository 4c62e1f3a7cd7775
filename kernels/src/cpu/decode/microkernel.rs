//! Reads a group of keys for each head and each pass of rows, by a loop made for its format.

use std::{array::from_fn, ops::Range};

use super::quad::Quad;
use crate::cpu::{
    format::{BLOCK_LEN, Format, Offsets, Stored, padded_vectors},
    leaf::LEAF_KEYS,
    lookahead::LINE_BYTES,
    simd::{Simd, lanes_mut},
};

/// Keys that are read for all heads before the next: the commonest page size.
pub const GROUP_KEYS: usize = 16;

/// The most rows that a loop takes at once.
pub const PASS_ROWS: usize = 4;

/// Tokens that are shorter than this share a few pages of memory, in whichever order they are read.
const LONG_TOKEN_BYTES: usize = 512;

/// The most passes over a group.
pub const MAX_PASSES: usize = 4;

/// For each number of passes, which quad of the next group each pass prefetches as it reads each of
/// its own. They share the four evenly, so that memory is busy during all of them.
const TURNS: [[[u8; 4]; MAX_PASSES]; MAX_PASSES] = {
    let (mut turns, mut index) = ([[[0; 4]; MAX_PASSES]; MAX_PASSES], 0);
    while index < MAX_PASSES * MAX_PASSES * 4 {
        let (passes, pass, quad) = (index / 4 / MAX_PASSES + 1, index / 4 % MAX_PASSES, index % 4);
        turns[passes - 1][pass][quad] = ((4 * pass + quad) / passes) as u8;
        index += 1;
    }
    turns
};

/// The floats from one row of scores to the next. A spare cache line spreads a column over L1's sets.
pub const SCORE_STRIDE: usize = LEAF_KEYS + LINE_BYTES / size_of::<f32>();

/// The keys of a whole group, four by four.
pub type Quads = [[Offsets; 4]; GROUP_KEYS / 4];

/// Some heads of up to [`GROUP_KEYS`] slots of K or of V.
pub struct Group<'a> {
    pub tensor: &'a Stored<'a>,
    pub heads: Range<usize>,
    pub first_slot: usize,
    pub quads: &'a [[Offsets; 4]],
    /// The group that is read next, and so is prefetched now.
    pub ahead: Ahead<'a>,
}

/// Where the rows of a group are.
#[derive(Clone, Copy)]
pub struct Ahead<'a> {
    /// The address that the offsets of KV head 0 count from.
    pub start: usize,
    pub head_stride: usize,
    pub quads: &'a Quads,
}

/// The rows that read a group, head after head.
pub struct Rows<'a, S: Simd> {
    /// For K the queries, and for V the sums of values.
    pub vectors: &'a mut [S::Vector],
    pub stride: usize,
    /// For K the scores to write, and for V the weights.
    pub scores: &'a mut [S::Vector],
    /// How many times `R` rows each head has.
    pub passes: usize,
}

/// An instance of [`read`].
pub type Microkernel<S> = unsafe fn(S, &Group<'_>, Rows<'_, S>);

/// The loop for K or for V in format `F`, with `rows` in each pass.
pub fn select<S: Simd, F: Format, const VALUES: bool>(rows: usize) -> Microkernel<S> {
    match rows {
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
    let Rows { vectors, stride, scores, passes } = rows;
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
                    for (pass, turns) in TURNS[passes - 1][..passes].iter().enumerate() {
                        let row = (index * passes + pass) * R;
                        let vectors = from_fn(|r| vectors.wrapping_add((row + r) * stride));
                        let scores = scores.wrapping_add(row * SCORE_STRIDE + first_slot);
                        for (place, keys) in (first..end).zip(&quads[first..end]) {
                            let next = &ahead.quads[usize::from(turns[place % 4]) % 4];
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
