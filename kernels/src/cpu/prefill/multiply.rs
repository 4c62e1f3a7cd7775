//! The matrix product that prefill spends most of its time in.
//!
//! A *panel* is `PANEL_ROWS` rows, stored with the same vector of every row side by side, so each
//! scalar to broadcast is at a constant offset. A *strip* is two vectors wide, and is streamed from
//! L2. Their product is two vectors of a panel again, so the scores are the next product's input.

#![expect(clippy::needless_range_loop, reason = "each index steps through several register tiles")]

use std::ops::Range;

use crate::cpu::{
    lookahead::Lookahead,
    product::Product,
    simd::{MAX_LANES, Simd, lanes, summed_lane},
};

/// The most that any level has as [`Simd::PANEL_ROWS`]. Sums past a level's are dead code.
const MAX_PANEL_ROWS: usize = 12;

/// Steps that share their address arithmetic, which would otherwise take a quarter of the issue slots.
pub const fn unroll<S: Simd>() -> usize {
    if S::LANES < 8 { S::LANES } else { 8 }
}

type Sums<S> = [[<S as Simd>::Vector; 2]; MAX_PANEL_ROWS];

/// The order in which the terms of a product are added.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// One after another, which is the faster.
    Plain,
    /// As decode adds a score's: a chain for each lane, and then the chains as a tree. The strip
    /// must hold its steps chain by chain, in f32.
    ByLanes,
}

/// K or V, staged. Column `c` is half `c % 2` of strip `c / 2`.
#[derive(Clone, Copy)]
pub struct Strips<'a, S: Simd> {
    pub pairs: &'a [[S::Vector; 2]],
    /// The pairs from one strip to the next.
    pub stride: usize,
    /// What an integer stands for in each lane of each column, if that is not 1.
    pub units: Option<&'a [S::Vector]>,
}

/// A panel of queries or of weights, to be multiplied by strips in format `P`.
pub struct Factor<'a, S: Simd, P> {
    pub product: P,
    pub vectors: &'a [S::Vector],
    /// If the values are in pairs, the factor on each row's results.
    pub units: &'a [f32],
    /// The rows that are in use. A few more may be computed.
    pub rows: usize,
    /// The steps, in units of [`unroll`]. By lanes, they are whole vectors from the first.
    pub steps: Range<usize>,
    pub order: Order,
}

/// The rows that are computed for a panel of which `rows` are in use.
pub fn computed_rows<S: Simd>(rows: usize) -> usize {
    rows.next_multiple_of(S::PANEL_ROWS / 3)
}

