//! The tensors and states that a hybrid's linear layers run on, and the check of their output.

use heedful::{Backend, Bucket, DeviceTensor, Result, Runtime, linear::StateBatch};
use heedful_conformance::{Comparison, compare_out, linear::LinearSpec};

use super::{
    pass::Pass,
    prefixes::Prefixes,
    tensors::{Activations, Allotment},
};
use crate::linear::{LayerTensors, LinearInputs};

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

type TensorSet<D> = LayerTensors<D, Activations<D>>;

impl<'a, D: Backend> OperatorLayers<'a, D> {
    pub fn new(
        runtime: &'a Runtime<D>,
        spec: LinearSpec,
        layers: usize,
        prefixes: &'a Prefixes,
        Allotment { tokens, sets, pages: slots, .. }: Allotment,
    ) -> Result<Self> {
        let (device, inputs) = (runtime.device(), LinearInputs::new(spec));
        let set = |index| {
            inputs.layer(device, index, slots, |row, _| Activations::new(device, row, tokens))
        };
        let pool = || inputs.sizes.pool(device, slots);
        let spare = (1..layers).contains(&sets).then(pool).transpose()?;
        let borrowers = spare.map(|pool| (layers - sets, pool));
        let sets = (0..sets).map(set).collect::<Result<_>>()?;
        Ok(Self { runtime, prefixes, inputs, sets, borrowers })
    }

    pub fn fill(&mut self, pass: &Pass<'_>) -> Result<()> {
        for (layer, set) in self.sets.iter_mut().enumerate() {
            let seed = |request, position| self.prefixes.seed(layer, request, position);
            for (tensor, input) in set.by_token.iter_mut().zip(&self.inputs.by_token) {
                tensor.fill_from(self.runtime.device(), pass, &input.noise, seed)?;
            }
        }
        Ok(())
    }

    pub fn run(&mut self, batch: &StateBatch, bucket: Bucket, shape: [usize; 2]) -> Result<()> {
        let mut plan = self.inputs.spec.plan(self.runtime, Some(bucket), batch)?;
        let mut run = |set: &mut TensorSet<D>, spare: Option<&mut DeviceTensor<D>>| {
            let TensorSet { by_token, weights, out, states } = set;
            let by_token = by_token.iter().map(|it| it.view(shape)).collect::<Result<Vec<_>>>()?;
            let inputs = by_token.into_iter().chain(weights.iter().map(DeviceTensor::view));
            let (initial, states) = match spare {
                Some(spare) => (Some(states.view()), spare.view_mut()),
                None => (None, states.view_mut()),
            };
            self.inputs.run(&mut plan, inputs, initial, out.view_mut(shape)?, states)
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
        let (layer, sizes) = (rng.usize(..self.sets.len()), &self.inputs.sizes);
        let (chunk, token, index) = pass.sample(rng);
        let at = |position| (self.prefixes.seed(layer, chunk.request, position), 0);
        let (history, heads) =
            (Vec::from_iter((0..=chunk.context + token).map(at)), sizes.sample_heads(rng));
        let out = self.sets[layer].out.read_token(self.runtime.device(), index)?;
        let out = &out[sizes.out.span(&heads)];
        Ok(compare_out(sizes.out.dtype, out, &self.inputs.reference(layer, heads, &history, 1)?))
    }
}
