//! One step that uses every feature of a spec, on inputs that depend on the spec alone.

use crate::{
    AppendPlan, Backend, Batch, Bucket, DType, DeviceTensor, Inputs, KeyRanges, KvFormat, KvLayout,
    Mask, MergePlan, Outputs, Plan, Result, Runtime, Sequence, Spec, kv_cache::side::Side,
    stored::Stored,
};

/// Long enough that a device splits a decode's keys. CUDA starts to at 512.
const LONG: usize = 1100;
const SHORT: usize = 45;
const PROMPT: usize = 37;
const NAN_TOKEN: usize = 5;
const KEYS: usize = SHORT + LONG;

/// New tokens, and where their keys lie among all [`KEYS`]: a prefill on a prefix that fits no
/// tile, a decode that is split, a few drafts that share the decode's keys, and a query with none.
const SEQUENCES: [(usize, usize, usize); 4] =
    [(PROMPT, 0, SHORT), (1, SHORT, LONG), (3, SHORT, LONG - 20), (1, 0, 0)];

/// The ranges of a query: some first keys, and a window.
pub(super) const KEY_RANGES: usize = 2;

/// It holds [`SEQUENCES`].
pub(super) fn bucket() -> Bucket {
    Bucket::new(4, 64, 64, 4096)
}

/// `out`, and `lse` or the states.
pub(crate) type Results = [Vec<f32>; 2];

