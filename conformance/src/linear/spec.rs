//! The spec and the plan of either operator.

use heedful::{
    AnySpec, Backend, Bucket, DType, Result, Runtime,
    linear::{
        ConvPlan, ConvSpec, DeltaPlan, DeltaSpec, Recurrence, StateBatch, StatePlan, StateSpec,
        check_spec,
    },
};

pub(super) const DELTA_RULE: &str = "delta rule";
pub(super) const CAUSAL_CONV: &str = "causal conv";

/// The rows of the operators that a device has.
pub(crate) fn operators_of<D: Backend>(runtime: &Runtime<D>) -> Vec<&'static str> {
    let delta = runtime.has_operator::<DeltaSpec>().then_some(DELTA_RULE);
    delta.into_iter().chain(runtime.has_operator::<ConvSpec>().then_some(CAUSAL_CONV)).collect()
}

/// The spec of either operator.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(tag = "operation")]
pub enum LinearSpec {
    /// The gated delta rule.
    #[serde(rename = "delta_rule")]
    Delta(DeltaSpec),
    /// The causal convolution.
    #[serde(rename = "causal_conv")]
    Conv(ConvSpec),
}

/// The plan of either operator.
pub enum LinearPlan<D: Backend> {
    /// The gated delta rule's.
    Delta(DeltaPlan<D>),
    /// The causal convolution's.
    Conv(ConvPlan<D>),
}

impl From<LinearSpec> for AnySpec {
    fn from(spec: LinearSpec) -> Self {
        match spec {
            LinearSpec::Delta(spec) => spec.into(),
            LinearSpec::Conv(spec) => spec.into(),
        }
    }
}

impl LinearSpec {
    /// Refuses a spec that no device could serve.
    pub fn check(&self) -> Result<()> {
        check_spec(&AnySpec::from(*self))
    }

    /// Plans `batch` in `bucket`, or else in the one that a program would get by default.
    pub fn plan<D: Backend>(
        self,
        runtime: &Runtime<D>,
        bucket: Option<Bucket>,
        batch: &StateBatch,
    ) -> Result<LinearPlan<D>> {
        Ok(match self {
            Self::Delta(spec) => LinearPlan::Delta(plan(runtime, spec, bucket, batch)?),
            Self::Conv(spec) => LinearPlan::Conv(plan(runtime, spec, bucket, batch)?),
        })
    }

    /// Its operator's row of a report.
    pub(crate) fn row(&self) -> &'static str {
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

impl<D: Backend> LinearPlan<D> {
    pub(super) fn refill(&mut self, batch: &StateBatch) -> Result<()> {
        match self {
            Self::Delta(plan) => plan.refill(batch),
            Self::Conv(plan) => plan.refill(batch),
        }
    }
}

fn plan<D: Backend, S: StateSpec>(
    runtime: &Runtime<D>,
    spec: S,
    bucket: Option<Bucket>,
    batch: &StateBatch,
) -> Result<StatePlan<D, S>> {
    let layer = Recurrence::new(runtime, spec)?;
    bucket.map_or_else(|| layer.plan(batch), |bucket| layer.plan_in(bucket, batch))
}
