//! Either operator's spec, and the sizes that follow from it.

use std::ops::Range;

use heedful::{
    AnySpec, DType, Device, DeviceTensor, Result,
    linear::{ConvSpec, DeltaSpec, Gate},
    model::LinearLayers,
    parse_json,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::noise::Row;

/// A check takes one head of the rule, and this many channels of the convolution.
const SAMPLED_CHANNELS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(tag = "operation", rename_all = "snake_case")]
pub enum LinearSpec {
    DeltaRule(DeltaSpec),
    CausalConv(ConvSpec),
}

impl From<LinearSpec> for AnySpec {
    fn from(spec: LinearSpec) -> Self {
        match spec {
            LinearSpec::DeltaRule(spec) => spec.into(),
            LinearSpec::CausalConv(spec) => spec.into(),
        }
    }
}

impl LinearSpec {
    /// In the order that a layer runs them.
    pub fn of(layers: &LinearLayers) -> [Self; 2] {
        [Self::CausalConv(layers.conv), Self::DeltaRule(layers.rule)]
    }

    pub fn parse(operation: &Value, fields: Map<String, Value>) -> Result<Self, String> {
        match operation.as_str() {
            Some("delta_rule") => {
                with_options_of(DeltaSpec::new(1, 1, 1, 1, DType::F32), fields).map(Self::DeltaRule)
            }
            Some("causal_conv") => {
                with_options_of(ConvSpec::new(1, 1, DType::F32), fields).map(Self::CausalConv)
            }
            _ => Err(format!(
                "operation is {operation}, but must be attention, delta_rule or causal_conv"
            )),
        }
    }

    /// What a token has in Q, K, V and any gate and beta, or in the convolution's input.
    pub fn by_token(&self) -> Vec<Row> {
        let Self::DeltaRule(spec) = *self else { return vec![self.out()] };
        let key = Row { dtype: spec.dtype, heads: spec.k_heads, dim: spec.k_dim };
        let numbers = |dim| Row { dtype: DType::F32, heads: spec.v_heads, dim };
        let g = match spec.gate {
            Gate::None => None,
            Gate::Head => Some(numbers(1)),
            Gate::Channel => Some(numbers(spec.k_dim)),
        };
        [key, key, self.out()].into_iter().chain(g).chain(spec.beta.then(|| numbers(1))).collect()
    }

    /// The convolution's weights, and any bias.
    pub fn weights(&self) -> Vec<Row> {
        let Self::CausalConv(spec) = *self else { return Vec::new() };
        let taps = Row { dim: spec.width, ..self.out() };
        [taps].into_iter().chain(spec.bias.then(|| self.out())).collect()
    }

    pub fn out(&self) -> Row {
        match *self {
            Self::DeltaRule(spec) => {
                Row { dtype: spec.dtype, heads: spec.v_heads, dim: spec.v_dim }
            }
            Self::CausalConv(spec) => Row { dtype: spec.dtype, heads: spec.channels, dim: 1 },
        }
    }

    /// The type and the shape of a pool.
    pub fn states(&self, slots: usize) -> (DType, Vec<usize>) {
        match self {
            Self::DeltaRule(spec) => (DType::F32, [&[slots][..], &spec.state_shape()].concat()),
            Self::CausalConv(spec) => (spec.dtype, [&[slots][..], &spec.state_shape()].concat()),
        }
    }

    /// A pool of zeros.
    pub fn pool<D: Device>(&self, device: &D, slots: usize) -> Result<DeviceTensor<D>> {
        let (dtype, shape) = self.states(slots);
        DeviceTensor::zeros(device, dtype, &shape)
    }

    /// The memory of one layer's tensors and pool.
    pub fn layer_bytes(&self, tokens: usize, slots: usize) -> u128 {
        let bytes = |rows: Vec<Row>| rows.iter().map(Row::bytes).sum::<usize>();
        let token = bytes(self.by_token()) + self.out().bytes();
        let state = match self {
            Self::DeltaRule(spec) => spec.state_bytes(),
            Self::CausalConv(spec) => spec.state_bytes(),
        };
        tokens as u128 * token as u128
            + slots as u128 * state as u128
            + bytes(self.weights()) as u128
    }

    /// The rule multiplies and adds each element of a state three times: to read it with K, to
    /// update it, and to read it with Q. Without the correction there is no first read.
    pub fn operations_per_token(&self) -> u64 {
        let per_output = match self {
            Self::DeltaRule(spec) => spec.k_dim * if spec.beta { 6 } else { 4 },
            Self::CausalConv(spec) => 2 * spec.width,
        };
        per_output as u64 * self.out().len() as u64
    }

    /// Some heads of the output to check.
    pub fn sample_heads(&self, rng: &mut fastrand::Rng) -> Range<usize> {
        let heads = self.out().heads;
        let count = if let Self::CausalConv(_) = self { SAMPLED_CHANNELS.min(heads) } else { 1 };
        let first = rng.usize(..=heads - count);
        first..first + count
    }
}

/// A spec from `fields`. Its sizes and type are required, and its options default to `usual`'s.
fn with_options_of<S: Serialize + DeserializeOwned>(
    usual: S,
    mut fields: Map<String, Value>,
) -> Result<S, String> {
    for (key, value) in json!(usual).as_object().into_iter().flatten() {
        if !value.is_number() && key != "dtype" {
            fields.entry(key).or_insert(value.clone());
        }
    }
    parse_json(&Value::from(fields).to_string())
}
