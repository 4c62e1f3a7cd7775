//! One step that uses every feature of a spec, on inputs that depend on the spec alone.

use crate::{
    Attention, Backend, Batch, DType, DeviceTensor, Inputs, KeyRanges, KvCache, KvFormat, KvLayout,
    Mask, Outputs, Result, Runtime, Sequence, Spec, stored::Stored,
};

/// Long enough that a device splits a decode's keys. CUDA starts to at 512.
const LONG: usize = 1100;
const SHORT: usize = 45;
const KEYS: usize = SHORT + LONG;

/// New tokens, and where their keys lie among all [`KEYS`]: a prefill on a prefix that fits no
/// tile, a decode that is split, a few drafts that share the decode's keys, and a query with none.
const SEQUENCES: [(usize, usize, usize); 4] =
    [(37, 0, SHORT), (1, SHORT, LONG), (3, SHORT, LONG - 20), (1, 0, 0)];

/// The ranges of a query: some first keys, and a window.
pub(super) const KEY_RANGES: usize = 2;

/// The step's `out` and `lse`.
pub(super) fn attend<D: Backend>(runtime: &Runtime<D>, spec: Spec) -> Result<[Vec<f32>; 2]> {
    let (device, attention) = (runtime.device(), Attention::new(runtime, spec)?);
    let (mut batch, slots, pages) = lay_out(spec.page_size);
    if spec.key_ranges.is_some() {
        batch.set_key_ranges(KeyRanges::first_keys_and_window(&batch, 3, LONG / 2)?);
    }
    let mut plan = attention.plan(&batch, Mask::causal())?;
    let tokens = batch.shape().tokens;

    let mut noise = Noise { device, state: 1 };
    let q = noise.tensor(spec.dtype, &[tokens, spec.q_heads, spec.head_dim], |x| 3.0 * x)?;
    let per_head = noise.tensor(DType::F32, &[spec.q_heads], |x| 0.1 * x.abs())?;
    let mask_keys = if spec.mask || spec.bias { LONG } else { 0 };
    let mask = noise.tensor(DType::Bool, &[tokens, 1, mask_keys], |x| f32::from(x > -0.5))?;
    let bias = noise.tensor(DType::F32, &[tokens, 1, mask_keys], |x| x)?;
    let indices = key_lists(device, &spec, tokens)?;
    let [k, v] = Stored::of(&spec).map(|stored| noise.keys_or_values(&spec, stored));
    let ((k, k_scales), (v, v_scales)) = (k?, v?);

    let mut cache;
    let mut inputs = Inputs::new(q.view(), k.view(), v.view());
    if spec.page_size.is_some() {
        cache = KvCache::new(&attention, pages, KvLayout::TokenMajor)?;
        cache.append(&attention.plan_append(&slots)?, k.view(), v.view())?;
        inputs = cache.inputs(q.view())?;
    }
    inputs = k_scales.as_ref().map_or(inputs, |scales| inputs.k_scales(scales.view()));
    inputs = v_scales.as_ref().map_or(inputs, |scales| inputs.v_scales(scales.view()));
    inputs = indices.as_ref().map_or(inputs, |indices| inputs.key_indices(indices.view()));
    inputs = if spec.softcap { inputs.softcap(2.0) } else { inputs };
    inputs = if spec.sinks { inputs.sinks(per_head.view()) } else { inputs };
    inputs = if spec.alibi { inputs.alibi_slopes(per_head.view()) } else { inputs };
    inputs = if spec.mask { inputs.mask(mask.view()) } else { inputs };
    inputs = if spec.bias { inputs.bias(bias.view()) } else { inputs };

    let mut out =
        noise.tensor(spec.dtype, &[tokens, spec.q_heads, spec.v_head_dim], |_| f32::NAN)?;
    let mut lse = noise.tensor(DType::F32, &[tokens, spec.q_heads], |_| f32::NAN)?;
    plan.run(inputs, Outputs::new(out.view_mut()).lse(lse.view_mut()))?;
    Ok([out.to_f32(device)?, lse.to_f32(device)?])
}

