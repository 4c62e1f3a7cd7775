//! What a workload's inputs are made from, and the optional inputs that all its layers share.

use heedful::{Backend, Batch, DType, DeviceTensor, Inputs, KeyLists, KeyRanges, Result, Sequence};

use super::{
    Workload,
    noise::{KvNoise, Noise},
    visible::diagonal_block,
    workload::Placed,
};
use crate::{KvTypes, key_lists};

pub(super) struct HostData {
    pub q: Noise,
    pub k: KvNoise,
    /// `None` if V is a part of K.
    pub v: Option<KvNoise>,
    /// The mask tensor and the bias, where they are random.
    pub mask: Option<Noise>,
    pub bias: Option<Noise>,
    pub sinks: Option<Vec<f32>>,
    pub alibi_slopes: Option<Vec<f32>>,
    /// Every sequence's pages, one sequence after another. Empty without a cache.
    tables: Vec<u32>,
    /// The keys in a row of K and V.
    row_keys: usize,
}

impl HostData {
    pub fn new(workload: &Workload) -> Self {
        let (spec, mut rng) = (workload.spec, fastrand::Rng::with_seed(0));
        let tables = spec.page_size.map(|_| shuffled_tables(workload, &mut rng));
        let (heads, types) = (|| 1..=spec.q_heads, KvTypes::of(&spec));
        let slope = |head| (-8.0 * head as f32 / spec.q_heads as f32).exp2();
        Self {
            q: Noise::normal(spec.dtype, 1),
            k: KvNoise::new(types.k, spec.head_dim, 2),
            v: (!workload.latent).then(|| KvNoise::new(types.v, spec.v_head_dim, 3)),
            mask: (spec.mask && workload.mask_block.is_none()).then(|| Noise::mostly_true(4)),
            bias: (spec.bias && workload.bias_block.is_none())
                .then(|| Noise::normal(DType::F32, 5)),
            sinks: spec.sinks.then(|| heads().map(|_| 4.0 * rng.f32()).collect()),
            alibi_slopes: spec.alibi.then(|| heads().map(slope).collect()),
            tables: tables.unwrap_or_default(),
            row_keys: workload.kv_rows()[1],
        }
    }

    /// Which of the heads of a layer's K or V, in the order that they are stored, holds a key.
    pub fn head_of(&self, workload: &Workload, seq: Placed, key: usize, kv_head: usize) -> usize {
        let (row, index) = match workload.spec.page_size {
            Some(size) => (self.tables[seq.first_entry + key / size] as usize, key % size),
            None => (0, seq.first_entry + key),
        };
        match (workload.head_major, workload.spec.kv_heads) {
            (true, heads) => (row * heads + kv_head) * self.row_keys + index,
            (false, heads) => (row * self.row_keys + index) * heads + kv_head,
        }
    }

    /// The sequences, each without its first `skipped` keys, which are whole pages.
    pub fn batch(&self, workload: &Workload, skipped: usize) -> Batch {
        let (mut batch, size) = (Batch::new(), workload.page_size());
        for Placed { lengths, first_entry, .. } in workload.placed() {
            let entries = first_entry + skipped / size..first_entry + lengths.keys.div_ceil(size);
            let pages = self.tables.get(entries).unwrap_or_default().iter().copied();
            batch.push_paged(Sequence::new(lengths.tokens, lengths.keys - skipped), pages);
        }
        if let Some(of_each_token) = &workload.key_ranges {
            let mut ranges = KeyRanges::new();
            of_each_token.iter().for_each(|keys| ranges.push(keys.iter().cloned()));
            batch.set_key_ranges(ranges);
        }
        batch
    }

    /// All the new tokens, as one sequence whose keys are the shared prefix.
    pub fn prefix_batch(&self, workload: &Workload) -> Batch {
        let (mut batch, pages) = (Batch::new(), &self.tables[..workload.shared_pages()]);
        let sequence = Sequence::new(workload.tokens(), workload.shared_prefix);
        batch.push_paged(sequence, pages.iter().copied());
        batch
    }
}

fn shuffled_tables(workload: &Workload, rng: &mut fastrand::Rng) -> Vec<u32> {
    let mut pages = Vec::from_iter(0..workload.pages() as u32);
    rng.shuffle(&mut pages);
    let (shared, unused) = pages.split_at(workload.shared_pages());
    let (mut tables, mut unused) = (Vec::new(), unused.iter());
    for seq in &workload.seqs {
        let table = shared.iter().chain(&mut unused);
        tables.extend(table.take(seq.keys.div_ceil(workload.page_size())));
    }
    tables
}