/// The step's results, and the same once the decode has run again alone. Where a prompt may be cut
/// anywhere, so has the prompt's last row.
pub(super) fn attend<D: Backend>(runtime: &Runtime<D>, spec: Spec) -> Result<[Results; 2]> {
    let device = runtime.device();
    let (batch, (slots, pages)) = (batch_of(&spec, &SEQUENCES, 0)?, slots_and_pages(&spec));
    let mut plan = Plan::new(runtime, spec, &batch, Mask::causal(), |_| Ok(bucket()))?;
    let tokens = batch.shape().tokens;

    let mut noise = Noise::new(device);
    let shape = [tokens, spec.q_heads, spec.head_dim];
    let mut q = noise.values(&shape, |x| 3.0 * x);
    // WGSL does not promise that a NaN reaches a result.
    q[NAN_TOKEN * spec.q_heads * spec.head_dim] = f32::NAN;
    let q = DeviceTensor::from_f32(device, spec.dtype, &shape, &q)?;
    let per_head = noise.tensor(DType::F32, &[spec.q_heads], |x| 0.1 * x.abs())?;
    let mask_keys = if spec.mask || spec.bias { LONG } else { 0 };
    let mask = noise.tensor(DType::Bool, &[tokens, 1, mask_keys], |x| f32::from(x > -0.5))?;
    let bias = noise.tensor(DType::F32, &[tokens, 1, mask_keys], |x| x)?;
    let indices = key_lists(device, &spec, tokens)?;
    let [k, v] = Stored::of(&spec).map(|stored| noise.keys_or_values(&spec, stored));
    let ((k, k_scales), (v, v_scales)) = (k?, v?);

    let (mut keys, mut values);
    let mut inputs = Inputs::new(q.view(), k.view(), v.view()).kv_scales(1.0, 1.0);
    if spec.page_size.is_some() {
        let side = |stored| Side::new(device, &spec, stored, pages, KvLayout::TokenMajor);
        let [k_stored, v_stored] = Stored::of(&spec);
        (keys, values) = (side(k_stored)?, side(v_stored)?);
        (keys.scale, values.scale) = (Some(1.0), Some(1.0));
        let mut append = AppendPlan::new(runtime, spec, KEYS.next_power_of_two(), None)?;
        append.refill(&slots)?;
        append.write(keys.appending(k.view())?, values.appending(v.view())?)?;
        (inputs.k, inputs.v) = (keys.input(k_stored)?, values.input(v_stored)?);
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
    let mut run = |plan: &mut Plan<D>| -> Result<Results> {
        plan.run(inputs, Outputs::new(out.view_mut()).lse(lse.view_mut()))?;
        Ok([out.to_f32(device)?, lse.to_f32(device)?])
    };
    let together = run(&mut plan)?;
    if spec.invariant {
        plan.refill(&batch_of(&spec, &[(1, 0, SHORT)], PROMPT - 1)?)?;
        run(&mut plan)?;
    }
    plan.refill(&batch_of(&spec, &SEQUENCES[1..2], PROMPT)?)?;
    Ok([together, run(&mut plan)?])
}

/// The merge of two states with one that is empty.
pub(super) fn merge<D: Backend>(runtime: &Runtime<D>, spec: Spec) -> Result<Results> {
    let (device, plan) = (runtime.device(), MergePlan::new(runtime, spec, 1)?);
    let (mut noise, heads) = (Noise::new(device), spec.q_heads);
    let outs = noise.tensor(spec.dtype, &[3, 1, heads, spec.v_head_dim], |x| x)?;
    let mut lses = noise.values(&[2, heads], |x| x);
    lses.resize(3 * heads, f32::NEG_INFINITY);
    let lses = DeviceTensor::from_f32(device, DType::F32, &[3, 1, heads], &lses)?;
    let mut out = noise.tensor(spec.dtype, &[1, heads, spec.v_head_dim], |_| f32::NAN)?;
    let mut lse = noise.tensor(DType::F32, &[1, heads], |_| f32::NAN)?;
    plan.merge_states(outs.view(), lses.view(), Outputs::new(out.view_mut()).lse(lse.view_mut()))?;
    Ok([out.to_f32(device)?, lse.to_f32(device)?])
}

fn batch_of(spec: &Spec, sequences: &[(usize, usize, usize)], mut token: usize) -> Result<Batch> {
    let mut batch = Batch::new();
    for &(tokens, first, keys) in sequences {
        let sequence = Sequence::new(tokens, keys).queries_at(0, token);
        match spec.page_size {
            Some(size) => {
                batch.push_paged(sequence, (0..keys.div_ceil(size)).map(|i| page(size, first, i)));
            }
            None => batch.push(sequence.keys_at(0, first)),
        }
        token += tokens;
    }
    if spec.key_ranges.is_some() {
        batch.set_key_ranges(KeyRanges::first_keys_and_window(&batch, 3, LONG / 2)?);
    }
    Ok(batch)
}

/// The page in a `column` of the sequence whose keys start at `first`. Its pages run backwards.
fn page(size: usize, first: usize, column: usize) -> i64 {
    (SHORT.div_ceil(size) + LONG.div_ceil(size) - 1 - first.div_ceil(size) - column) as i64
}

/// Each key's slot, and the number of pages.
fn slots_and_pages(spec: &Spec) -> (Vec<i64>, usize) {
    let size = spec.page_size.unwrap_or(1);
    let slots = |first, keys| {
        (0..keys).map(move |key| page(size, first, key / size) * size as i64 + (key % size) as i64)
    };
    (slots(0, SHORT).chain(slots(SHORT, LONG)).collect(), page(size, 0, 0) as usize + 1)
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
pub(crate) struct Noise<'a, D> {
    device: &'a D,
    state: u32,
}

impl<'a, D: Backend> Noise<'a, D> {
    pub fn new(device: &'a D) -> Self {
        Self { device, state: 1 }
    }

    fn values(&mut self, shape: &[usize], change: impl Fn(f32) -> f32) -> Vec<f32> {
        let next = || {
            self.state ^= self.state << 13;
            self.state ^= self.state >> 17;
            self.state ^= self.state << 5;
            change(self.state as i32 as f32 / i32::MAX as f32)
        };
        std::iter::repeat_with(next).take(shape.iter().product()).collect()
    }

    pub fn tensor(
        &mut self,
        dtype: DType,
        shape: &[usize],
        change: impl Fn(f32) -> f32,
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
        let is_plain = stored.format == KvFormat::Elements;
        let change = if is_plain || spec.page_size.is_none() { |x| x } else { far_from_ties };
        let mut values = self.values(&shape(stored.head_dim), change);
        if is_plain && stored.names.tensor == "v" {
            // Only the prompt's last row sees this key, and the NaN must reach no other.
            values[(SHORT - 1) * spec.kv_heads * stored.head_dim] = f32::NAN;
        }
        if spec.page_size.is_some() {
            let new =
                DeviceTensor::from_f32(self.device, spec.dtype, &shape(stored.head_dim), &values);
            return Ok((new?, None));
        }
        if let Some(groups) = stored.groups() {
            let scales = self.tensor(DType::F32, &shape(groups), |x| (2.0 + x) / 200.0)?;
            return Ok((
                self.tensor(stored.dtype, &shape(stored.head_dim), |x| 100.0 * x)?,
                Some(scales),
            ));
        }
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
