//! The spec of either operator.

use heedful::{
    Backend, DType, Result, Runtime,
    linear::{ConvSpec, DeltaSpec, check_spec},
};

pub(super) const DELTA_RULE: &str = "delta rule";
pub(super) const CAUSAL_CONV: &str = "causal conv";

/// The rows of the operators that a device has.
pub(crate) fn operators_of<D: Backend>(runtime: &Runtime<D>) -> Vec<&'static str> {
    let delta = runtime.has_operator::<DeltaSpec>().then_some(DELTA_RULE);
    delta.into_iter().chain(runtime.has_operator::<ConvSpec>().then_some(CAUSAL_CONV)).collect()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LinearSpec {
    Delta(DeltaSpec),
    Conv(ConvSpec),
}

impl LinearSpec {
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Delta(spec) => check_spec(spec),
            Self::Conv(spec) => check_spec(spec),
        }
    }

    /// Its operator's row of a report.
    pub fn row(&self) -> &'static str {
        match self {
            Self::Delta(_) => DELTA_RULE,
            Self::Conv(_) => CAUSAL_CONV,
        }
    }

    /// The type and the shape of so many states, as a case holds them.
    pub fn states(&self, count: usize) -> (DType, Vec<usize>) {
        match *self {
            Self::Delta(spec) => (DType::F32, vec![count, spec.v_heads, spec.k_dim, spec.v_dim]),
            Self::Conv(spec) => (spec.dtype, vec![count, spec.width - 1, spec.channels]),
        }
    }
}
