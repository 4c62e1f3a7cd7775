//! The delta rule and its convolution, at the edges of their tiles. Both devices' tests include this.

use heedful::{
    Backend, Bucket, DType, DeviceTensor, Result, Runtime, Tensor, TensorMut,
    backend::Kernels,
    linear::{
        ConvInputs, ConvSpec, DeltaInputs, DeltaSpec, Gate, HeadMap, Recurrence, StateBatch,
        StateOrder, StatePlan, StateSequence, StateSpec,
    },
};

use crate::Outcome;

pub const TOKENS: usize = 120;
const SLOTS: usize = 12;

/// A tensor's type, shape, and the least and the greatest of its random values.
type Form = (DType, Vec<usize>, [f32; 2]);

pub trait Tested: StateSpec {
    /// Those of the inputs, then of the output, then of the pool.
    fn forms(&self) -> Vec<Form>;

    fn run<'a, D: Backend>(
        &self,
        plan: &'a mut StatePlan<D, Self>,
        given: &[Tensor<'a, D::Memory>],
        initial: Option<Tensor<'a, D::Memory>>,
        outputs: [TensorMut<'a, D::Memory>; 2],
    ) -> Result<()>;
}

impl Tested for DeltaSpec {
    fn forms(&self) -> Vec<Form> {
        let Self { k_heads, v_heads, k_dim, v_dim, dtype, .. } = *self;
        let (key, gates) =
            ((k_dim as f32).sqrt().recip(), if self.gate == Gate::Channel { k_dim } else { 1 });
        vec![
            (dtype, vec![TOKENS, k_heads, k_dim], [-1.0, 1.0]),
            (dtype, vec![TOKENS, k_heads, k_dim], [-key, key]),
            (dtype, vec![TOKENS, v_heads, v_dim], [-1.0, 1.0]),
            (DType::F32, vec![TOKENS, v_heads, gates], [-0.2, 0.0]),
            (DType::F32, vec![TOKENS, v_heads], [0.0, 2.0]),
            (dtype, vec![TOKENS, v_heads, v_dim], [1.0, 2.0]),
            (DType::F32, [&[SLOTS][..], &self.state_shape()].concat(), [-key, key]),
        ]
    }

    fn run<'a, D: Backend>(
        &self,
        plan: &'a mut StatePlan<D, Self>,
        given: &[Tensor<'a, D::Memory>],
        initial: Option<Tensor<'a, D::Memory>>,
        [out, states]: [TensorMut<'a, D::Memory>; 2],
    ) -> Result<()> {
        let (g, beta) =
            ((self.gate != Gate::None).then_some(given[3]), self.beta.then_some(given[4]));
        plan.run(
            DeltaInputs { g, beta, initial, ..DeltaInputs::new(given[0], given[1], given[2]) },
            out,
            states,
        )
    }
}

impl Tested for ConvSpec {
    fn forms(&self) -> Vec<Form> {
        let Self { channels, width, dtype, .. } = *self;
        let by_token = vec![TOKENS, channels];
        [
            by_token.clone(),
            vec![channels, width],
            vec![channels],
            by_token,
            vec![SLOTS, width - 1, channels],
        ]
        .map(|shape| (dtype, shape, [-2.0, 2.0]))
        .into()
    }

    fn run<'a, D: Backend>(
        &self,
        plan: &'a mut StatePlan<D, Self>,
        given: &[Tensor<'a, D::Memory>],
        initial: Option<Tensor<'a, D::Memory>>,
        [out, states]: [TensorMut<'a, D::Memory>; 2],
    ) -> Result<()> {
        let bias = self.bias.then_some(given[2]);
        plan.run(ConvInputs { bias, initial, ..ConvInputs::new(given[0], given[1]) }, out, states)
    }
}

/// One layer's tensors, which depend on its spec alone.
pub struct Loaded<D: Backend, S> {
    spec: S,
    pub inputs: Vec<DeviceTensor<D>>,
    pub outputs: [DeviceTensor<D>; 2],
}

impl<D: Backend, S: Tested> Loaded<D, S> {
    pub fn new(device: &D, spec: S) -> Outcome<Self> {
        let (mut rng, mut inputs) = (fastrand::Rng::with_seed(1), Vec::new());
        for (dtype, shape, [low, high]) in spec.forms() {
            let values = (0..shape.iter().product()).map(|_: usize| low + (high - low) * rng.f32());
            inputs.push(DeviceTensor::from_f32(device, dtype, &shape, &Vec::from_iter(values))?);
        }
        let [states, out] = [(); 2].map(|()| inputs.pop().expect("there are two outputs"));
        Ok(Self { spec, inputs, outputs: [out, states] })
    }

    pub fn run(
        &mut self,
        plan: &mut StatePlan<D, S>,
        initial: Option<&DeviceTensor<D>>,
    ) -> Result<()> {
        let inputs = Vec::from_iter(self.inputs.iter().map(DeviceTensor::view));
        let outputs = self.outputs.each_mut().map(DeviceTensor::view_mut);
        self.spec.run(plan, &inputs, initial.map(DeviceTensor::view), outputs)
    }

