//! The tensors and caches that the layers of one kind run on, and the check of their output.

use heedful::{
    AppendPlan, Attention, Backend, DType, DeviceTensor, Inputs, KvCache, KvLayout, Plan, Result,
    Spec, model::Layer,
};
use heedful_conformance::{Case, CaseSequence, Comparison, HostTensor, compare_out};

use super::{
    pass::Pass,
    tensors::{Activations, Noise, Row},
};

/// All the layers of one kind. They see the same Q, K and V, so they may also share caches.
pub struct Layers<D: Backend> {
    layers: Vec<Layer>,
    noise: [Noise; 3],
    qkv: [Activations<D>; 3],
    out: Activations<D>,
    caches: Vec<KvCache<D>>,
    sinks: Option<PerHead<D>>,
    alibi_slopes: Option<PerHead<D>>,
}

struct PerHead<D: Backend> {
    values: Vec<f32>,
    tensor: DeviceTensor<D>,
}

/// How much memory one kind of layer gets.
#[derive(Debug, Clone, Copy, Default)]
pub struct Allotment {
    /// Tokens in the largest pass.
    pub tokens: usize,
    pub caches: usize,
    /// Pages in each cache.
    pub pages: usize,
}

/// What a token has in Q, new K, new V and the output.
pub fn rows(spec: &Spec) -> [Row; 4] {
    let Spec { q_heads, kv_heads, head_dim, v_head_dim, dtype, .. } = *spec;
    // An append rounds K and V to the cache's types. With no cache, they come in those.
    let [k_dtype, v_dtype] = spec.page_size.map_or([spec.k_dtype, spec.v_dtype], |_| [dtype; 2]);
    [
        Row { dtype, heads: q_heads, dim: head_dim },
        Row { dtype: k_dtype, heads: kv_heads, dim: head_dim },
        Row { dtype: v_dtype, heads: kv_heads, dim: v_head_dim },
        Row { dtype, heads: q_heads, dim: v_head_dim },
    ]
}

impl<D: Backend> Layers<D> {
    /// `layers` is not empty, and all of them have the spec of `attention`.
    pub fn new(attention: &Attention<D>, layers: Vec<Layer>, memory: Allotment) -> Result<Self> {
        let (spec, device) = (attention.spec(), attention.runtime().device());
        let [q, k, v, out] = rows(&spec);
        let activations = |row| Activations::new(device, row, memory.tokens);
        let cache = |_| KvCache::new(attention, memory.pages, KvLayout::default());
        let per_head = |values: Vec<f32>| {
            let tensor = DeviceTensor::from_f32(device, DType::F32, &[spec.q_heads], &values);
            tensor.map(|tensor| PerHead { values, tensor })
        };
        let sinks = HostTensor::random(DType::F32, &[spec.q_heads], 3)?;
        Ok(Self {
            noise: [Noise::new(q, 0)?, Noise::new(k, 1)?, Noise::new(v, 2)?],
            qkv: [activations(q)?, activations(k)?, activations(v)?],
            out: activations(out)?,
            caches: (0..memory.caches).map(cache).collect::<Result<_>>()?,
            sinks: spec.sinks.then(|| per_head(sinks.to_f32())).transpose()?,
            alibi_slopes: layers[0].alibi_slopes().map(per_head).transpose()?,
            layers,
        })
    }

    /// Makes the pass's Q, K and V, as the model's projections would.
    pub fn fill(&mut self, device: &D, pass: &Pass<'_>) -> Result<()> {
        let mut tensors = self.qkv.iter_mut().zip(&self.noise);
        tensors.try_for_each(|(tensor, noise)| tensor.fill(device, noise, pass))
    }

    /// Appends and attends in each layer. `append` is given if there are caches.
    pub fn run(
        &mut self,
        plan: &mut Plan<D>,
        append: Option<&AppendPlan<D>>,
        shape: [usize; 2],
    ) -> Result<()> {
        let [q, k, v] = &self.qkv;
        let (q, k, v) = (q.view(shape)?, k.view(shape)?, v.view(shape)?);
        for (index, layer) in self.layers.iter().enumerate() {
            let mut inputs = match append {
                Some(append) => {
                    let turn = index % self.caches.len();
                    self.caches[turn].append(append, k, v)?;
                    self.caches[turn].inputs(q)?
                }
                None => Inputs::new(q, k, v),
            };
            if let Some(softcap) = layer.softcap {
                inputs = inputs.softcap(softcap);
            }
            if let Some(sinks) = &self.sinks {
                inputs = inputs.sinks(sinks.tensor.view());
            }
            if let Some(slopes) = &self.alibi_slopes {
                inputs = inputs.alibi_slopes(slopes.tensor.view());
            }
            plan.run(inputs.scale(layer.scale), self.out.view_mut(shape)?)?;
        }
        Ok(())
    }

    /// Compares the last layer's output with the reference, for one token and one KV head's group.
    pub fn spot_check(
        &self,
        device: &D,
        pass: &Pass<'_>,
        rng: &mut fastrand::Rng,
    ) -> Result<Comparison> {
        let Layer { spec, mask, scale, softcap, .. } = self.layers[self.layers.len() - 1];
        let chunks: Vec<_> = pass.chunks().collect();
        let (chunk, first_token) = chunks[rng.usize(..chunks.len())];
        let (token, kv_head) = (rng.usize(..chunk.tokens), rng.usize(..spec.kv_heads));
        let (position, seq_len) = (chunk.context + token, chunk.context + chunk.tokens);
        let heads = kv_head * spec.group_size()..(kv_head + 1) * spec.group_size();

        let [q, k, v] = &self.noise;
        let stored = |noise: &Noise, dtype| {
            noise.gather(chunk.request, 0..seq_len, kv_head..kv_head + 1, dtype)
        };
        let q = q.gather(chunk.request, position..position + 1, heads.clone(), spec.dtype)?;
        let mut sequence = CaseSequence::new(1, seq_len);
        sequence.q_offset = Some(position as i64);
        let mut case =
            Case::new([q, stored(k, spec.k_dtype)?, stored(v, spec.v_dtype)?], vec![sequence]);
        let of_group = |per_head: &PerHead<D>| {
            HostTensor::from_f32(DType::F32, &[heads.len()], &per_head.values[heads.clone()])
        };
        (case.mask, case.scale, case.softcap) = (mask, Some(scale), softcap);
        case.sinks = self.sinks.as_ref().map(of_group).transpose()?;
        case.alibi_slopes = self.alibi_slopes.as_ref().map(of_group).transpose()?;

        let out = self.out.read_token(device, first_token + token)?;
        let out = &out[heads.start * spec.v_head_dim..heads.end * spec.v_head_dim];
        Ok(compare_out(spec.dtype, out, &case.reference()?.out))
    }
}
