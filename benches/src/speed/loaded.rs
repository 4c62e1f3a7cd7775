//! A workload's tensors on a device, and one step over them.

use heedful::{
    Attention, Backend, Batch, DType, DeviceTensor, Error, Inputs, KvLayout, Mask, MergePlan,
    Outputs, Plan, Result, Runtime, hal::DeviceKind,
};

use super::{Workload, host_data::HostData, host_memory};
use crate::noise::KvNoise;

/// Room for threads' stacks, plans and the like.
const SPARE_BYTES: u128 = 32 << 20;

/// K's or V's elements, and any scales.
type KvTensor<D> = (DeviceTensor<D>, Option<DeviceTensor<D>>);

/// A workload with random inputs in a device's memory. Each layer has tensors of its own, as in a
/// model, so that a layer does not find its keys in the processor's cache.
pub struct LoadedWorkload<D: Backend> {
    pub(super) workload: Workload,
    pub(super) data: HostData,
    pub(super) attention: Attention<D>,
    batch: Batch,
    by_hand: Option<PrefixByHand<D>>,
    layers: Vec<LayerTensors<D>>,
    /// As [`HostData::shared`] gives them.
    shared: [Option<DeviceTensor<D>>; 5],
}

/// What [`LoadedWorkload::plan`] makes, and [`LoadedWorkload::run_layers`] takes.
pub struct StepPlans<D: Backend> {
    own: Plan<D>,
    /// The plan of a shared prefix that is served by hand, and of the merge.
    by_hand: Option<(Plan<D>, MergePlan<D>)>,
}

struct LayerTensors<D: Backend> {
    q: DeviceTensor<D>,
    k: KvTensor<D>,
    /// `None` if V is a part of K.
    v: Option<KvTensor<D>>,
    out: DeviceTensor<D>,
}

/// A shared prefix with a plan of its own, and room for its result and that of the other keys.
struct PrefixByHand<D: Backend> {
    batch: Batch,
    outs: DeviceTensor<D>,
    lses: DeviceTensor<D>,
}

impl<D: Backend> LoadedWorkload<D> {
    /// Refuses a workload that the device cannot serve or hold, without allocating for it.
    pub fn admit(runtime: &Runtime<D>, workload: &Workload) -> Result<()> {
        Attention::new(runtime, workload.spec())?;
        let on_host = runtime.device().info().kind != DeviceKind::Accelerator;
        let tensors = if on_host { workload.tensor_bytes() } else { 0 };
        let needed = tensors + workload.host_bytes() + SPARE_BYTES;
        match host_memory::available_bytes() {
            Some(available) if needed > available.into() => Err(Error::Invalid(format!(
                "the step takes {needed} bytes of memory, but only {available} are free: use fewer \
                 layers or shorter seqs"
            ))),
            _ => Ok(()),
        }
    }

    /// Allocates and fills the tensors, and compiles the programs.
    pub fn new(runtime: &Runtime<D>, workload: &Workload) -> Result<Self> {
        Self::admit(runtime, workload)?;
        let (device, data) = (runtime.device(), HostData::new(workload));
        let attention = Attention::new(runtime, workload.spec())?;
        let batch = data.batch(workload, if workload.by_hand { workload.shared_prefix } else { 0 });
        attention.plan(&batch, workload.plan_mask())?;
        let layers =
            (0..workload.layers).map(|layer| LayerTensors::new(device, workload, &data, layer));
        let mut shared = [const { None }; 5];
        for (tensor, host) in shared.iter_mut().zip(data.shared(workload)?) {
            *tensor = host.map(|host| host.upload(device)).transpose()?;
        }
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            shared,
            by_hand: workload
                .by_hand
                .then(|| PrefixByHand::new(device, workload, &data))
                .transpose()?,
            workload: workload.clone(),
            data,
            attention,
            batch,
        })
    }

    /// Plans once, runs every layer, and waits for the device. This is what is timed.
    pub fn run(&mut self) -> Result<()> {
        let mut plans = self.plan()?;
        self.run_layers(&mut plans)?;
        Ok(self.attention.runtime().device().sync()?)
    }

    /// The first part of [`run`](Self::run).
    pub fn plan(&self) -> Result<StepPlans<D>> {
        let (attention, workload) = (&self.attention, &self.workload);
        let by_hand = |prefix: &PrefixByHand<D>| -> Result<_> {
            Ok((
                attention.plan(&prefix.batch, Mask::full())?,
                attention.plan_merge(workload.tokens())?,
            ))
        };
        let by_hand = self.by_hand.as_ref().map(by_hand).transpose()?;
        Ok(StepPlans { own: attention.plan(&self.batch, workload.plan_mask())?, by_hand })
    }

    /// Queues every layer with this step's own `plans`. It neither allocates nor waits, so a CUDA
    /// graph can capture it.
    pub fn run_layers(&mut self, plans: &mut StepPlans<D>) -> Result<()> {
        for LayerTensors { q, k, v, out } in &mut self.layers {
            let inputs = inputs(&self.workload, q, k, v.as_ref(), &self.shared)?;
            let by_hand = self.by_hand.as_mut().zip(plans.by_hand.as_mut());
            let Some((PrefixByHand { outs, lses, .. }, (prefix, merge))) = by_hand else {
                plans.own.run(inputs, out.view_mut())?;
                continue;
            };
            for (state, plan) in [prefix, &mut plans.own].into_iter().enumerate() {
                let outputs = Outputs::new(outs.view_mut().select(0, state)?);
                plan.run(inputs, outputs.lse(lses.view_mut().select(0, state)?))?;
            }
            merge.merge_states(outs.view(), lses.view(), out.view_mut())?;
        }
        Ok(())
    }

    /// Zeroes the outputs, so that a check cannot pass on what an earlier run left.
    pub(super) fn clear_outputs(&mut self) -> Result<()> {
        let device = self.attention.runtime().device();
        for LayerTensors { out, .. } in &mut self.layers {
            *out = DeviceTensor::zeros(device, out.view().dtype(), out.view().shape())?;
        }
        Ok(())
    }

    /// Downloads one head of one token's output.
    pub(super) fn output(&mut self, layer: usize, token: usize, head: usize) -> Result<Vec<f32>> {
        let spec = self.workload.spec();
        let mut bytes = vec![0; spec.v_head_dim * spec.dtype.size()];
        let start = (token * spec.q_heads + head) * bytes.len();
        let source = self.layers[layer].out.bytes_mut().slice(start..start + bytes.len())?;
        self.attention.runtime().device().read(source.as_view(), &mut bytes)?;
        Ok(spec.dtype.decode_all(&bytes))
    }
}

