//! The tensors that the layers of one kind run on, and the check of their output.

use heedful::{
    Backend, DType, DeviceTensor, Inputs, KvTypes, Plan, Result, Spec, Step, model::Layer,
};
use heedful_conformance::{Case, CaseSequence, Comparison, HostTensor, compare_out};

use super::{
    pass::Pass,
    prefixes::Prefixes,
    tensors::{Activations, Allotment},
};
use crate::noise::{self, Noise, Row};

/// All the layers of one kind.
///
/// Each has its own tensors with its own values, so that a device which keeps anything from one
/// layer for the next fails the check. If memory is short, they take turns with fewer sets.
pub struct Layers<'a, D: Backend> {
    layers: Vec<Layer>,
    prefixes: &'a Prefixes,
    noise: [Noise; 3],
    /// What sinks and the bias are made from.
    numbers: Noise,
    sets: Vec<TensorSet<D>>,
    alibi_slopes: Option<DeviceTensor<D>>,
    /// One for each key, which all queries share.
    bias: Option<DeviceTensor<D>>,
    /// The first set's place among the cache's layers.
    first_cache: usize,
}

/// What a pass attends through.
pub enum Target<'a, 'b, D: Backend> {
    Cache(&'a mut Step<'b, D>),
    Plain(&'a mut Plan<D>),
}

struct TensorSet<D: Backend> {
    q: Activations<D>,
    k: Activations<D>,
    /// `None` if V is a part of K.
    v: Option<Activations<D>>,
    key_indices: Option<Activations<D>>,
    out: Activations<D>,
    sinks: Option<DeviceTensor<D>>,
}

/// What a token has in Q, new K, new V, its key lists and the output.
pub fn rows(layer: &Layer) -> [Row; 5] {
    let spec = layer.spec;
    let Spec { q_heads, kv_heads, head_dim, v_head_dim, dtype, .. } = spec;
    // An append rounds K and V to the cache's types. With no cache, they come in those.
    let [k_dtype, v_dtype] = spec.page_size.map_or([spec.k_dtype, spec.v_dtype], |_| [dtype; 2]);
    let lists = if layer.list_for_each_kv_head { kv_heads } else { 1 };
    [
        Row { dtype, heads: q_heads, dim: head_dim },
        Row { dtype: k_dtype, heads: kv_heads, dim: head_dim },
        Row { dtype: v_dtype, heads: if layer.latent { 0 } else { kv_heads }, dim: v_head_dim },
        Row { dtype: DType::I32, heads: lists, dim: spec.key_lists.map_or(0, |size| size.entries) },
        Row { dtype, heads: q_heads, dim: v_head_dim },
    ]
}

/// The entries of a token's key list, if the layer has lists.
fn key_list(layer: &Layer, position: usize, seed: usize) -> Option<Vec<usize>> {
    let start = layer.mask.visible_positions(position as i64).start.max(0) as usize;
    Some(noise::key_list(layer.spec.key_lists?, start..position + 1, seed as u64))
}

impl<'a, D: Backend> Layers<'a, D> {
    /// `layers` is not empty, and all of them are of one kind.
    pub fn new(
        device: &D,
        layers: Vec<Layer>,
        first_cache: usize,
        prefixes: &'a Prefixes,
        memory: Allotment,
    ) -> Result<Self> {
        let spec = layers[0].spec;
        let ([q, k, v, lists, out], types) = (rows(&layers[0]), KvTypes::of(&spec));
        let activations = |row| Activations::new(device, row, memory.tokens);
        let if_any = |row: Row| (row.bytes() > 0).then(|| activations(row)).transpose();
        let numbers = Noise::normal(DType::F32, 3);
        let random = |layer, shape: &[usize]| numbers.tensor(device, layer, shape);
        let upload = |it: Vec<f32>| DeviceTensor::from_f32(device, DType::F32, &[it.len()], &it);
        let set = |index: usize| -> Result<_> {
            Ok(TensorSet {
                q: activations(q)?,
                k: activations(k)?,
                v: if_any(v)?,
                key_indices: if_any(lists)?,
                out: activations(out)?,
                sinks: spec.sinks.then(|| random(1 + index, &[spec.q_heads])).transpose()?,
            })
        };
        Ok(Self {
            noise: [
                Noise::normal(q.dtype, 0),
                Noise::to_append(k.dtype, types.k, k.dim, 1),
                Noise::to_append(v.dtype, types.v, v.dim, 2),
            ],
            sets: (0..memory.sets).map(set).collect::<Result<_>>()?,
            alibi_slopes: layers[0].alibi_slopes().map(upload).transpose()?,
            bias: spec.bias.then(|| random(0, &[1, 1, memory.seq_len])).transpose()?,
            numbers,
            first_cache,
            layers,
            prefixes,
        })
    }