/// The optional inputs, which all layers share.
pub(super) struct SharedInputs<D: Backend> {
    scale: Option<f32>,
    softcap: Option<f32>,
    sinks: Option<DeviceTensor<D>>,
    alibi_slopes: Option<DeviceTensor<D>>,
    mask: Option<DeviceTensor<D>>,
    bias: Option<DeviceTensor<D>>,
    key_indices: Option<DeviceTensor<D>>,
}

impl<D: Backend> SharedInputs<D> {
    pub fn new(device: &D, workload: &Workload, data: &HostData) -> Result<Self> {
        let per_head =
            |values: &Vec<f32>| DeviceTensor::from_f32(device, DType::F32, &[values.len()], values);
        let shape = [workload.tokens(), 1, workload.most_keys()];
        let per_pair = |noise: Option<&Noise>, block: Option<usize>, dtype, values| {
            let diagonal = |size| {
                let bytes = block_diagonal(workload, size, dtype, values);
                DeviceTensor::from_bytes(device, dtype, &shape, &bytes)
            };
            noise.map(|noise| noise.tensor(device, 0, &shape)).or(block.map(diagonal)).transpose()
        };
        let lists = |size: KeyLists| {
            let shape = [workload.tokens(), workload.lists_per_token, size.entries];
            DeviceTensor::from_bytes(device, DType::I32, &shape, &key_indices(workload, size))
        };
        let hidden_and_shown = [f32::NEG_INFINITY, 0.0];
        Ok(Self {
            scale: workload.scale,
            softcap: workload.spec.softcap.then_some(workload.softcap),
            sinks: data.sinks.as_ref().map(per_head).transpose()?,
            alibi_slopes: data.alibi_slopes.as_ref().map(per_head).transpose()?,
            mask: per_pair(data.mask.as_ref(), workload.mask_block, DType::Bool, [0.0, 1.0])?,
            bias: per_pair(data.bias.as_ref(), workload.bias_block, DType::F32, hidden_and_shown)?,
            key_indices: workload.spec.key_lists.map(lists).transpose()?,
        })
    }

    pub fn add_to<'a>(&'a self, inputs: Inputs<'a, D::Memory>) -> Inputs<'a, D::Memory> {
        let view = |tensor: &'a Option<DeviceTensor<D>>| tensor.iter().map(DeviceTensor::view);
        let inputs = self.scale.into_iter().fold(inputs, Inputs::scale);
        let inputs = self.softcap.into_iter().fold(inputs, Inputs::softcap);
        let inputs = view(&self.sinks).fold(inputs, Inputs::sinks);
        let inputs = view(&self.alibi_slopes).fold(inputs, Inputs::alibi_slopes);
        let inputs = view(&self.mask).fold(inputs, Inputs::mask);
        let inputs = view(&self.bias).fold(inputs, Inputs::bias);
        view(&self.key_indices).fold(inputs, Inputs::key_indices)
    }
}

/// `[tokens, 1, keys]`, with the second of `values` in each token's block and the first elsewhere.
fn block_diagonal(workload: &Workload, size: usize, dtype: DType, values: [f32; 2]) -> Vec<u8> {
    let [hidden, shown] =
        values.map(|value| dtype.encode_all(&[value]).repeat(workload.most_keys()));
    let mut bytes = Vec::with_capacity(workload.tokens() * hidden.len());
    for seq in workload.placed() {
        for token in 0..seq.lengths.tokens {
            let keys = diagonal_block(seq, token, size);
            let [start, end] = [keys.start, keys.end].map(|key| key * dtype.size());
            for piece in [&hidden[..start], &shown[start..end], &hidden[end..]] {
                bytes.extend_from_slice(piece);
            }
        }
    }
    bytes
}

/// `[tokens, lists, entries]` in i32.
fn key_indices(workload: &Workload, size: KeyLists) -> Vec<u8> {
    let mut bytes = Vec::new();
    for seq in workload.placed() {
        for token in 0..seq.lengths.tokens {
            for list in 0..workload.lists_per_token {
                key_lists::encode(size, &workload.key_list(size, seq, token, list), &mut bytes);
            }
        }
    }
    bytes
}
