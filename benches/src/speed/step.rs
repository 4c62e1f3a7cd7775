//! A workload's tensors on a device, and one step over them.

use heedful::{
    Attention, Backend, Batch, DType, DeviceTensor, Error, Inputs, Result, Runtime, Sequence,
    hal::DeviceKind,
};

use super::{Workload, host_memory, noise::Noise};

/// A workload with random inputs in a device's memory. Each layer has tensors of its own, as in a
/// model, so that a layer does not find its keys in the processor's cache.
pub struct Step<D: Backend> {
    pub(super) workload: Workload,
    pub(super) data: HostData,
    pub(super) attention: Attention<D>,
    batch: Batch,
    layers: Vec<Layer<D>>,
    features: Features<D>,
}

/// What the device's inputs are made from.
pub(super) struct HostData {
    pub q: Noise,
    pub k: Noise,
    pub v: Noise,
    pub mask: Option<Noise>,
    pub bias: Option<Noise>,
    pub sinks: Option<Vec<f32>>,
    pub alibi_slopes: Option<Vec<f32>>,
    /// Every sequence's pages, one sequence after another. Empty without a cache.
    pub pages: Vec<u32>,
}

struct Layer<D: Backend> {
    q: DeviceTensor<D>,
    k: DeviceTensor<D>,
    v: DeviceTensor<D>,
    out: DeviceTensor<D>,
}

/// The optional inputs, which all layers share.
struct Features<D: Backend> {
    scale: Option<f32>,
    softcap: Option<f32>,
    sinks: Option<DeviceTensor<D>>,
    alibi_slopes: Option<DeviceTensor<D>>,
    mask: Option<DeviceTensor<D>>,
    bias: Option<DeviceTensor<D>>,
}

