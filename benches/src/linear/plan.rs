//! Either operator's plan.

use heedful::{
    Backend, Bucket, Result, Runtime, Tensor, TensorMut,
    linear::{
        ConvInputs, ConvPlan, DeltaInputs, DeltaPlan, DeltaSpec, Gate, Recurrence, StateBatch,
        StatePlan, StateSpec,
    },
};

use super::LinearSpec;

pub enum LinearPlan<D: Backend> {
    DeltaRule(DeltaPlan<D>, DeltaSpec),
    CausalConv(ConvPlan<D>),
}

impl<D: Backend> LinearPlan<D> {
    /// With no `bucket`, in the one that a program would get by default.
    pub fn new(
        runtime: &Runtime<D>,
        spec: LinearSpec,
        batch: &StateBatch,
        bucket: Option<Bucket>,
    ) -> Result<Self> {
        Ok(match spec {
            LinearSpec::DeltaRule(spec) => {
                Self::DeltaRule(plan(runtime, spec, batch, bucket)?, spec)
            }
            LinearSpec::CausalConv(spec) => Self::CausalConv(plan(runtime, spec, batch, bucket)?),
        })
    }

    /// `inputs` are those [by token](LinearSpec::by_token), as `[rows, tokens, heads, dim]`, and
    /// then the [weights](LinearSpec::weights), as `[heads, dim]`.
    pub fn run<'a>(
        &'a mut self,
        mut inputs: impl Iterator<Item = Tensor<'a, D::Memory>>,
        initial: Option<Tensor<'a, D::Memory>>,
        out: TensorMut<'a, D::Memory>,
        states: TensorMut<'a, D::Memory>,
    ) -> Result<()> {
        let mut next = || inputs.next().expect("the spec lists this tensor");
        match self {
            Self::DeltaRule(plan, spec) => {
                let (q, k, v) = (next(), next(), next());
                let g = (spec.gate != Gate::None).then(&mut next);
                let beta = spec.beta.then(|| next().select(3, 0)).transpose()?;
                plan.run(DeltaInputs { q, k, v, g, beta, scale: None, initial }, out, states)
            }
            Self::CausalConv(plan) => {
                let (x, weight) = (next().select(3, 0)?, next());
                let bias = inputs.next().map(|bias| bias.select(1, 0)).transpose()?;
                plan.run(ConvInputs { x, weight, bias, initial }, out.select(3, 0)?, states)
            }
        }
    }
}

fn plan<D: Backend, S: StateSpec>(
    runtime: &Runtime<D>,
    spec: S,
    batch: &StateBatch,
    bucket: Option<Bucket>,
) -> Result<StatePlan<D, S>> {
    let layer = Recurrence::new(runtime, spec)?;
    bucket.map_or_else(|| layer.plan(batch), |bucket| layer.plan_in(bucket, batch))
}
