//! How near to the expected values a result must be.

use std::fmt;

use heedful::DType;

/// The worst element of a result.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Comparison {
    /// Its error over the error allowed, so 1 is the limit. A stray NaN makes this infinite.
    pub share_of_tolerance: f64,
    /// Its flat index.
    pub index: usize,
    /// Its value.
    pub actual: f32,
    /// The value that it should have.
    pub expected: f64,
    /// The largest absolute error of any element.
    pub max_error: f64,
}

impl Comparison {
    /// Whether every element is within the tolerance.
    pub fn passed(&self) -> bool {
        self.share_of_tolerance <= 1.0
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { index, actual, expected, .. } = self;
        write!(f, "element {index} is {actual:?}, but should be {expected:?}")
    }
}

/// The factor `t` in [`compare_out`] and [`compare_lse`] for queries of this type.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 4e-3,
        DType::BF16 => 3e-2,
        _ => 5e-5,
    }
}

/// Requires `|out - expected| <= t * (|expected| + rms(expected))`, with NaN matching NaN.
///
/// An infinite value times a weight that underflows is NaN, so that matches an infinity too.
/// The rms is that of the finite expected values. Slices of different lengths never pass.
pub fn compare_out(dtype: DType, out: &[f32], expected: &[f64]) -> Comparison {
    let finite = || expected.iter().filter(|value| value.is_finite());
    // Dividing by the peak first keeps a huge value from making the bound infinite.
    let peak = finite().fold(f64::MIN_POSITIVE, |peak, value| peak.max(value.abs()));
    let squares: f64 = finite().map(|value| (value / peak).powi(2)).sum();
    let rms = peak * (squares / finite().count().max(1) as f64).sqrt();
    let or_nan = |(index, &value): (usize, &f64)| match out.get(index) {
        Some(actual) if actual.is_nan() && value.is_infinite() => f64::NAN,
        _ => value,
    };
    compare(out, &Vec::from_iter(expected.iter().enumerate().map(or_nan)), tolerance(dtype), rms)
}

/// Requires `|lse - expected| <= t * (1 + |expected|)`, with infinities equal.
pub fn compare_lse(dtype: DType, lse: &[f32], expected: &[f64]) -> Comparison {
    compare(lse, expected, tolerance(dtype), 1.0)
}

/// Requires `|actual - expected| <= t * (|expected| + floor)`.
pub(crate) fn compare(actual: &[f32], expected: &[f64], t: f64, floor: f64) -> Comparison {
    let mut worst = Comparison::default();
    if actual.len() != expected.len() {
        (worst.share_of_tolerance, worst.max_error) = (f64::INFINITY, f64::INFINITY);
        worst.index = actual.len().min(expected.len());
        return worst;
    }
    for (index, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
        if f64::from(actual) == expected || (actual.is_nan() && expected.is_nan()) {
            continue;
        }
        let (error, share_of_tolerance) = match (f64::from(actual) - expected).abs() {
            error if error.is_finite() => (error, error / (t * expected.abs() + t * floor)),
            _ => (f64::INFINITY, f64::INFINITY),
        };
        if share_of_tolerance > worst.share_of_tolerance {
            worst = Comparison { share_of_tolerance, index, actual, expected, ..worst };
        }
        worst.max_error = worst.max_error.max(error);
    }
    worst
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_is_t_times_the_value_plus_the_rms() {
        // The rms is 2.5, so the first element may be off by 4e-3 * 5.5.
        let passes =
            |x| compare_out(DType::F16, &[x, 4.0, 0.0, 0.0], &[3.0, 4.0, 0.0, 0.0]).passed();
        assert!(passes(3.021) && !passes(3.023));
    }

    #[test]
    fn nan_matches_only_nan_and_does_not_loosen_the_bound() {
        let passes = |out: [f32; 2]| compare_out(DType::F32, &out, &[f64::NAN, 1.0]).passed();
        assert!(passes([f32::NAN, 1.0]));
        assert!(!passes([0.0, 1.0]) && !passes([f32::NAN, f32::NAN]) && !passes([f32::NAN, 1.1]));
    }

    #[test]
    fn infinities_must_be_equal() {
        let passes = |lse| compare_lse(DType::F32, &[lse], &[f64::NEG_INFINITY]).passed();
        assert!(passes(f32::NEG_INFINITY) && !passes(f32::MIN) && !passes(f32::INFINITY));
    }

    #[test]
    fn huge_expected_values_and_missing_elements_never_pass() {
        assert!(!compare_out(DType::F32, &[0.0, 0.0], &[f64::MAX, f64::MAX]).passed());
        assert!(!compare_out(DType::F32, &[], &[1.0]).passed());
    }
}
