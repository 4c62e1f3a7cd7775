//! `exp` and `tanh` on vectors, from one polynomial.

use std::f32::consts::LOG2_E;

use super::simd::Simd;

/// Below this, `exp` gives zero. Such a weight is 1e-28 of the largest, and dropping it keeps
/// products clear of subnormals, which some CPUs take a hundred times longer over.
const EXP_CUTOFF: f32 = -64.0;

/// `(2^r - 1) / r` on `[-0.5, 0.5]`, lowest power first: a minimax fit within 4.4e-7.
#[expect(clippy::approx_constant, reason = "the fit only comes close to ln 2")]
const POLYNOMIAL: [f32; 5] =
    [0.693_147_1, 0.240_223_51, 0.055_505_004, 0.009_666_245, 0.001_333_353_8];

/// Adding this leaves the nearest integer, plus the exponent's bias, in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

/// `(power, r, slope)` such that `e^x = power * (1 + r * slope)`, for `|x|` below 87.
#[inline(always)]
fn split_exp<S: Simd>(simd: S, x: S::Vector) -> [S::Vector; 3] {
    let (log2_e, rounder) = (simd.splat(LOG2_E), simd.splat(ROUNDER));
    let rounded = simd.mul_add(x, log2_e, rounder);
    let r = simd.mul_add(x, log2_e, simd.sub(rounder, rounded));
    let mut slope = simd.splat(POLYNOMIAL[4]);
    for i in (0..4).rev() {
        slope = simd.mul_add(slope, r, simd.splat(POLYNOMIAL[i]));
    }
    [simd.shift_into_exponent(rounded), r, slope]
}

/// `e^x` for `x <= 0`. It is exactly 1 at 0 and exactly 0 at -inf, and keeps NaN.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let cutoff = simd.splat(EXP_CUTOFF);
    let [power, r, slope] = split_exp(simd, if S::MASKS_LANES { x } else { simd.max(cutoff, x) });
    let value = simd.mul(power, simd.mul_add(slope, r, simd.splat(1.0)));
    simd.zero_where_less(x, cutoff, value)
}

/// `tanh(x)`, with a small relative error near zero too, as a large softcap needs. It keeps NaN.
#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Past 10, the result is 1 to the last bit.
    let (twice, limit) = (simd.add(x, x), simd.splat(20.0));
    let twice = simd.select_less(limit, twice, limit, simd.max(simd.splat(-20.0), twice));
    let [power, r, slope] = split_exp(simd, twice);
    let exp_m1 = simd.mul_add(power, simd.mul(r, slope), simd.sub(power, simd.splat(1.0)));
    simd.div(exp_m1, simd.add(exp_m1, simd.splat(2.0)))
}

#[cfg(test)]
mod tests {
    use heedful_hal::cpu::SimdLevel;

    use super::*;
    use crate::cpu::simd::{lanes, with_simd};

    /// `[exp(x), tanh(x)]` at `level`.
    fn evaluate(level: SimdLevel, x: f32) -> [f32; 2] {
        with_simd!(level, S => {
            let simd = S::detect().unwrap();
            [exp(simd, simd.splat(x)), tanh(simd, simd.splat(x))].map(|y| lanes(&[y])[0])
        })
        .unwrap()
    }

    fn relative_error(got: f32, exact: f64) -> f64 {
        (f64::from(got) / exact - 1.0).abs()
    }

    #[test]
    fn exp_is_within_4e_7_plus_the_rounding_of_its_argument() {
        // `x * log2(e)` is out by 1.4e-8 from the constant, and without FMA by 6e-8 from rounding.
        for level in SimdLevel::available() {
            for x in (0..64_000).map(|i| i as f32 / -1000.0) {
                let error = relative_error(evaluate(level, x)[0], f64::from(x).exp());
                assert!(error < 4e-7 + 7.4e-8 * f64::from(-x), "{level}: exp({x}) is {error} out");
            }
        }
    }

    #[test]
    fn tanh_is_within_1e_6_at_every_magnitude() {
        for level in SimdLevel::available() {
            for x in (-6000..3000).map(|i| 1.01f32.powi(i)).flat_map(|x| [x, -x]) {
                let error = relative_error(evaluate(level, x)[1], f64::from(x).tanh());
                assert!(error < 1e-6, "{level}: tanh({x}) is {error} out");
            }
        }
    }

    #[test]
    fn special_values_are_exact() {
        for level in SimdLevel::available() {
            assert_eq!(evaluate(level, 0.0), [1.0, 0.0]);
            assert_eq!(evaluate(level, f32::NEG_INFINITY), [0.0, -1.0]);
            assert_eq!(evaluate(level, f32::MIN), [0.0, -1.0]);
            assert!(evaluate(level, f32::NAN).iter().all(|y| y.is_nan()));
        }
    }
}