    /// Makes the pass's Q, K, V and key lists, as the model's projections and indexer would.
    pub fn fill(&mut self, device: &D, pass: &Pass<'_>) -> Result<()> {
        let (kind, prefixes) = (&self.layers[0], self.prefixes);
        for (layer, TensorSet { q, k, v, key_indices, .. }) in self.sets.iter_mut().enumerate() {
            let seed = |request, position| prefixes.seed(layer, request, position);
            let tensors = [Some(q), Some(k), v.as_mut()].into_iter().flatten();
            for (tensor, noise) in tensors.zip(&self.noise) {
                tensor.fill_from(device, pass, noise, seed)?;
            }
            let Some((tensor, size)) = key_indices.as_mut().zip(kind.spec.key_lists) else {
                continue;
            };
            tensor.fill(device, pass, |request, position, bytes| {
                let list = |index| key_list(kind, position, seed(request, position) ^ index);
                let mut lists = (0..rows(kind)[3].heads).filter_map(list);
                lists.try_for_each(|entries| noise::encode_key_list(size, &entries, bytes))
            })?;
        }
        Ok(())
    }

    /// Attends in each layer.
    pub fn run(&mut self, mut target: Target<'_, '_, D>, pass: &Pass<'_>) -> Result<()> {
        let (shape, count) = (pass.group.shape(), self.sets.len());
        let longest =
            pass.chunks().map(|(chunk, _)| chunk.context + chunk.tokens).max().unwrap_or(0);
        for (layer, turn) in self.layers.iter().zip((0..count).cycle()) {
            let TensorSet { q, k, v, key_indices, out, sinks } = &mut self.sets[turn];
            let (q, k, out) = (q.view(shape)?, k.view(shape)?, out.view_mut(shape)?);
            let v = v.as_ref().map(|v| v.view(shape)).transpose()?;
            let lists = key_indices.as_ref().map(|lists| lists.view(shape)).transpose()?;
            let bias = self.bias.as_ref().map(|it| it.view().narrow(2, 0..longest)).transpose()?;
            let [sinks, slopes] =
                [&*sinks, &self.alibi_slopes].map(|it| it.as_ref().map(DeviceTensor::view));
            let more = |inputs| {
                let inputs = lists.into_iter().fold(inputs, Inputs::key_indices);
                let inputs = sinks.into_iter().fold(inputs, Inputs::sinks);
                let inputs = slopes.into_iter().fold(inputs, Inputs::alibi_slopes);
                let inputs = bias.into_iter().fold(inputs, Inputs::bias);
                layer.softcap.into_iter().fold(inputs, Inputs::softcap).scale(layer.scale)
            };
            match &mut target {
                Target::Cache(step) => {
                    step.attend_with(self.first_cache + turn, q, k, v, out, more)?
                }
                Target::Plain(plan) => {
                    let v = v.map_or_else(|| k.narrow(3, 0..layer.spec.v_head_dim), Ok)?;
                    plan.run(more(Inputs::new(q, k, v)), out)?;
                }
            }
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
        let ((chunk, token, index), kv_head) = (pass.sample(rng), rng.usize(..spec.kv_heads));
        let (position, seq_len) = (chunk.context + token, chunk.context + chunk.tokens);
        let heads = kv_head * spec.group_size()..(kv_head + 1) * spec.group_size();

        let at = |position| self.prefixes.seed(turn, chunk.request, position);
        // The first `dim` values of each key's head, of `stored_dim`.
        let stored = |noise: &Noise, stored_dim: usize, dim| {
            let starts = (0..seq_len).map(|key| (at(key), kv_head * stored_dim));
            noise.gather(DType::F32, &[seq_len, 1, dim], starts, dim)
        };
        let ([q, k, v], Spec { head_dim, v_head_dim, .. }) = (&self.noise, spec);
        let (shape, start) = ([1, heads.len(), head_dim], (at(position), heads.start * head_dim));
        let q = q.gather(spec.dtype, &shape, [start], heads.len() * head_dim)?;
        let (v, v_dim) = if set.v.is_some() { (v, v_head_dim) } else { (k, head_dim) };
        let (k, v) = (stored(k, head_dim, head_dim)?, stored(v, v_dim, v_head_dim)?);
        let sequence =
            CaseSequence { q_offset: Some(position as i64), ..CaseSequence::new(1, seq_len) };
        let mut case = Case::new([q, k, v], vec![sequence]);

        let (kind, list) = (&self.layers[0], kv_head % rows(&self.layers[0])[3].heads);
        if let Some((mut entries, size)) =
            key_list(kind, position, at(position) ^ list).zip(spec.key_lists)
        {
            entries.sort_unstable();
            let is_listed = |key| entries.binary_search(&(key / size.index_block)).is_ok().into();
            case.mask_tensor = Some(HostTensor::from_fn(DType::Bool, &[1, 1, seq_len], is_listed)?);
        }
        (case.mask, case.scale, case.softcap) = (mask, Some(scale), softcap);
        let sinks = || {
            self.numbers.gather(DType::F32, &[heads.len()], [(1 + turn, heads.start)], heads.len())
        };
        let slopes =
            |all: Vec<f32>| HostTensor::from_f32(DType::F32, &[heads.len()], &all[heads.clone()]);
        case.bias = spec.bias.then(|| self.numbers.host_tensor(0, &[1, 1, seq_len])).transpose()?;
        case.sinks = spec.sinks.then(sinks).transpose()?;
        case.alibi_slopes = kind.alibi_slopes().map(slopes).transpose()?;

        let out = set.out.read_token(device, index)?;
        let out = &out[heads.start * spec.v_head_dim..heads.end * spec.v_head_dim];
        Ok(compare_out(spec.dtype, out, &case.reference()?.out))
    }
}

#[cfg(test)]
mod tests {
    use heedful::{Attention, Bucket, Mask, Runtime, bucket::BucketSet};