impl<D: Backend> Step<D> {
    /// Refuses a workload that the device cannot serve or hold, without allocating for it.
    pub fn admit(runtime: &Runtime<D>, workload: &Workload) -> Result<()> {
        Attention::new(runtime, workload.spec)?;
        let on_host = runtime.device().info().kind != DeviceKind::Accelerator;
        let needed = workload.tensor_bytes();
        match host_memory::available_bytes() {
            Some(available) if on_host && needed > available.into() => {
                Err(Error::Invalid(format!(
                    "the tensors take {needed} bytes, but only {available} are free: use fewer layers \
                 or shorter seqs"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Allocates and fills the tensors, and compiles the programs.
    pub fn new(runtime: &Runtime<D>, workload: &Workload) -> Result<Self> {
        Self::admit(runtime, workload)?;
        let (device, data) = (runtime.device(), HostData::new(workload));
        let attention = Attention::new(runtime, workload.spec)?;
        let batch = batch(workload, &data.pages);
        attention.plan(&batch, workload.mask)?;
        let layers = (0..workload.layers).map(|layer| Layer::new(device, workload, &data, layer));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            features: Features::new(device, workload, &data)?,
            workload: workload.clone(),
            data,
            attention,
            batch,
        })
    }

    /// Plans once, runs every layer, and waits for the device. This is what is timed.
    pub fn run(&mut self) -> Result<()> {
        let mut plan = self.attention.plan(&self.batch, self.workload.mask)?;
        for Layer { q, k, v, out } in &mut self.layers {
            let inputs = self.features.add_to(Inputs::new(q.view(), k.view(), v.view()));
            plan.run(inputs, out.view_mut())?;
        }
        Ok(self.attention.runtime().device().sync()?)
    }

    /// Zeroes the outputs, so that a check cannot pass on what an earlier run left.
    pub(super) fn clear_outputs(&mut self) -> Result<()> {
        let device = self.attention.runtime().device();
        for Layer { out, .. } in &mut self.layers {
            *out = DeviceTensor::zeros(device, out.view().dtype(), out.view().shape())?;
        }
        Ok(())
    }

    /// Downloads one head of one token's output.
    pub(super) fn output(&mut self, layer: usize, token: usize, head: usize) -> Result<Vec<f32>> {
        let spec = self.workload.spec;
        let mut bytes = vec![0; spec.v_head_dim * spec.dtype.size()];
        let start = (token * spec.q_heads + head) * bytes.len();
        let source = self.layers[layer].out.bytes_mut().slice(start..start + bytes.len())?;
        self.attention.runtime().device().read(source.as_view(), &mut bytes)?;
        Ok(spec.dtype.decode_all(&bytes))
    }
}

impl HostData {
    fn new(workload: &Workload) -> Self {
        let (spec, mut rng) = (workload.spec, fastrand::Rng::with_seed(0));
        let mut pages: Vec<_> = (0..workload.table_len() as u32).collect();
        rng.shuffle(&mut pages);
        let heads = || 1..=spec.q_heads;
        let slope = |head| (-8.0 * head as f32 / spec.q_heads as f32).exp2();
        Self {
            q: Noise::normal(spec.dtype, 1),
            k: Noise::normal(spec.k_dtype, 2),
            v: Noise::normal(spec.v_dtype, 3),
            mask: spec.mask.then(|| Noise::mostly_true(4)),
            bias: spec.bias.then(|| Noise::normal(DType::F32, 5)),
            sinks: spec.sinks.then(|| heads().map(|_| 4.0 * rng.f32()).collect()),
            alibi_slopes: spec.alibi.then(|| heads().map(slope).collect()),
            pages,
        }
    }
}

fn batch(workload: &Workload, pages: &[u32]) -> Batch {
    let (mut batch, mut pages) = (Batch::new(), pages.iter().copied());
    for seq in &workload.seqs {
        let own_pages = pages.by_ref().take(seq.keys.div_ceil(workload.page_size()));
        batch.push_paged(Sequence::new(seq.tokens, seq.keys), own_pages);
    }
    batch
}

impl<D: Backend> Layer<D> {
    fn new(device: &D, workload: &Workload, data: &HostData, layer: usize) -> Result<Self> {
        let (spec, tokens) = (workload.spec, workload.tokens());
        let kv_shape = |dim| match spec.page_size {
            Some(page_size) => [workload.pages(), page_size, spec.kv_heads, dim],
            None => [1, workload.pages(), spec.kv_heads, dim],
        };
        Ok(Self {
            q: data.q.tensor(device, layer, &[tokens, spec.q_heads, spec.head_dim])?,
            k: data.k.tensor(device, layer, &kv_shape(spec.head_dim))?,
            v: data.v.tensor(device, layer, &kv_shape(spec.v_head_dim))?,
            out: DeviceTensor::zeros(device, spec.dtype, &[tokens, spec.q_heads, spec.v_head_dim])?,
        })
    }
}

impl<D: Backend> Features<D> {
    fn new(device: &D, workload: &Workload, data: &HostData) -> Result<Self> {
        let per_head =
            |values: &Vec<f32>| DeviceTensor::from_f32(device, DType::F32, &[values.len()], values);
        let per_pair =
            |noise: &Noise| noise.tensor(device, 0, &[workload.tokens(), 1, workload.most_keys()]);
        Ok(Self {
            scale: workload.scale,
            softcap: workload.spec.softcap.then_some(workload.softcap),
            sinks: data.sinks.as_ref().map(per_head).transpose()?,
            alibi_slopes: data.alibi_slopes.as_ref().map(per_head).transpose()?,
            mask: data.mask.as_ref().map(per_pair).transpose()?,
            bias: data.bias.as_ref().map(per_pair).transpose()?,
        })
    }

    fn add_to<'a>(&'a self, mut inputs: Inputs<'a, D::Memory>) -> Inputs<'a, D::Memory> {
        if let Some(scale) = self.scale {
            inputs = inputs.scale(scale);
        }
        if let Some(softcap) = self.softcap {
            inputs = inputs.softcap(softcap);
        }
        if let Some(sinks) = &self.sinks {
            inputs = inputs.sinks(sinks.view());
        }
        if let Some(slopes) = &self.alibi_slopes {
            inputs = inputs.alibi_slopes(slopes.view());
        }
        if let Some(mask) = &self.mask {
            inputs = inputs.mask(mask.view());
        }
        if let Some(bias) = &self.bias {
            inputs = inputs.bias(bias.view());
        }
        inputs
    }
}
