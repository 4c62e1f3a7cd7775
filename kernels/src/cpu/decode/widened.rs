//! The inner loops of decode for a group of keys that has been widened into L1.
//!
//! That pays where many rows share each key, and serves any format and head size. The loops add in
//! the same order as those of [`quad`](super::quad), so either gives the same bits.

#![expect(clippy::needless_range_loop, reason = "each index steps through several register tiles")]

use super::group::{Rows, SCORE_STRIDE};
use crate::cpu::{
    format::{BLOCK_LEN, padded_vectors},
    lookahead::Lookahead,
    simd::{Simd, lanes, lanes_mut},
};

/// The vectors of a row that one tile takes.
const TILE_VECTORS: usize = 4;

/// One head of a group's keys, in f32.
pub struct Widened<'a, S: Simd> {
    /// A row for each key, of whole blocks. The keys are whole quads.
    pub vectors: &'a [S::Vector],
    pub keys: usize,
    pub dim: usize,
    pub first_slot: usize,
}

/// How many tiles take `rows`, whose sums have three quarters of the registers.
pub fn passes<S: Simd>(rows: usize) -> usize {
    rows.div_ceil(S::PANEL_ROWS / 2)
}

/// Evaluates `$body` for each of the nearly equal passes over `$rows`, with `$first` as its first
/// row and `$R` as the number of its rows.
macro_rules! for_each_pass {
    ($S:ty, $rows:expr, $first:ident, $R:ident => $body:expr) => {
        for_each_pass!($S, $rows, $first, $R => $body; 1, 2, 3, 4, 5, 6)
    };
    ($S:ty, $rows:expr, $first:ident, $R:ident => $body:expr; $($count:literal),+) => {{
        let (mut $first, most) = (0, <$S>::PANEL_ROWS / 2);
        while $first < $rows {
            // The last two share what is left, so that neither is too thin to hide its latency.
            let left = $rows - $first;
            let count = if left > most && left < 2 * most { left.div_ceil(2) } else { left.min(most) };
            match count {
                $($count if const { $count <= <$S>::PANEL_ROWS / 2 } => {
                    const $R: usize = $count;
                    $body
                })+
                _ => unreachable!("no level has more rows to a tile"),
            }
            $first += count;
        }
    }};
}

impl<S: Simd> Widened<'_, S> {
    /// How many steps of prefetching a pass takes.
    pub fn steps<const VALUES: bool>(keys: usize, dim: usize) -> usize {
        if VALUES { dim.div_ceil(TILE_VECTORS * S::LANES) } else { keys / 4 }
    }

    /// Writes `q . k` for `count` rows.
    #[inline(always)]
    pub fn score(&self, simd: S, rows: Rows<'_, S>, count: usize, ahead: &mut Lookahead<'_>) {
        let (Rows { vectors: q, stride, scores }, row_len) = (rows, self.row_len());
        let (scores, blocks) = (lanes_mut(scores), row_len * S::LANES / BLOCK_LEN);
        // As in `quad`, the last block is the head's last values.
        let last_block = self.dim.saturating_sub(BLOCK_LEN);
        for_each_pass!(S, count, first, R => {
            let q = q[first * stride..][..(R - 1) * stride + row_len].as_ptr();
            for quad in 0..self.keys / 4 {
                ahead.step();
                let (keys, mut sums) = (lanes(&self.vectors[4 * quad * row_len..][..4 * row_len]).as_ptr(), [[simd.zero(); 4]; R]);
                for block in 0..blocks {
                    let start = last_block.min(block * BLOCK_LEN);
                    for vector in 0..BLOCK_LEN / S::LANES {
                        let mut queries = [simd.zero(); R];
                        for r in 0..R {
                            let index = r * stride + block * BLOCK_LEN / S::LANES + vector;
                            // SAFETY: `q` has `row_len` vectors of each of `R` rows.
                            queries[r] = unsafe { q.add(index).read() };
                        }
                        for key in 0..4 {
                            let lane = (key * row_len + vector) * S::LANES + start;
                            // SAFETY: a block that starts there lies within the key's row.
                            let k = unsafe { keys.add(lane).cast::<S::Vector>().read_unaligned() };
                            for r in 0..R {
                                sums[r][key] = simd.mul_add(queries[r], k, sums[r][key]);
                            }
                        }
                    }
                }
                for r in 0..R {
                    let slot = (first + r) * SCORE_STRIDE + self.first_slot + 4 * quad;
                    scores[slot..][..4].copy_from_slice(&simd.sum4(sums[r]));
                }
            }
        });
    }

    /// Adds `weight * v`, key after key, for `count` rows.
    #[inline(always)]
    pub fn add_values(
        &self,
        simd: S,
        mut rows: Rows<'_, S>,
        count: usize,
        ahead: &mut Lookahead<'_>,
    ) {
        let used = self.dim.div_ceil(2 * S::LANES) * 2;
        for_each_pass!(S, count, first, R => {
            for start in (0..used.div_ceil(TILE_VECTORS)).map(|tile| tile * TILE_VECTORS) {
                ahead.step();
                match start + TILE_VECTORS <= used {
                    true => self.add_tile::<R, TILE_VECTORS>(simd, &mut rows, first, start),
                    false => self.add_tile::<R, 2>(simd, &mut rows, first, start),
                }
            }
        });
    }

    /// Adds to `N` vectors from `start`, in `R` rows from `first`.
    #[inline(always)]
    fn add_tile<const R: usize, const N: usize>(
        &self,
        simd: S,
        rows: &mut Rows<'_, S>,
        first: usize,
        start: usize,
    ) {
        let (stride, row_len) = (rows.stride, self.row_len());
        let to = rows.vectors[first * stride + start..][..(R - 1) * stride + N].as_mut_ptr();
        let weights = &lanes(rows.scores)[first * SCORE_STRIDE + self.first_slot..];
        let weights = weights[..(R - 1) * SCORE_STRIDE + self.keys].as_ptr();
        let values = self.vectors[start..][..(self.keys - 1) * row_len + N].as_ptr();
        let mut sums = [[simd.zero(); N]; R];
        // SAFETY: each index is within the slice that its pointer has just been taken from.
        unsafe {
            for r in 0..R {
                sums[r] = to.add(r * stride).cast::<[S::Vector; N]>().read();
            }
            for key in 0..self.keys {
                let mut splats = [simd.zero(); R];
                for r in 0..R {
                    splats[r] = simd.splat(weights.add(r * SCORE_STRIDE + key).read());
                }
                for n in 0..N {
                    let value = values.add(key * row_len + n).read();
                    for r in 0..R {
                        sums[r][n] = simd.mul_add(splats[r], value, sums[r][n]);
                    }
                }
            }
            for r in 0..R {
                to.add(r * stride).cast::<[S::Vector; N]>().write(sums[r]);
            }
        }
    }

    #[inline(always)]
    fn row_len(&self) -> usize {
        padded_vectors::<S>(self.dim)
    }
}
