//! The loop that prefill spends nine tenths of its time in.

use crate::cpu::simd::Simd;

/// The most that any level has as [`Simd::BROADCASTS`]. Accumulators past a level's are dead code.
const MAX_BROADCASTS: usize = 8;

/// `BROADCASTS` steps of a panel that is `W` vectors wide, held in registers.
pub type Accumulators<S, const W: usize> = [[<S as Simd>::Vector; W]; MAX_BROADCASTS];

#[inline(always)]
pub fn zeros<S: Simd, const W: usize>(simd: S) -> Accumulators<S, W> {
    [[simd.zero(); W]; MAX_BROADCASTS]
}

/// Adds `scalars[i * stride + step * step_stride] * panel[step]` to `sums[i]`, for every step.
///
/// With K as the scalars, `i` is a key and a step is a dimension. With V it is the other way round.
#[inline(always)]
pub fn accumulate<S: Simd, const W: usize>(
    simd: S,
    scalars: &[f32],
    [stride, step_stride]: [usize; 2],
    panel: &[[S::Vector; W]],
    sums: &mut Accumulators<S, W>,
) {
    let last = (S::BROADCASTS - 1) * stride + panel.len().saturating_sub(1) * step_stride;
    assert!(last < scalars.len());
    let (fours, rest) = panel.as_chunks::<4>();
    let mut first = 0;
    macro_rules! step {
        ($vectors:expr) => {
            for (i, sums) in sums.iter_mut().enumerate().take(S::BROADCASTS) {
                // SAFETY: no index is above `last`.
                let scalar = simd.splat(*unsafe { scalars.get_unchecked(first + i * stride) });
                for w in 0..W {
                    sums[w] = simd.mul_add(scalar, $vectors[w], sums[w]);
                }
            }
            first += step_stride;
        };
    }
    // Four steps share their address arithmetic, which otherwise takes a quarter of the issue slots.
    for [a, b, c, d] in fours {
        step!(a);
        step!(b);
        step!(c);
        step!(d);
    }
    for vectors in rest {
        step!(vectors);
    }
}
