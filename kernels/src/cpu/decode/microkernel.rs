//! The two inner loops of decode.
//!
//! Both take four keys from end to end, widen each pair of vectors in registers, use it for `R`
//! rows, and prefetch as many bytes as they read, so that memory is busy all the while.

#![expect(clippy::needless_range_loop, reason = "each index steps through several register tiles")]

use std::{array::from_fn, ops::Range};

use crate::cpu::{
    format::{BLOCK_LEN, Format, Offsets, Stored},
    lookahead::LINE_BYTES,
    simd::{Simd, lanes_mut, prefetch},
};

/// Keys that are read for all heads before the next: the commonest page size.
pub const GROUP_KEYS: usize = 16;

/// The most rows that a loop takes at once.
pub const PASS_ROWS: usize = 4;

/// Some heads of up to [`GROUP_KEYS`] slots of K or of V.
pub struct Group<'a> {
    pub tensor: &'a Stored<'a>,
    pub heads: Range<usize>,
    pub first_slot: usize,
    pub quads: &'a [[Offsets; 4]],
    /// A row to prefetch for each that is read: [`GROUP_KEYS`] of them for each head.
    pub ahead: &'a [[usize; 4]],
}

/// The rows that read a group, head after head.
pub struct Rows<'a, S: Simd> {
    /// For K the queries, and for V the sums of values.
    pub vectors: &'a mut [S::Vector],
    pub stride: usize,
    /// For K the scores to write, and for V the weights.
    pub scores: &'a mut [S::Vector],
    pub score_stride: usize,
    /// How many times `R` rows each head has.
    pub passes: usize,
}

pub type Microkernel<S> = fn(S, &Group<'_>, Rows<'_, S>);

/// The loop for K or for V in format `F`, with `rows` in each pass.
pub fn select<S: Simd, F: Format, const VALUES: bool>(rows: usize) -> Microkernel<S> {
    match rows {
        1 => read::<S, F, 1, VALUES>,
        2 => read::<S, F, 2, VALUES>,
        3 => read::<S, F, 3, VALUES>,
        _ => read::<S, F, PASS_ROWS, VALUES>,
    }
}

/// One head of four keys, whose rows and scales are readable.
struct Quad<'a> {
    rows: [*const u8; 4],
    scales: [*const u8; 4],
    scale_of_block: &'a [u8],
    ahead: [usize; 4],
}

fn read<S: Simd, F: Format, const R: usize, const VALUES: bool>(
    simd: S,
    group: &Group<'_>,
    rows: Rows<'_, S>,
) {
    let Rows { vectors, stride, scores, score_stride, passes } = rows;
    let (&Group { tensor, first_slot, quads, ahead, .. }, heads) = (group, group.heads.clone());
    let (scores, score_stride) = (lanes_mut(scores), score_stride * S::LANES);
    let scale_of_block = &tensor.scale_of_block[..tensor.dim / BLOCK_LEN];

    // The furthest row of each tensor is checked here, once for the whole group.
    let last_row = heads.len() * passes * R - 1;
    let highest = |part: usize| quads.as_flattened().iter().fold(0, |max, key| key[part].max(max));
    let [row, _] = tensor.row([highest(0), highest(1)], heads.end - 1);
    assert!(scale_of_block.len() * F::BLOCK_BYTES <= row.len());
    assert!(last_row * stride + tensor.dim / S::LANES <= vectors.len());
    assert!(last_row * score_stride + first_slot + 4 * quads.len() <= scores.len());

    let (vectors, scores) = (vectors.as_mut_ptr(), scores.as_mut_ptr());
    let (data, scales) = (tensor.rows, tensor.scales);
    simd.enter(
        #[inline(always)]
        move || {
            for (index, (head, ahead)) in heads.zip(ahead.chunks_exact(GROUP_KEYS / 4)).enumerate()
            {
                let data = data.bytes.as_ptr().wrapping_add(data.layout.offset([0, 0, head]));
                let scales = scales.bytes.as_ptr().wrapping_add(scales.layout.offset([0, 0, head]));
                for (place, (keys, &ahead)) in quads.iter().zip(ahead).enumerate() {
                    let quad = Quad {
                        rows: from_fn(|key| data.wrapping_add(keys[key][0])),
                        scales: from_fn(|key| scales.wrapping_add(keys[key][1])),
                        scale_of_block,
                        ahead,
                    };
                    for row in (index * passes..(index + 1) * passes).map(|pass| pass * R) {
                        // SAFETY: the checks above cover these `R` rows, and the quad's.
                        unsafe {
                            let vectors = from_fn(|r| vectors.add((row + r) * stride));
                            let slot = first_slot + 4 * place;
                            let scores =
                                from_fn(|r| scores.add((row + r) * score_stride + slot).cast());
                            // Four keys at once if the registers allow, or else two and two.
                            match (VALUES, 4 * R + 12 <= S::REGISTERS) {
                                (false, true) => quad.score::<S, F, R, 4>(simd, vectors, scores),
                                (false, false) => quad.score::<S, F, R, 2>(simd, vectors, scores),
                                (true, true) => {
                                    quad.add_values::<S, F, R, 4>(simd, vectors, scores)
                                }
                                (true, false) => {
                                    quad.add_values::<S, F, R, 2>(simd, vectors, scores)
                                }
                            }
                        }
                    }
                }
            }
        },
    );
}

