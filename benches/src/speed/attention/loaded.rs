//! Attention's tensors on a device, and one step over them.

use heedful::{
    Attention, Backend, Batch, DType, DeviceTensor, Inputs, KvLayout, Mask, MergePlan, Outputs,
    Plan, Result, Runtime,
};
use heedful_conformance::Comparison;

use super::{check, host_data::HostData, work::AttentionWork};
use crate::{
    noise::{KvNoise, download},
    speed::loaded::{LoadedWorkload, unplanned},
};

/// K's or V's elements, and any scales.
type KvTensor<D> = (DeviceTensor<D>, Option<DeviceTensor<D>>);

pub struct LoadedAttention<D: Backend> {
    pub work: AttentionWork,
    data: HostData,
    pub attention: Attention<D>,
    batch: Batch,
    plan: Option<Plan<D>>,
    by_hand: Option<PrefixByHand<D>>,
    layers: Vec<LayerTensors<D>>,
    /// As [`HostData::shared`] gives them.
    shared: [Option<DeviceTensor<D>>; 5],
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
    plans: Option<(Plan<D>, MergePlan<D>)>,
    outs: DeviceTensor<D>,
    lses: DeviceTensor<D>,
}

impl<D: Backend> LoadedAttention<D> {
    /// Allocates and fills the tensors, and compiles the programs.
    pub fn new(runtime: &Runtime<D>, work: &AttentionWork) -> Result<Self> {
        let (device, data) = (runtime.device(), HostData::new(work));
        let attention = Attention::new(runtime, work.spec())?;
        let batch = data.batch(work, if work.by_hand { work.shared_prefix } else { 0 });
        attention.plan(&batch, work.plan_mask())?;
        let layers = (0..work.layers).map(|layer| LayerTensors::new(device, work, &data, layer));
        let mut shared = [const { None }; 5];
        for (tensor, host) in shared.iter_mut().zip(data.shared(work)?) {
            *tensor = host.map(|host| host.upload(device)).transpose()?;
        }
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            shared,
            by_hand: work.by_hand.then(|| PrefixByHand::new(device, work, &data)).transpose()?,
            work: work.clone(),
            data,
            attention,
            batch,
            plan: None,
        })
    }

    /// Zeroes the outputs, so that a check cannot pass on what an earlier run left.
    pub fn clear_outputs(&mut self) -> Result<()> {
        let device = self.attention.runtime().device();
        for LayerTensors { out, .. } in &mut self.layers {
            *out = DeviceTensor::zeros(device, out.view().dtype(), out.view().shape())?;
        }
        Ok(())
    }
}

impl<D: Backend> LoadedWorkload for LoadedAttention<D> {
    fn plan(&mut self) -> Result<()> {
        let (attention, work) = (&self.attention, &self.work);
        self.plan = None;
        if let Some(PrefixByHand { batch, plans, .. }) = &mut self.by_hand {
            *plans = None;
            *plans =
                Some((attention.plan(batch, Mask::full())?, attention.plan_merge(work.tokens())?));
        }
        self.plan = Some(attention.plan(&self.batch, work.plan_mask())?);
        Ok(())
    }

    fn run_layers(&mut self) -> Result<()> {
        let own = self.plan.as_mut().ok_or_else(unplanned)?;
        for LayerTensors { q, k, v, out } in &mut self.layers {
            let inputs = inputs(&self.work, q, k, v.as_ref(), &self.shared)?;
            let Some(PrefixByHand { outs, lses, plans: Some((prefix, merge)), .. }) =
                &mut self.by_hand
            else {
                own.run(inputs, out.view_mut())?;
                continue;
            };
            for (state, plan) in [prefix, own].into_iter().enumerate() {
                let outputs = Outputs::new(outs.view_mut().select(0, state)?);
                plan.run(inputs, outputs.lse(lses.view_mut().select(0, state)?))?;
            }
            merge.merge_states(outs.view(), lses.view(), out.view_mut())?;
        }
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        Ok(self.attention.runtime().device().sync()?)
    }

    fn compare(&mut self) -> Result<Comparison> {
        let (device, dim) = (self.attention.runtime().device(), self.work.spec().v_head_dim);
        check::compare(&self.work, &self.data, |layer, row| {
            download(device, &mut self.layers[layer].out, row * dim..(row + 1) * dim)
        })
    }
}

fn inputs<'a, D: Backend>(
    work: &AttentionWork,
    q: &'a DeviceTensor<D>,
    k: &'a KvTensor<D>,
    v: Option<&'a KvTensor<D>>,
    [sinks, slopes, mask, bias, lists]: &'a [Option<DeviceTensor<D>>; 5],
) -> Result<Inputs<'a, D::Memory>> {
    let (spec, v) = (work.spec(), v.unwrap_or(k));
    let layout = if work.head_major { KvLayout::HeadMajor } else { KvLayout::TokenMajor };
    let view = |tensor: &'a DeviceTensor<D>| layout.as_token_major(tensor.view());
    let values = view(&v.0)?.narrow(3, 0..spec.v_format.stored_len(spec.v_head_dim))?;
    let scales = |of: &'a KvTensor<D>| of.1.as_ref().map(view).transpose();
    let inputs = Inputs::new(q.view(), view(&k.0)?, values);
    let inputs = scales(k)?.into_iter().fold(inputs, Inputs::k_scales);
    let inputs = scales(v)?.into_iter().fold(inputs, Inputs::v_scales);
    // A cache of i8 with no tensor of scales must have its one scale stated.
    let inputs = inputs.kv_scales(1.0, 1.0);
    let inputs = work.scale.into_iter().fold(inputs, Inputs::scale);
    let inputs = work.softcap.into_iter().fold(inputs, Inputs::softcap);
    let given = |tensor: &'a Option<DeviceTensor<D>>| tensor.iter().map(DeviceTensor::view);
    let inputs = given(sinks).fold(inputs, Inputs::sinks);
    let inputs = given(slopes).fold(inputs, Inputs::alibi_slopes);
    let inputs = given(mask).fold(inputs, Inputs::mask);
    let inputs = given(bias).fold(inputs, Inputs::bias);
    Ok(given(lists).fold(inputs, Inputs::key_indices))
}

impl<D: Backend> LayerTensors<D> {
    fn new(device: &D, work: &AttentionWork, data: &HostData, layer: usize) -> Result<Self> {
        let (spec, tokens) = (work.spec(), work.tokens());
        let ([rows, keys], heads) = (work.kv_rows(), spec.kv_heads);
        let kv_shape = if work.head_major { [rows, heads, keys] } else { [rows, keys, heads] };
        let stored =
            |noise: &KvNoise| noise.tensors(&kv_shape, |it, shape| it.tensor(device, layer, shape));
        Ok(Self {
            q: data.q.tensor(device, layer, &[tokens, spec.q_heads, spec.head_dim])?,
            k: stored(&data.k)?,
            v: (!work.latent).then(|| stored(&data.v)).transpose()?,
            out: DeviceTensor::zeros(device, spec.dtype, &[tokens, spec.q_heads, spec.v_head_dim])?,
        })
    }
}

impl<D: Backend> PrefixByHand<D> {
    fn new(device: &D, work: &AttentionWork, data: &HostData) -> Result<Self> {
        let (spec, tokens) = (work.spec(), work.tokens());
        let shape = [2, tokens, spec.q_heads, spec.v_head_dim];
        Ok(Self {
            batch: data.prefix_batch(work),
            plans: None,
            outs: DeviceTensor::zeros(device, spec.dtype, &shape)?,
            lses: DeviceTensor::zeros(device, DType::F32, &shape[..3])?,
        })
    }
}
