//! The tensors and states that a hybrid's linear layers run on, and the check of their output.

use heedful::{Backend, Bucket, DeviceTensor, Result, Runtime, linear::StateBatch};
use heedful_conformance::{Comparison, compare_out};

use super::{
    pass::Pass,
    prefixes::Prefixes,
    tensors::{Activations, seed},
};
use crate::linear::{Input, LinearInputs, LinearPlan, LinearSpec};

/// One operator in all of those layers.
pub struct OperatorLayers<'a, D: Backend> {
    runtime: &'a Runtime<D>,
    prefixes: &'a Prefixes,
    inputs: LinearInputs,
    /// A dry run has none.
    sets: Vec<TensorSet<D>>,
    /// If memory is short, this many layers borrow a set. They do all the work, but leave their
    /// states in the spare pool, so that each set's move on once in a step.
    borrowers: Option<(usize, DeviceTensor<D>)>,
}

struct TensorSet<D: Backend> {
    by_token: Vec<Activations<D>>,
    weights: Vec<DeviceTensor<D>>,
    out: Activations<D>,
    states: DeviceTensor<D>,
}

/// How much memory the linear layers get.
#[derive(Debug, Clone, Copy, Default)]
pub struct StateAllotment {
    /// Tokens in the largest pass.
    pub tokens: usize,
    pub slots: usize,
    /// Sets of a layer's tensors, each with its pool.
    pub sets: usize,
}

impl<'a, D: Backend> OperatorLayers<'a, D> {
    pub fn new(
        runtime: &'a Runtime<D>,
        spec: LinearSpec,
        layers: usize,
        prefixes: &'a Prefixes,
        StateAllotment { tokens, slots, sets }: StateAllotment,
    ) -> Result<Self> {
        let (device, inputs) = (runtime.device(), LinearInputs::new(spec));
        let activations = |row| Activations::new(device, row, tokens);
        let set = |index| {
            Ok(TensorSet {
                by_token: spec.by_token().into_iter().map(activations).collect::<Result<_>>()?,
                weights: inputs.upload_weights(device, index)?,
                out: activations(spec.out())?,
                states: spec.pool(device, slots)?,
            })
        };
        let spare = (1..layers).contains(&sets).then(|| spec.pool(device, slots)).transpose()?;
        let borrowers = spare.map(|pool| (layers - sets, pool));
        let sets = (0..sets).map(set).collect::<Result<_>>()?;
        Ok(Self { runtime, prefixes, inputs, sets, borrowers })
    }

    pub fn fill(&mut self, pass: &Pass<'_>) -> Result<()> {
        for (layer, set) in self.sets.iter_mut().enumerate() {
            for (tensor, Input { row, noise }) in set.by_token.iter_mut().zip(&self.inputs.by_token)
            {
                tensor.fill(self.runtime.device(), pass, |request, position, bytes| {
                    let origin = self.prefixes.origin(request, position);
                    noise.copy(seed(layer, origin, position), row.bytes(), bytes)
                })?;
            }
        }
        Ok(())
    }

    pub fn run(&mut self, batch: &StateBatch, bucket: Bucket, shape: [usize; 2]) -> Result<()> {
        let mut plan = LinearPlan::new(self.runtime, self.inputs.spec, batch, Some(bucket))?;
        let mut run = |set: &mut TensorSet<D>, spare: Option<&mut DeviceTensor<D>>| {
            let TensorSet { by_token, weights, out, states } = set;
            let by_token = by_token.iter().map(|it| it.view(shape)).collect::<Result<Vec<_>>>()?;
            let inputs = by_token.into_iter().chain(weights.iter().map(DeviceTensor::view));
            let (initial, states) = match spare {
                Some(spare) => (Some(states.view()), spare.view_mut()),
                None => (None, states.view_mut()),
            };
            plan.run(inputs, initial, out.view_mut(shape)?, states)
        };
        if let Some((count, spare)) = &mut self.borrowers {
            for turn in (0..self.sets.len()).cycle().take(*count) {
                run(&mut self.sets[turn], Some(spare))?;
            }
        }
        self.sets.iter_mut().try_for_each(|set| run(set, None))
    }

    /// Compares some heads of one token's output with the reference's, which starts from the
    /// request's first token.
    pub fn spot_check(&self, pass: &Pass<'_>, rng: &mut fastrand::Rng) -> Result<Comparison> {
        let (layer, spec) = (rng.usize(..self.sets.len()), self.inputs.spec);
        let (chunk, token, index) = pass.sample(rng);
        let at =
            |position| (seed(layer, self.prefixes.origin(chunk.request, position), position), 0);
        let (history, heads) =
            (Vec::from_iter((0..=chunk.context + token).map(at)), spec.sample_heads(rng));
        let out = self.sets[layer].out.read_token(self.runtime.device(), index)?;
        let out = &out[spec.out().span(&heads)];
        Ok(compare_out(spec.out().dtype, out, &self.inputs.reference(layer, heads, &history, 1)?))
    }
}