impl Quad<'_> {
    /// Writes `q . k`. Each lane is a chain of its own, in the order of the dimensions.
    ///
    /// # Safety
    ///
    /// Each of `q` is a whole row, and each of `scores` is writable.
    #[inline(always)]
    unsafe fn score<S: Simd, F: Format, const R: usize, const N: usize>(
        &self,
        simd: S,
        q: [*mut S::Vector; R],
        scores: [*mut [f32; 4]; R],
    ) {
        let mut sums = [[simd.zero(); 4]; R];
        macro_rules! keys_from {
            ($first:literal) => {
                self.each_pair::<S, F, N>(
                    simd,
                    $first,
                    #[inline(always)]
                    |vector, keys| {
                        for half in 0..2 {
                            for r in 0..R {
                                // SAFETY: the caller vouches for the row.
                                let q = unsafe { q[r].add(vector + half).read() };
                                for n in 0..N {
                                    let sum = &mut sums[r][($first + n) % 4];
                                    *sum = simd.mul_add(q, keys[n][half], *sum);
                                }
                            }
                        }
                    },
                )
            };
        }
        keys_from!(0);
        if N == 2 {
            keys_from!(2);
        }
        for r in 0..R {
            // SAFETY: the caller vouches for the place.
            unsafe { scores[r].write(simd.sum4(sums[r])) };
        }
    }

    /// Adds `weight * v`, key after key. The weights stay in registers, and the sums pass through L1.
    ///
    /// # Safety
    ///
    /// Each of `sums` is a whole row, and each of `weights` is readable.
    #[inline(always)]
    unsafe fn add_values<S: Simd, F: Format, const R: usize, const N: usize>(
        &self,
        simd: S,
        sums: [*mut S::Vector; R],
        weights: [*mut [f32; 4]; R],
    ) {
        for first in (0..4 / N).map(|part| part * N) {
            let mut splats = [[simd.zero(); N]; R];
            for r in 0..R {
                for n in 0..N {
                    // SAFETY: the caller vouches for the weights.
                    splats[r][n] = simd.splat(unsafe { (*weights[r])[first + n] });
                }
            }
            self.each_pair::<S, F, N>(
                simd,
                first,
                #[inline(always)]
                |vector, values| {
                    for r in 0..R {
                        // SAFETY: the caller vouches for the row.
                        let sums = unsafe { &mut *sums[r].add(vector).cast::<[S::Vector; 2]>() };
                        for half in 0..2 {
                            let mut sum = sums[half];
                            for n in 0..N {
                                sum = simd.mul_add(splats[r][n], values[n][half], sum);
                            }
                            sums[half] = sum;
                        }
                    }
                },
            );
        }
    }

    /// Gives `visit` each pair of vectors of `N` keys from `first`, after the index of its first.
    #[inline(always)]
    fn each_pair<S: Simd, F: Format, const N: usize>(
        &self,
        simd: S,
        first: usize,
        mut visit: impl FnMut(usize, [[S::Vector; 2]; N]),
    ) {
        let pairs = BLOCK_LEN / (2 * S::LANES);
        for (block, &scale) in self.scale_of_block.iter().enumerate() {
            let start = block * F::BLOCK_BYTES;
            let mut scales = [simd.zero(); N];
            for n in 0..N {
                for line in 0..F::BLOCK_BYTES.div_ceil(LINE_BYTES) {
                    prefetch(self.ahead[first + n].wrapping_add(start + line * LINE_BYTES));
                }
                let scale = self.scales[first + n].wrapping_add(scale.into());
                // SAFETY: the quad's rows and scales are readable.
                scales[n] = unsafe { F::scale(simd, self.rows[first + n].add(start), scale) };
            }
            for pair in 0..pairs {
                let mut vectors = [[simd.zero(); 2]; N];
                for n in 0..N {
                    // SAFETY: the quad's rows are readable.
                    vectors[n] =
                        unsafe { F::pair(simd, self.rows[first + n].add(start), pair, scales[n]) };
                }
                visit(2 * (block * pairs + pair), vectors);
            }
        }
    }
}