fn inputs<'a, D: Backend>(
    workload: &Workload,
    q: &'a DeviceTensor<D>,
    k: &'a KvTensor<D>,
    v: Option<&'a KvTensor<D>>,
    [sinks, slopes, mask, bias, lists]: &'a [Option<DeviceTensor<D>>; 5],
) -> Result<Inputs<'a, D::Memory>> {
    let (spec, v) = (workload.spec(), v.unwrap_or(k));
    let layout = if workload.head_major { KvLayout::HeadMajor } else { KvLayout::TokenMajor };
    let view = |tensor: &'a DeviceTensor<D>| layout.as_token_major(tensor.view());
    let values = view(&v.0)?.narrow(3, 0..spec.v_format.stored_len(spec.v_head_dim))?;
    let scales = |of: &'a KvTensor<D>| of.1.as_ref().map(view).transpose();
    let inputs = Inputs::new(q.view(), view(&k.0)?, values);
    let inputs = scales(k)?.into_iter().fold(inputs, Inputs::k_scales);
    let inputs = scales(v)?.into_iter().fold(inputs, Inputs::v_scales);
    // A cache of i8 with no tensor of scales must have its one scale stated.
    let inputs = inputs.kv_scales(1.0, 1.0);
    let inputs = workload.scale.into_iter().fold(inputs, Inputs::scale);
    let inputs = workload.softcap.into_iter().fold(inputs, Inputs::softcap);
    let given = |tensor: &'a Option<DeviceTensor<D>>| tensor.iter().map(DeviceTensor::view);
    let inputs = given(sinks).fold(inputs, Inputs::sinks);
    let inputs = given(slopes).fold(inputs, Inputs::alibi_slopes);
    let inputs = given(mask).fold(inputs, Inputs::mask);
    let inputs = given(bias).fold(inputs, Inputs::bias);
    Ok(given(lists).fold(inputs, Inputs::key_indices))
}

impl<D: Backend> LayerTensors<D> {
    fn new(device: &D, workload: &Workload, data: &HostData, layer: usize) -> Result<Self> {
        let (spec, tokens) = (workload.spec(), workload.tokens());
        let ([rows, keys], heads) = (workload.kv_rows(), spec.kv_heads);
        let kv_shape = if workload.head_major { [rows, heads, keys] } else { [rows, keys, heads] };
        let stored =
            |noise: &KvNoise| noise.tensors(&kv_shape, |it, shape| it.tensor(device, layer, shape));
        Ok(Self {
            q: data.q.tensor(device, layer, &[tokens, spec.q_heads, spec.head_dim])?,
            k: stored(&data.k)?,
            v: (!workload.latent).then(|| stored(&data.v)).transpose()?,
            out: DeviceTensor::zeros(device, spec.dtype, &[tokens, spec.q_heads, spec.v_head_dim])?,
        })
    }
}

impl<D: Backend> PrefixByHand<D> {
    fn new(device: &D, workload: &Workload, data: &HostData) -> Result<Self> {
        let (spec, tokens) = (workload.spec(), workload.tokens());
        let shape = [2, tokens, spec.q_heads, spec.v_head_dim];
        Ok(Self {
            batch: data.prefix_batch(workload),
            outs: DeviceTensor::zeros(device, spec.dtype, &shape)?,
            lses: DeviceTensor::zeros(device, DType::F32, &shape[..3])?,
        })
    }
}
