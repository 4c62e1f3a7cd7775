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

/// All the layers of one kind.
///
/// Each has its own tensors with its own values, so that a device which keeps anything from one
/// layer for the next fails the check. If memory is short, they take turns with fewer sets.
pub struct Layers<D: Backend> {
    layers: Vec<Layer>,
    noise: [Noise; 3],
    sets: Vec<TensorSet<D>>,
    alibi_slopes: Option<PerHead<D>>,
}

struct TensorSet<D: Backend> {
    qkv: [Activations<D>; 3],
    out: Activations<D>,
    cache: Option<KvCache<D>>,
    sinks: Option<PerHead<D>>,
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
    /// Sets of a layer's tensors, each with a cache if the layer has one.
    pub sets: usize,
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
        let sinks =
            |seed| per_head(HostTensor::random(DType::F32, &[spec.q_heads], seed)?.to_f32());
        let set = |index: usize| -> Result<_> {
            Ok(TensorSet {
                qkv: [activations(q)?, activations(k)?, activations(v)?],
                out: activations(out)?,
                cache: spec.page_size.map(cache).transpose()?,
                sinks: spec.sinks.then(|| sinks(3 + index as u64)).transpose()?,
            })
        };
        Ok(Self {
            noise: [Noise::new(q, 0)?, Noise::new(k, 1)?, Noise::new(v, 2)?],
            sets: (0..memory.sets).map(set).collect::<Result<_>>()?,
            alibi_slopes: layers[0].alibi_slopes().map(per_head).transpose()?,
            layers,
        })
    }

    /// Makes the pass's Q, K and V, as the model's projections would.
    pub fn fill(&mut self, device: &D, pass: &Pass<'_>) -> Result<()> {
        for (index, set) in self.sets.iter_mut().enumerate() {
            for (tensor, noise) in set.qkv.iter_mut().zip(&self.noise) {
                tensor.fill(device, pass, |request, position| {
                    noise.token(index, request, position)
                })?;
            }
        }
        Ok(())
    }

    /// Appends and attends in each layer. `append` is given if there are caches.
    pub fn run(
        &mut self,
        plan: &mut Plan<D>,
        append: Option<&AppendPlan<D>>,
        shape: [usize; 2],
    ) -> Result<()> {
        for (layer, turn) in self.layers.iter().zip((0..self.sets.len()).cycle()) {
            let TensorSet { qkv: [q, k, v], out, cache, sinks } = &mut self.sets[turn];
            let (q, k, v) = (q.view(shape)?, k.view(shape)?, v.view(shape)?);
            let mut inputs = match cache.as_mut().zip(append) {
                Some((cache, append)) => {
                    cache.append(append, k, v)?;
                    cache.inputs(q)?
                }
                None => Inputs::new(q, k, v),
            };
            if let Some(softcap) = layer.softcap {
                inputs = inputs.softcap(softcap);
            }
            if let Some(sinks) = sinks {
                inputs = inputs.sinks(sinks.tensor.view());
            }
            if let Some(slopes) = &self.alibi_slopes {
                inputs = inputs.alibi_slopes(slopes.tensor.view());
            }
            plan.run(inputs.scale(layer.scale), out.view_mut(shape)?)?;
        }
        Ok(())
    }

    /// Compares with the reference the output of one layer, one token and one KV head's group.
    pub fn spot_check(
        &self,
        device: &D,
        pass: &Pass<'_>,
        rng: &mut fastrand::Rng,
    ) -> Result<Comparison> {
        // Each set holds the output of the last layer that took a turn with it.
        let layer = rng.usize(self.layers.len() - self.sets.len()..self.layers.len());
        let Layer { spec, mask, scale, softcap, .. } = self.layers[layer];
        let turn = layer % self.sets.len();
        let set = &self.sets[turn];
        let chunks: Vec<_> = pass.chunks().collect();
        let (chunk, first_token) = chunks[rng.usize(..chunks.len())];
        let (token, kv_head) = (rng.usize(..chunk.tokens), rng.usize(..spec.kv_heads));
        let (position, seq_len) = (chunk.context + token, chunk.context + chunk.tokens);
        let heads = kv_head * spec.group_size()..(kv_head + 1) * spec.group_size();

        let [q, k, v] = &self.noise;
        let stored = |noise: &Noise, dtype| {
            noise.gather(turn, chunk.request, 0..seq_len, kv_head..kv_head + 1, dtype)
        };
        let q = q.gather(turn, chunk.request, position..position + 1, heads.clone(), spec.dtype)?;
        let mut sequence = CaseSequence::new(1, seq_len);
        sequence.q_offset = Some(position as i64);
        let mut case =
            Case::new([q, stored(k, spec.k_dtype)?, stored(v, spec.v_dtype)?], vec![sequence]);
        let of_group = |per_head: &PerHead<D>| {
            HostTensor::from_f32(DType::F32, &[heads.len()], &per_head.values[heads.clone()])
        };
        (case.mask, case.scale, case.softcap) = (mask, Some(scale), softcap);
        case.sinks = set.sinks.as_ref().map(of_group).transpose()?;
        case.alibi_slopes = self.alibi_slopes.as_ref().map(of_group).transpose()?;

        let out = set.out.read_token(device, first_token + token)?;
        let out = &out[heads.start * spec.v_head_dim..heads.end * spec.v_head_dim];
        Ok(compare_out(spec.dtype, out, &case.reference()?.out))
    }
}

#[cfg(test)]
mod tests {
    use heedful::{Bucket, Mask, Runtime, bucket::BucketSet};

    use super::*;
    use crate::replay::{
        pass,
        schedule::{Chunk, Step},
    };

    #[test]
    fn a_layer_that_ran_on_the_first_layers_k_or_sinks_fails_the_check() {
        let (runtime, spec) =
            (Runtime::cpu().unwrap(), Spec::new(2, 1, 8, DType::F32).with_sinks());
        let (device, attention) = (runtime.device(), Attention::new(&runtime, spec).unwrap());
        let mut step = Step::default();
        step.prompts.push(Chunk { request: 0, context: 0, tokens: 5, is_last: true });
        let buckets = BucketSet::builder(Bucket::new(1, 5, 5, 5)).build().unwrap();
        let pass = pass::split(&step, &buckets, None).unwrap().remove(0);

        let passes = |fault: fn(&mut TensorSet<heedful::Cpu>, &mut TensorSet<heedful::Cpu>)| {
            let two = vec![Layer::new(spec, Mask::full()); 2];
            let memory = Allotment { tokens: 5, sets: 2, pages: 0 };
            let mut layers = Layers::new(&attention, two, memory).unwrap();
            layers.fill(device, &pass).unwrap();
            let [first, second] = &mut layers.sets[..] else { panic!("two sets") };
            fault(first, second);
            let mut plan = attention.plan(&pass.group.batch().unwrap(), Mask::full()).unwrap();
            layers.run(&mut plan, None, [1, 5]).unwrap();
            let mut rng = fastrand::Rng::with_seed(0);
            (0..8).all(|_| layers.spot_check(device, &pass, &mut rng).unwrap().passed())
        };
        assert!(passes(|_, _| ()));
        assert!(!passes(|a, b| std::mem::swap(&mut a.qkv[1], &mut b.qkv[1])));
        assert!(!passes(|a, b| {
            let [a, b] = [a, b].map(|set| &mut set.sinks.as_mut().unwrap().tensor);
            std::mem::swap(a, b);
        }));
    }
}
