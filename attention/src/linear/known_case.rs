//! The small case of each operator that an accelerator's self-check runs: a fresh prompt that saves
//! its state on the way, and a decode in place.

use super::{
    CausalConv, ConvInputs, ConvSpec, DeltaInputs, DeltaRule, DeltaSpec, Gate, StateBatch,
    StateSequence,
};
use crate::{Backend, DType, DeviceTensor, Result, Runtime};

const TOKENS: usize = 6;
const SLOTS: usize = 3;

type Results = Result<Vec<(&'static str, Vec<f32>)>>;

fn batch() -> StateBatch {
    let mut batch = StateBatch::new();
    batch.push_saving(StateSequence::fresh(TOKENS - 1, 2), [(2, 0)]);
    batch.push(StateSequence::new(1, 1));
    batch
}

/// Values that are spread over `range`, in an order that `seed` decides.
fn spread<D: Backend>(
    device: &D,
    (dtype, shape): (DType, &[usize]),
    seed: u32,
    [low, high]: [f32; 2],
) -> Result<DeviceTensor<D>> {
    let mut bits = seed;
    let value = || {
        bits = bits.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        low + (high - low) * (bits >> 8) as f32 / (1 << 24) as f32
    };
    let values = Vec::from_iter(std::iter::repeat_with(value).take(shape.iter().product()));
    DeviceTensor::from_f32(device, dtype, shape, &values)
}

pub(super) fn delta_rule<D: Backend>(runtime: &Runtime<D>, spec: DeltaSpec) -> Results {
    let mut plan = DeltaRule::new(runtime, spec)?.plan(&batch())?;
    let (device, DeltaSpec { k_heads, v_heads, k_dim, v_dim, dtype, .. }) = (runtime.device(), spec);
    // Keys of about unit length keep the state from growing.
    let key = (k_dim as f32).sqrt().recip();
    let q = spread(device, (dtype, &[TOKENS, k_heads, k_dim]), 1, [-1.0, 1.0])?;
    let k = spread(device, (dtype, &[TOKENS, k_heads, k_dim]), 2, [-key, key])?;
    let v = spread(device, (dtype, &[TOKENS, v_heads, v_dim]), 3, [-1.0, 1.0])?;
    let gates = if spec.gate == Gate::Channel { k_dim } else { 1 };
    let g = spread(device, (DType::F32, &[TOKENS, v_heads, gates]), 4, [-1.0, 0.0])?;
    let beta = spread(device, (DType::F32, &[TOKENS, v_heads]), 5, [0.0, 1.0])?;
    let pool = [&[SLOTS][..], &spec.state_shape()].concat();
    let mut states = spread(device, (DType::F32, &pool), 6, [-key, key])?;
    let mut out = DeviceTensor::zeros(device, dtype, &[TOKENS, v_heads, v_dim])?;
    let inputs = DeltaInputs {
        g: (spec.gate != Gate::None).then(|| g.view()),
        beta: spec.beta.then(|| beta.view()),
        ..DeltaInputs::new(q.view(), k.view(), v.view())
    };
    plan.run(inputs, out.view_mut(), states.view_mut())?;
    Ok(vec![("out", out.to_f32(device)?), ("states", states.to_f32(device)?)])
}

pub(super) fn convolution<D: Backend>(runtime: &Runtime<D>, spec: ConvSpec) -> Results {
    let mut plan = CausalConv::new(runtime, spec)?.plan(&batch())?;
    let (device, ConvSpec { channels, width, dtype, .. }) = (runtime.device(), spec);
    let tensor = |shape: &[usize], seed| spread(device, (dtype, shape), seed, [-1.0, 1.0]);
    let (x, weight) = (tensor(&[TOKENS, channels], 1)?, tensor(&[channels, width], 2)?);
    let (bias, mut states) = (tensor(&[channels], 3)?, tensor(&[SLOTS, width - 1, channels], 4)?);
    let mut out = DeviceTensor::zeros(device, dtype, &[TOKENS, channels])?;
    let bias = spec.bias.then(|| bias.view());
    let inputs = ConvInputs { bias, ..ConvInputs::new(x.view(), weight.view()) };
    plan.run(inputs, out.view_mut(), states.view_mut())?;
    Ok(vec![("out", out.to_f32(device)?), ("states", states.to_f32(device)?)])
}
