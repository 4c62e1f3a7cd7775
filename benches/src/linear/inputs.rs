//! Random inputs under which states stay bounded, and the reference's output for them.

use std::ops::Range;

use heedful::{
    Backend, Device, DeviceTensor, Result, Tensor, TensorMut,
    linear::{ConvInputs, DeltaInputs, Gate},
};
use heedful_conformance::linear::{
    ConvTensors, DeltaTensors, LinearCase, LinearPlan, LinearSpec, LinearTensors,
};
use itertools::Itertools;

use super::LinearSizes;
use crate::noise::{Noise, Row};

pub struct Input {
    pub row: Row,
    pub noise: Noise,
}

pub struct LinearInputs {
    pub spec: LinearSpec,
    pub sizes: LinearSizes,
    pub by_token: Vec<Input>,
    weights: Vec<Input>,
}

/// One layer on a device. `T` holds a row for each token.
pub struct LayerTensors<D: Device, T> {
    pub by_token: Vec<T>,
    pub weights: Vec<DeviceTensor<D>>,
    pub out: T,
    pub states: DeviceTensor<D>,
}

impl LinearInputs {
    pub fn new(spec: LinearSpec) -> Self {
        let sizes = LinearSizes::of(spec);
        let input = |((row, values), seed): (&(Row, Range<f32>), u64)| {
            let draw =
                |rng: &mut fastrand::Rng| values.start + (values.end - values.start) * rng.f32();
            Input { row: *row, noise: Noise::new(row.dtype, seed, draw) }
        };
        let mut by_token =
            Vec::from_iter(sizes.by_token.iter().chain(&sizes.weights).zip(0..).map(input));
        let weights = by_token.split_off(sizes.by_token.len());
        Self { spec, sizes, by_token, weights }
    }

    /// `inputs` are those by token, as `[rows, tokens, heads, dim]`, and then the weights, as
    /// `[heads, dim]`.
    pub fn run<'a, D: Backend>(
        &self,
        plan: &'a mut LinearPlan<D>,
        mut inputs: impl Iterator<Item = Tensor<'a, D::Memory>>,
        initial: Option<Tensor<'a, D::Memory>>,
        out: TensorMut<'a, D::Memory>,
        states: TensorMut<'a, D::Memory>,
    ) -> Result<()> {
        let has_gate = matches!(self.spec, LinearSpec::Delta(spec) if spec.gate != Gate::None);
        let mut next = || inputs.next().expect("the sizes list this tensor");
        match plan {
            LinearPlan::Delta(plan) => {
                let (q, k, v, g) = (next(), next(), next(), has_gate.then(next));
                let beta = inputs.next().map(|beta| beta.select(3, 0)).transpose()?;
                plan.run(DeltaInputs { q, k, v, g, beta, scale: None, initial }, out, states)
            }
            LinearPlan::Conv(plan) => {
                let (x, weight) = (next().select(3, 0)?, next());
                let bias = inputs.next().map(|bias| bias.select(1, 0)).transpose()?;
                plan.run(ConvInputs { x, weight, bias, initial }, out.select(3, 0)?, states)
            }
        }
    }

    /// A layer with a pool of zeros. `rows` makes each input, given its noise, and the output.
    pub fn layer<D: Device, T>(
        &self,
        device: &D,
        index: usize,
        slots: usize,
        rows: impl Fn(Row, Option<&Noise>) -> Result<T>,
    ) -> Result<LayerTensors<D, T>> {
        let upload = |it: &Input| it.noise.tensor(device, index, &[it.row.heads, it.row.dim]);
        Ok(LayerTensors {
            by_token: self.by_token.iter().map(|it| rows(it.row, Some(&it.noise))).try_collect()?,
            weights: self.weights.iter().map(upload).try_collect()?,
            out: rows(self.sizes.out, None)?,
            states: self.sizes.pool(device, slots)?,
        })
    }

    /// The first layer, on sequences of these lengths.
    pub fn case(&self, lengths: Vec<usize>) -> Result<LinearCase> {
        let tokens = Vec::from_iter((0..lengths.iter().sum()).map(|token| (0, token)));
        self.case_of(0, 0..self.sizes.out.heads, &tokens, lengths)
    }

    /// The exact output of these heads, for the `last` tokens of a sequence that starts from zeros.
    ///
    /// Each token of its `history` is given by the layer of the noise that it comes from, and its
    /// index there.
    pub fn reference(
        &self,
        layer: usize,
        heads: Range<usize>,
        history: &[(usize, usize)],
        last: usize,
    ) -> Result<Vec<f64>> {
        let skipped = (history.len() - last) * self.sizes.out.span(&heads).len();
        let [mut out, _] = self.case_of(layer, heads, history, vec![history.len()])?.reference()?;
        Ok(out.split_off(skipped))
    }

    /// `heads` are all of the rule's or one of them, or any of the convolution's.
    fn case_of(
        &self,
        layer: usize,
        heads: Range<usize>,
        tokens: &[(usize, usize)],
        lengths: Vec<usize>,
    ) -> Result<LinearCase> {
        let gather = |input: &Input, heads: &Range<usize>, tokens: &[_], shape: &[usize]| {
            let (Input { row, noise }, span) = (input, input.row.span(heads));
            let starts =
                tokens.iter().map(|&(layer, token)| (layer, token * row.len() + span.start));
            noise.gather(row.dtype, shape, starts, span.len())
        };
        let by_head = |input: &Input, heads: &Range<usize>| {
            gather(input, heads, tokens, &[tokens.len(), heads.len(), input.row.dim])
        };
        let numbers = |input| gather(input, &heads, tokens, &[tokens.len(), heads.len()]);
        let (inputs, count) = (&self.by_token, heads.len());
        let tensors = match self.spec {
            LinearSpec::Delta(spec) => {
                let first = spec.key_head(heads.start);
                let key_heads = first..first + spec.k_heads.min(count);
                let g = (spec.gate != Gate::None).then(|| by_head(&inputs[3], &heads));
                LinearTensors::Delta(DeltaTensors {
                    q: by_head(&inputs[0], &key_heads)?,
                    k: by_head(&inputs[1], &key_heads)?,
                    v: by_head(&inputs[2], &heads)?,
                    g: g.transpose()?,
                    beta: inputs.last().filter(|_| spec.beta).map(numbers).transpose()?,
                    scale: None,
                    normalize_qk: spec.normalize_qk,
                    head_map: spec.head_map,
                })
            }
            LinearSpec::Conv(spec) => {
                let weights = |input, shape: &[usize]| gather(input, &heads, &[(layer, 0)], shape);
                LinearTensors::Conv(ConvTensors {
                    x: numbers(&inputs[0])?,
                    weight: weights(&self.weights[0], &[count, spec.width])?,
                    bias: self.weights.get(1).map(|bias| weights(bias, &[count])).transpose()?,
                    silu: spec.silu,
                })
            }
        };
        Ok(LinearCase::new(tensors, lengths))
    }
}