    use super::*;
    use crate::replay::{
        pass,
        schedule::{Chunk, Scheduled},
    };

    #[test]
    fn a_layer_that_ran_on_the_first_layers_k_or_sinks_fails_the_check() {
        let (runtime, spec) =
            (Runtime::cpu().unwrap(), Spec::new(2, 1, 8, DType::F32).with_sinks());
        let (device, attention) = (runtime.device(), Attention::new(&runtime, spec).unwrap());
        let mut step = Scheduled::default();
        step.prompts.push(Chunk { request: 0, context: 0, tokens: 5, is_last: true });
        let buckets = BucketSet::builder(Bucket::new(1, 5, 5, 5)).build().unwrap();
        let pass = pass::split(&step, &buckets, None).unwrap().remove(0);

        let prefixes = Prefixes::new(&[], &Default::default()).unwrap();
        let passes = |fault: fn(&mut TensorSet<heedful::Cpu>, &mut TensorSet<heedful::Cpu>)| {
            let two = vec![Layer::new(spec, Mask::full()); 2];
            let memory = Allotment { tokens: 5, seq_len: 5, sets: 2, pages: 0 };
            let mut layers = Layers::new(device, two, 0, &prefixes, memory).unwrap();
            layers.fill(device, &pass).unwrap();
            let [first, second] = &mut layers.sets[..] else { panic!("two sets") };
            fault(first, second);
            let mut plan = attention.plan(&pass.group.batch().unwrap(), Mask::full()).unwrap();
            layers.run(Target::Plain(&mut plan), &pass).unwrap();
            let mut rng = fastrand::Rng::with_seed(0);
            (0..8).all(|_| layers.spot_check(device, &pass, &mut rng).unwrap().passed())
        };
        assert!(passes(|_, _| ()));
        assert!(!passes(|a, b| std::mem::swap(&mut a.k, &mut b.k)));
        assert!(!passes(|a, b| std::mem::swap(&mut a.sinks, &mut b.sinks)));
    }
}