/// The batch, each key's slot, and the number of pages. Each sequence's pages run backwards.
fn lay_out(page_size: Option<usize>) -> (Batch, Vec<i64>, usize) {
    let Some(size) = page_size else {
        let place = |(tokens, first, keys)| Sequence::new(tokens, keys).keys_at(0, first);
        return (SEQUENCES.into_iter().map(place).collect(), Vec::new(), 0);
    };
    let pages = SHORT.div_ceil(size) + LONG.div_ceil(size);
    let page = |first: usize, column: usize| (pages - 1 - first.div_ceil(size) - column) as i64;
    let mut batch = Batch::new();
    for (tokens, first, keys) in SEQUENCES {
        let table = (0..keys.div_ceil(size)).map(|column| page(first, column));
        batch.push_paged(Sequence::new(tokens, keys), table);
    }
    let slots = |first, keys| {
        (0..keys).map(move |key| page(first, key / size) * size as i64 + (key % size) as i64)
    };
    (batch, slots(0, SHORT).chain(slots(SHORT, LONG)).collect(), pages)
}

/// Every other entry, counting down, from one that may be past the end to one that may be -1.
fn key_lists<D: Backend>(
    device: &D,
    spec: &Spec,
    tokens: usize,
) -> Result<Option<DeviceTensor<D>>> {
    let Some(lists) = spec.key_lists else { return Ok(None) };
    let entries = lists.entries.min(LONG);
    let list = |list: usize| (0..entries).rev().map(move |i| (2 * i + list % 3) as f32 - 1.0);
    let indices = Vec::from_iter((0..tokens * spec.kv_heads).flat_map(list));
    DeviceTensor::from_f32(device, DType::I32, &[tokens, spec.kv_heads, entries], &indices)
        .map(Some)
}

/// Numbers from -1 to 1, by xorshift.
struct Noise<'a, D> {
    device: &'a D,
    state: u32,
}

impl<D: Backend> Noise<'_, D> {
    fn values(&mut self, shape: &[usize], change: fn(f32) -> f32) -> Vec<f32> {
        let next = || {
            self.state ^= self.state << 13;
            self.state ^= self.state >> 17;
            self.state ^= self.state << 5;
            change(self.state as i32 as f32 / i32::MAX as f32)
        };
        std::iter::repeat_with(next).take(shape.iter().product()).collect()
    }

    fn tensor(
        &mut self,
        dtype: DType,
        shape: &[usize],
        change: fn(f32) -> f32,
    ) -> Result<DeviceTensor<D>> {
        DeviceTensor::from_f32(self.device, dtype, shape, &self.values(shape, change))
    }

    /// What is appended to a cache, or without one what is stored, and its scales.
    fn keys_or_values(
        &mut self,
        spec: &Spec,
        stored: Stored,
    ) -> Result<(DeviceTensor<D>, Option<DeviceTensor<D>>)> {
        let shape = |dim| [KEYS, spec.kv_heads, dim];
        let values = shape(stored.head_dim);
        if spec.page_size.is_some() {
            let change = if stored.format == KvFormat::Elements { |x| x } else { far_from_ties };
            return Ok((self.tensor(spec.dtype, &values, change)?, None));
        }
        if let Some(groups) = stored.groups() {
            let scales = self.tensor(DType::F32, &shape(groups), |x| (2.0 + x) / 200.0)?;
            return Ok((self.tensor(stored.dtype, &values, |x| 100.0 * x)?, Some(scales)));
        }
        let values = self.values(&values, |x| x);
        let bytes = stored.format.encode_blocks(&values);
        let bytes = bytes.unwrap_or_else(|| stored.dtype.encode_all(&values));
        let shape = shape(stored.stored_len());
        Ok((DeviceTensor::from_bytes(self.device, stored.dtype, &shape, &bytes)?, None))
    }
}

/// 0, ±1/3 or ±1. A GPU's division may be off in its last bit, and so round a value that is near a
/// tie the other way: no fault, but more than the tolerance.
fn far_from_ties(x: f32) -> f32 {
    [-1.0, -1.0 / 3.0, 0.0, 1.0 / 3.0, 1.0][((x + 1.0) * 2.49) as usize]
}
