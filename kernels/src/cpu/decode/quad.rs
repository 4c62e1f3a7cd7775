//! The inner loops of decode.
//!
//! Each takes four keys from end to end, widens each pair of vectors in registers, uses it for `R`
//! rows, and prefetches as many bytes as it reads, so that memory is busy all the while.

#![expect(clippy::needless_range_loop, reason = "each index steps through several register tiles")]

use std::array::from_fn;

use crate::cpu::{
    format::{BLOCK_LEN, Format},
    lookahead::LINE_BYTES,
    simd::{Simd, prefetch},
};

/// One head of four keys, whose rows and scales are readable.
pub struct Quad<'a> {
    pub rows: [*const u8; 4],
    pub scales: [*const u8; 4],
    pub scale_of_block: &'a [u8],
    /// Where the last block starts in a row. It may [overlap](crate::cpu::format::overlap).
    pub last_block: usize,
    /// The rows to prefetch.
    pub ahead: [usize; 4],
}

/// The pairs of vectors in a block.
const fn pairs<S: Simd>() -> usize {
    BLOCK_LEN / (2 * S::LANES)
}

impl Quad<'_> {
    /// Writes `q . k`, `N` keys at a time. Each lane is a chain of its own, in the order of the
    /// dimensions.
    ///
    /// # Safety
    ///
    /// Each of `q` is a whole row, and each of `scores` is writable.
    #[inline(always)]
    pub unsafe fn score<S: Simd, F: Format, const R: usize, const N: usize>(
        &self,
        simd: S,
        q: [*mut S::Vector; R],
        scores: [*mut [f32; 4]; R],
    ) {
        let mut sums = [[simd.zero(); 4]; R];
        macro_rules! keys_from {
            ($first:literal, $block:ident) => {
                self.read_block::<S, F, N>(
                    simd,
                    $first,
                    $block,
                    #[inline(always)]
                    |pair, keys| {
                        for half in 0..2 {
                            for r in 0..R {
                                // SAFETY: the caller vouches for the row.
                                let q = unsafe {
                                    q[r].add(2 * ($block * pairs::<S>() + pair) + half).read()
                                };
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
        for block in 0..self.scale_of_block.len() {
            keys_from!(0, block);
            // A lone row needs the chains of all four keys to hide their latency.
            if N == 1 {
                keys_from!(1, block);
                keys_from!(2, block);
                keys_from!(3, block);
            }
        }
        if N == 2 {
            for block in 0..self.scale_of_block.len() {
                keys_from!(2, block);
            }
        }
        for r in 0..R {
            // SAFETY: the caller vouches for the place.
            unsafe { scores[r].write(simd.sum4(sums[r])) };
        }
    }

    /// Adds `weight * v`, key after key. The weights of `N` keys stay in registers, and the sums
    /// pass through L1.
    ///
    /// # Safety
    ///
    /// Each of `sums` is a whole row, and each of `weights` is readable.
    #[inline(always)]
    pub unsafe fn add_values<S: Simd, F: Format, const R: usize, const N: usize>(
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
            for block in 0..self.scale_of_block.len() {
                self.read_block::<S, F, N>(
                    simd,
                    first,
                    block,
                    #[inline(always)]
                    |pair, values| {
                        for r in 0..R {
                            // SAFETY: the caller vouches for the row.
                            let sums = unsafe {
                                &mut *sums[r]
                                    .cast::<[S::Vector; 2]>()
                                    .add(block * pairs::<S>() + pair)
                            };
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
    }

    /// [`add_values`](Self::add_values) for a lone row. A block's sums stay in registers, so only
    /// one key need be there at a time, however much its format takes to read.
    ///
    /// # Safety
    ///
    /// `row` is a whole row, and `weights` is readable.
    #[inline(always)]
    pub unsafe fn add_to_one_row<S: Simd, F: Format>(
        &self,
        simd: S,
        row: *mut S::Vector,
        weights: *mut [f32; 4],
    ) {
        // SAFETY: the caller vouches for the weights.
        let weights = unsafe { weights.read() };
        for block in 0..self.scale_of_block.len() {
            let place = row.cast::<[S::Vector; 2]>().wrapping_add(block * pairs::<S>());
            // The narrowest level has four pairs.
            let mut sums = [[simd.zero(); 2]; 4];
            // SAFETY: the caller vouches for the row.
            unsafe { place.copy_to_nonoverlapping(sums.as_mut_ptr(), pairs::<S>()) };
            for key in 0..4 {
                self.read_block::<S, F, 1>(
                    simd,
                    key,
                    block,
                    #[inline(always)]
                    |pair, [values]| {
                        for half in 0..2 {
                            sums[pair][half] = simd.mul_add(
                                simd.splat(weights[key]),
                                values[half],
                                sums[pair][half],
                            );
                        }
                    },
                );
            }
            // SAFETY: as for the read.
            unsafe { place.copy_from_nonoverlapping(sums.as_ptr(), pairs::<S>()) };
        }
    }

    /// Gives `visit` each pair of vectors in one block of `N` keys from `first`.
    #[inline(always)]
    fn read_block<S: Simd, F: Format, const N: usize>(
        &self,
        simd: S,
        first: usize,
        block: usize,
        mut visit: impl FnMut(usize, [[S::Vector; 2]; N]),
    ) {
        let start = self.last_block.min(block * F::BLOCK_BYTES);
        let scale = self.scale_of_block[block].into();
        let blocks: [_; N] = from_fn(|n| self.rows[first + n].wrapping_add(start));
        let mut scales = [simd.zero(); N];
        for n in 0..N {
            for line in 0..F::BLOCK_BYTES.div_ceil(LINE_BYTES) {
                prefetch(self.ahead[first + n].wrapping_add(start + line * LINE_BYTES));
            }
            // SAFETY: the quad's rows and scales are readable, and have this block.
            scales[n] =
                unsafe { F::scale(simd, blocks[n], self.scales[first + n].wrapping_add(scale)) };
        }
        for pair in 0..pairs::<S>() {
            let mut vectors = [[simd.zero(); 2]; N];
            for n in 0..N {
                // SAFETY: as for the scales.
                vectors[n] = unsafe { F::pair(simd, blocks[n], pair, scales[n]) };
            }
            visit(pair, vectors);
        }
    }
}