impl<S: Simd, P: Product<S>> Factor<'_, S, P> {
    /// Writes `columns` of the panel `out`.
    pub fn write(
        &self,
        simd: S,
        strips: Strips<'_, S>,
        columns: Range<usize>,
        out: &mut [S::Vector],
        ahead: &mut Lookahead<'_>,
    ) {
        let thirds = self.rows.div_ceil(S::PANEL_ROWS / 3);
        let run = if const { P::DEPTH == 1 } && self.order == Order::ByLanes {
            [
                Self::write_columns::<1, true>,
                Self::write_columns::<2, true>,
                Self::write_columns::<3, true>,
            ]
        } else {
            [
                Self::write_columns::<1, false>,
                Self::write_columns::<2, false>,
                Self::write_columns::<3, false>,
            ]
        };
        run[thirds - 1](self, simd, strips, columns, out, ahead);
    }

    fn write_columns<const THIRDS: usize, const BY_LANES: bool>(
        &self,
        simd: S,
        strips: Strips<'_, S>,
        mut columns: Range<usize>,
        out: &mut [S::Vector],
        ahead: &mut Lookahead<'_>,
    ) {
        let steps = self.steps.end * unroll::<S>();
        assert!(steps.div_ceil(S::LANES) * S::PANEL_ROWS <= self.vectors.len());
        assert!(self.steps.start < self.steps.end && (!BY_LANES || steps.is_multiple_of(S::LANES)));
        self.product.enter(
            #[inline(always)]
            move || {
                while !columns.is_empty() {
                    let (strip, half) = (
                        &strips.pairs[columns.start / 2 * strips.stride..][..steps],
                        columns.start % 2,
                    );
                    let strip = strip.as_flattened()[half..].as_ptr();
                    let out = &mut out[columns.start * S::PANEL_ROWS..];
                    let units =
                        strips.units.filter(|_| P::IS_INTEGER).map(|units| &units[columns.start..]);
                    // SAFETY: both the panel and the strip hold `steps` steps.
                    columns.start += unsafe {
                        match (half, columns.len()) {
                            (0, 2..) => {
                                self.tile::<THIRDS, 2, BY_LANES>(simd, strip, units, out, ahead)
                            }
                            _ => self.tile::<THIRDS, 1, BY_LANES>(simd, strip, units, out, ahead),
                        }
                    };
                }
            },
        );
    }

    /// Writes `N` columns, and returns `N`.
    ///
    /// # Safety
    ///
    /// The panel holds every step, and `N` vectors are readable at `strip + 2 * step` for each.
    #[inline(always)]
    unsafe fn tile<const THIRDS: usize, const N: usize, const BY_LANES: bool>(
        &self,
        simd: S,
        strip: *const S::Vector,
        column_units: Option<&[S::Vector]>,
        out: &mut [S::Vector],
        ahead: &mut Lookahead<'_>,
    ) -> usize {
        let rows = THIRDS * S::PANEL_ROWS / 3;
        let (panel, vector_len) = (lanes(self.vectors).as_ptr(), S::PANEL_ROWS * S::LANES);
        let mut sums: Sums<S> = [[simd.zero(); 2]; MAX_PANEL_ROWS];
        macro_rules! step {
            ($scalars:expr, $step:expr, $is_first:literal) => {
                // SAFETY: the caller vouches for the step, in the panel and in the strip.
                unsafe {
                    let vectors = strip.add(2 * ($step)).cast::<[S::Vector; N]>().read();
                    for r in 0..rows {
                        let scalar = simd.splat(panel.add($scalars + r * S::LANES).read());
                        for n in 0..N {
                            sums[r][n] = match $is_first {
                                true => simd.mul(scalar, vectors[n]),
                                false => self.product.mul_add(scalar, vectors[n], sums[r][n]),
                            };
                        }
                    }
                }
            };
        }
        let mut lookahead = *ahead;
        if BY_LANES {
            let chain_len = self.steps.end * unroll::<S>() / S::LANES;
            // Only levels that have been written are read.
            let mut waiting =
                [std::mem::MaybeUninit::<Sums<S>>::uninit(); MAX_LANES.ilog2() as usize + 1];
            for chain in 0..S::LANES {
                lookahead.step();
                let (lane, first) = (summed_lane::<S>(chain), chain * chain_len);
                step!(lane, first, true);
                for link in 1..chain_len {
                    step!(link * vector_len + lane, first + link, false);
                }
                let joins = chain.trailing_ones() as usize;
                for level in &waiting[..joins] {
                    for r in 0..rows {
                        for n in 0..N {
                            // SAFETY: an earlier chain wrote these sums of this level.
                            sums[r][n] = simd.add(unsafe { (*level.as_ptr())[r][n] }, sums[r][n]);
                        }
                    }
                }
                for r in 0..rows {
                    for n in 0..N {
                        // SAFETY: the place is within the level.
                        unsafe { (*waiting[joins].as_mut_ptr())[r][n] = sums[r][n] };
                    }
                }
            }
        } else {
            let (mut first, end) =
                (self.steps.start * unroll::<S>(), self.steps.end * unroll::<S>());
            let mut scalars = first / S::LANES * vector_len + first % S::LANES;
            while first != end {
                lookahead.step();
                step!(scalars, first, false);
                step!(scalars + 1, first + 1, false);
                step!(scalars + 2, first + 2, false);
                step!(scalars + 3, first + 3, false);
                if unroll::<S>() == 8 {
                    step!(scalars + 4, first + 4, false);
                    step!(scalars + 5, first + 5, false);
                    step!(scalars + 6, first + 6, false);
                    step!(scalars + 7, first + 7, false);
                }
                first += unroll::<S>();
                let ends_vector = unroll::<S>() == S::LANES || first.is_multiple_of(S::LANES);
                scalars += unroll::<S>() + if ends_vector { vector_len - S::LANES } else { 0 };
            }
        }
        *ahead = lookahead;
        let out = &mut out[..N * S::PANEL_ROWS];
        let row_units = &self.units[..rows];
        for n in 0..N {
            let column_unit = column_units.map_or(simd.splat(1.0), |units| units[n]);
            for r in 0..rows {
                let mut sum = self.product.to_f32(sums[r][n]);
                if P::DEPTH > 1 {
                    sum = simd.mul(sum, simd.splat(row_units[r]));
                }
                out[n * S::PANEL_ROWS + r] =
                    if P::IS_INTEGER { simd.mul(sum, column_unit) } else { sum };
            }
        }
        N
    }
}
