//! The tensors and the work that follow from either operator's spec.

use std::ops::Range;

use heedful::{DType, Device, DeviceTensor, Result, linear::Gate};
use heedful_conformance::linear::LinearSpec;

use crate::noise::Row;

/// A check takes one head of the rule, and this many channels of the convolution.
const SAMPLED_CHANNELS: usize = 64;
/// Keys are about this long, as a model's normalized ones are. Past the square root of 2, the
/// correction would overshoot and the state grow without bound.
const MOST_KEY_LENGTH: f32 = 1.4;
/// A state keeps about nineteen twentieths of itself at each token.
const LEAST_GATE: f32 = -0.1;

pub struct LinearSizes {
    /// Q, K, V and any gate and beta, or the convolution's input, each with its range of values.
    pub by_token: Vec<(Row, Range<f32>)>,
    /// The convolution's weights, and any bias.
    pub weights: Vec<(Row, Range<f32>)>,
    pub out: Row,
    /// The rule multiplies and adds each element of a state three times: to read it with K, to
    /// update it, and to read it with Q. Without the correction there is no first read.
    pub operations_per_output: usize,
    state: (DType, Vec<usize>),
    sampled_heads: usize,
}

impl LinearSizes {
    pub fn of(spec: LinearSpec) -> Self {
        match spec {
            LinearSpec::Delta(spec) => {
                let key = Row { dtype: spec.dtype, heads: spec.k_heads, dim: spec.k_dim };
                let out = Row { dtype: spec.dtype, heads: spec.v_heads, dim: spec.v_dim };
                let numbers = |dim| Row { dtype: DType::F32, dim, ..out };
                let most = MOST_KEY_LENGTH / (spec.k_dim as f32).sqrt();
                let gates = numbers(if spec.gate == Gate::Channel { spec.k_dim } else { 1 });
                let mut by_token = vec![(key, -2.0..2.0), (key, -most..most), (out, -2.0..2.0)];
                by_token.extend((spec.gate != Gate::None).then_some((gates, LEAST_GATE..0.0)));
                by_token.extend(spec.beta.then_some((numbers(1), 0.0..1.0)));
                Self {
                    by_token,
                    weights: Vec::new(),
                    out,
                    operations_per_output: spec.k_dim * if spec.beta { 6 } else { 4 },
                    state: (DType::F32, spec.state_shape().into()),
                    sampled_heads: 1,
                }
            }
            LinearSpec::Conv(spec) => {
                let out = Row { dtype: spec.dtype, heads: spec.channels, dim: 1 };
                let mut weights = vec![(Row { dim: spec.width, ..out }, -1.0..1.0)];
                weights.extend(spec.bias.then_some((out, -1.0..1.0)));
                Self {
                    by_token: vec![(out, -2.0..2.0)],
                    weights,
                    out,
                    operations_per_output: 2 * spec.width,
                    state: (spec.dtype, spec.state_shape().into()),
                    sampled_heads: SAMPLED_CHANNELS.min(spec.channels),
                }
            }
        }
    }

    /// A pool of zeros.
    pub fn pool<D: Device>(&self, device: &D, slots: usize) -> Result<DeviceTensor<D>> {
        DeviceTensor::zeros(device, self.state.0, &[&[slots], &self.state.1[..]].concat())
    }

    /// The memory of one layer's tensors and pool.
    pub fn layer_bytes(&self, tokens: usize, slots: usize) -> u128 {
        let bytes = |rows: &[(Row, _)]| rows.iter().map(|it| it.0.bytes() as u128).sum::<u128>();
        let token = bytes(&self.by_token) + self.out.bytes() as u128;
        let state = self.state.0.size() * self.state.1.iter().product::<usize>();
        tokens as u128 * token + slots as u128 * state as u128 + bytes(&self.weights)
    }

    /// Some heads of the output to check.
    pub fn sample_heads(&self, rng: &mut fastrand::Rng) -> Range<usize> {
        let first = rng.usize(..=self.out.heads - self.sampled_heads);
        first..first + self.sampled_heads
    }
}
