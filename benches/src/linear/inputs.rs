//! Random inputs under which states stay bounded, and the reference's output for them.

use std::ops::Range;

use heedful::{Device, DeviceTensor, Result, linear::Gate};
use heedful_conformance::{
    HostTensor,
    linear::{ConvTensors, DeltaTensors, LinearCase, LinearTensors},
};

use super::LinearSpec;
use crate::noise::{Noise, Row};

/// Keys are about this long, as a model's normalized ones are. Past the square root of 2, the
/// correction would overshoot and the state grow without bound.
const MOST_KEY_LENGTH: f32 = 1.4;
/// A state keeps about nineteen twentieths of itself at each token.
const LEAST_GATE: f32 = -0.1;

pub struct Input {
    pub row: Row,
    pub noise: Noise,
}

pub struct LinearInputs {
    pub spec: LinearSpec,
    pub by_token: Vec<Input>,
    weights: Vec<Input>,
}

impl LinearInputs {
    pub fn new(spec: LinearSpec) -> Self {
        let bounds = match spec {
            LinearSpec::DeltaRule(spec) => {
                let most = MOST_KEY_LENGTH / (spec.k_dim as f32).sqrt();
                let g = (spec.gate != Gate::None).then_some([LEAST_GATE, 0.0]);
                Vec::from_iter(
                    [[-2.0, 2.0], [-most, most], [-2.0, 2.0]]
                        .into_iter()
                        .chain(g)
                        .chain([[0.0, 1.0]]),
                )
            }
            LinearSpec::CausalConv(_) => vec![[-2.0, 2.0], [-1.0, 1.0], [-1.0, 1.0]],
        };
        let input = |((row, [low, high]), seed): ((Row, [f32; 2]), u64)| Input {
            row,
            noise: Noise::new(row.dtype, seed, |rng| low + (high - low) * rng.f32()),
        };
        let rows = spec.by_token().into_iter().chain(spec.weights());
        let mut by_token = Vec::from_iter(rows.zip(bounds).zip(0..).map(input));
        let weights = by_token.split_off(spec.by_token().len());
        Self { spec, by_token, weights }
    }

    pub fn upload_weights<D: Device>(
        &self,
        device: &D,
        layer: usize,
    ) -> Result<Vec<DeviceTensor<D>>> {
        let upload =
            |Input { row, noise }: &Input| noise.tensor(device, layer, &[row.heads, row.dim]);
        self.weights.iter().map(upload).collect()
    }

    /// The first layer, on sequences of these lengths.
    pub fn case(&self, lengths: Vec<usize>) -> Result<LinearCase> {
        let tokens = Vec::from_iter((0..lengths.iter().sum()).map(|token| (0, token)));
        self.case_of(0, 0..self.spec.out().heads, &tokens, lengths)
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
        let skipped = (history.len() - last) * self.spec.out().span(&heads).len();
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
        let gather = |Input { row, noise }: &Input,
                      heads: &Range<usize>,
                      tokens: &[(usize, usize)],
                      shape: &[usize]| {
            let (span, mut values) = (row.span(heads), Vec::new());
            for &(layer, token) in tokens {
                noise.read(layer, token * row.len() + span.start, span.len(), &mut values)?;
            }
            HostTensor::from_f32(row.dtype, shape, &values)
        };
        let by_head = |input: &Input, heads: &Range<usize>| {
            gather(input, heads, tokens, &[tokens.len(), heads.len(), input.row.dim])
        };
        let numbers = |input| gather(input, &heads, tokens, &[tokens.len(), heads.len()]);
        let (inputs, count) = (&self.by_token, heads.len());
        let tensors = match self.spec {
            LinearSpec::DeltaRule(spec) => {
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
            LinearSpec::CausalConv(spec) => {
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