    pub fn results(&self, device: &D) -> Outcome<[Vec<f32>; 2]> {
        Ok([self.outputs[0].to_f32(device)?, self.outputs[1].to_f32(device)?])
    }
}

/// Every kind of sequence, with tokens between them that belong to none. One saves to the slot
/// that it starts from, and then to another that needs what that held.
pub fn batch() -> StateBatch {
    let mut batch = StateBatch::new();
    batch.push_saving(StateSequence::fresh(70, 11), [(1, 0), (32, 1), (33, 2)]);
    batch.push(StateSequence::new(1, 3).at(0, 72));
    batch.push(StateSequence::fork(0, 4, 5));
    batch.push_saving(StateSequence::fork(2, 6, 7), [(1, 6)]);
    batch.push(StateSequence::fork(35, 4, 8));
    batch.push(StateSequence::stateless(5));
    batch.push(StateSequence::fresh(0, 9));
    batch
}

/// The output and the pool after [`batch`], which may start from a copy of the pool.
pub fn results<D: Backend>(
    runtime: &Runtime<D>,
    spec: impl Tested,
    has_initial: bool,
) -> Outcome<[Vec<f32>; 2]> {
    let device = runtime.device();
    let (mut layer, Loaded { outputs: [_, copy], .. }) =
        (Loaded::new(device, spec)?, Loaded::new(device, spec)?);
    layer
        .run(&mut Recurrence::new(runtime, spec)?.plan(&batch())?, has_initial.then_some(&copy))?;
    layer.results(device)
}

fn agrees_with_the_cpu<D: Backend>(runtime: &Runtime<D>, spec: impl Tested) -> Outcome {
    let (found, expected) =
        (results(runtime, spec, false)?, results(&Runtime::cpu()?, spec, false)?);
    // The two may round to neighbours.
    let tolerance = match spec.forms()[0].0 {
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 2e-5,
    };
    for (found, expected) in found.iter().zip(&expected) {
        let rms = (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt();
        for (index, (a, b)) in found.iter().zip(expected).enumerate() {
            assert!(
                (a - b).abs() <= tolerance * (b.abs() + rms),
                "{spec:?}: {a} at {index}, not {b}"
            );
        }
    }
    assert!(results(runtime, spec, true)? == found, "a second pool changes a bit of {spec:?}");
    Ok(())
}

/// Odd sizes and 16-bit elements, so that heads straddle words.
pub fn awkward_delta() -> DeltaSpec {
    DeltaSpec { normalize_qk: true, ..DeltaSpec::new(2, 4, 37, 35, DType::F16) }
}

pub fn awkward_conv() -> ConvSpec {
    ConvSpec { bias: true, ..ConvSpec::new(301, 4, DType::BF16) }
}

pub fn heads_and_widths_of_every_size_agree_with_the_cpu<D: Backend>(
    runtime: &Runtime<D>,
) -> Outcome {
    let (head_map, state_order) = (HeadMap::Tiled, StateOrder::ValueMajor);
    for spec in [
        awkward_delta(),
        DeltaSpec { gate: Gate::Channel, state_order, ..DeltaSpec::new(1, 1, 256, 18, DType::F32) },
        DeltaSpec {
            gate: Gate::None,
            beta: false,
            head_map,
            ..DeltaSpec::new(2, 4, 1, 1, DType::BF16)
        },
    ] {
        agrees_with_the_cpu(runtime, spec)?;
    }
    let [narrow, wide] = [1, 16].map(|width| ConvSpec::new(5, width, DType::F32));
    for spec in [awkward_conv(), ConvSpec { silu: false, ..narrow }, wide] {
        agrees_with_the_cpu(runtime, spec)?;
    }
    Ok(())
}

/// The layers of Qwen3.5, of Kimi Linear, and the largest, whose machine code is checked.
fn real_specs() -> ([DeltaSpec; 3], ConvSpec) {
    let qwen = DeltaSpec { normalize_qk: true, ..DeltaSpec::new(16, 32, 128, 128, DType::BF16) };
    let kimi = DeltaSpec { gate: Gate::Channel, state_order: StateOrder::ValueMajor, ..qwen };
    let largest =
        DeltaSpec { gate: Gate::Channel, k_dim: 256, v_dim: 256, dtype: DType::F32, ..qwen };
    ([qwen, kimi, largest], ConvSpec::new(8192, 4, DType::BF16))
}

/// The sources of an operator's programs, its own kernel's first.
fn sources<D: Backend, S: StateSpec>(device: &D, spec: S) -> Outcome<Vec<D::Source>> {
    let operators = D::Source::operators(device);
    let kernels = operators.get::<S>().ok_or("the device lacks the operator")?;
    let keys = kernels.keys(device, &spec, &Bucket::new(4, 64, 64, 64))?;
    keys.iter().map(|key| Ok(kernels.source(device, key)?)).collect()
}

/// Those of all [`real_specs`].
pub fn real_sources<D: Backend>(device: &D) -> Outcome<Vec<D::Source>> {
    let (rules, convolution) = real_specs();
    let mut all = sources(device, convolution)?;
    for spec in rules {
        all.push(sources(device, spec)?.swap_remove(0));
    }
    Ok(all)
}
