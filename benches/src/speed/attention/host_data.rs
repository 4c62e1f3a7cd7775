//! What a workload's inputs are made from.

use heedful::{Batch, DType, KeyLists, KvTypes, Result, Sequence, hal::reserve};
use heedful_conformance::{Case, CaseSequence, HostTensor};

use super::work::{AttentionWork, Pairs, Placed};
use crate::{
    noise::{KvNoise, Noise, encode_key_list},
    speed::sizes,
};

pub struct HostData {
    pub q: Noise,
    pub k: KvNoise,
    /// Unused if V is a part of K.
    pub v: KvNoise,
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
    pub fn new(work: &AttentionWork) -> Self {
        let (spec, mut rng) = (work.spec(), fastrand::Rng::with_seed(0));
        let tables = spec.page_size.map(|_| shuffled_tables(work, &mut rng));
        let (heads, types) = (|| 1..=spec.q_heads, KvTypes::of(&spec));
        let slope = |head| (-8.0 * head as f32 / spec.q_heads as f32).exp2();
        let seven_in_eight = || Noise::new(DType::Bool, 4, |rng| f32::from(rng.u8(..8) > 0));
        Self {
            q: Noise::normal(spec.dtype, 1),
            k: KvNoise::new(types.k, spec.head_dim, 2),
            v: KvNoise::new(types.v, spec.v_head_dim, 3),
            mask: (work.mask == Pairs::Random(true)).then(seven_in_eight),
            bias: (work.bias == Pairs::Random(true)).then(|| Noise::normal(DType::F32, 5)),
            sinks: spec.sinks.then(|| heads().map(|_| 4.0 * rng.f32()).collect()),
            alibi_slopes: spec.alibi.then(|| heads().map(slope).collect()),
            tables: tables.unwrap_or_default(),
            row_keys: work.kv_rows()[1],
        }
    }

    /// Which of the heads of a layer's K or V, in the order that they are stored, holds a key.
    pub fn head_of(&self, work: &AttentionWork, seq: Placed, key: usize, kv_head: usize) -> usize {
        let spec = work.spec();
        let (row, index) = match spec.page_size {
            Some(size) => (self.tables[seq.first_entry + key / size] as usize, key % size),
            None => (0, seq.first_entry + key),
        };
        match work.head_major {
            true => (row * spec.kv_heads + kv_head) * self.row_keys + index,
            false => (row * self.row_keys + index) * spec.kv_heads + kv_head,
        }
    }

    /// The sequences, each without its first `skipped` keys, which are whole pages.
    pub fn batch(&self, work: &AttentionWork, skipped: usize) -> Batch {
        let (mut batch, size) = (Batch::new(), work.page_size());
        for Placed { tokens, keys, first_entry, .. } in work.placed() {
            let entries = first_entry + skipped / size..first_entry + keys.div_ceil(size);
            let pages = self.tables.get(entries).unwrap_or_default().iter().copied();
            batch.push_paged(Sequence::new(tokens, keys - skipped), pages);
        }
        if let Some(ranges) = work.ranges.clone() {
            batch.set_key_ranges(ranges);
        }
        batch
    }

    /// All the new tokens, as one sequence whose keys are the shared prefix.
    pub fn prefix_batch(&self, work: &AttentionWork) -> Batch {
        let (mut batch, pages) = (Batch::new(), &self.tables[..work.shared_pages()]);
        let sequence = Sequence::new(work.tokens(), work.shared_prefix);
        batch.push_paged(sequence, pages.iter().copied());
        batch
    }

    /// The inputs that all layers share: sinks, slopes, the mask, the bias and key lists.
    pub fn shared(&self, work: &AttentionWork) -> Result<[Option<HostTensor>; 5]> {
        let per_head =
            |values: &Vec<f32>| HostTensor::from_f32(DType::F32, &[values.len()], values);
        let shape = [work.tokens(), 1, work.most_keys()];
        let per_pair = |noise: Option<&Noise>, pairs: Pairs, dtype, values| {
            let diagonal =
                |size| HostTensor::from_bytes(dtype, &shape, diagonal(work, size, dtype, values)?);
            noise
                .map(|noise| noise.host_tensor(0, &shape))
                .or(pairs.block().map(diagonal))
                .transpose()
        };
        Ok([
            self.sinks.as_ref().map(per_head).transpose()?,
            self.alibi_slopes.as_ref().map(per_head).transpose()?,
            per_pair(self.mask.as_ref(), work.mask, DType::Bool, [0.0, 1.0])?,
            per_pair(self.bias.as_ref(), work.bias, DType::F32, [f32::NEG_INFINITY, 0.0])?,
            work.spec().key_lists.map(|size| key_indices(work, size)).transpose()?,
        ])
    }
}

impl AttentionWork {
    /// One layer as a case, for another library to run. K and V are plain, separate tensors.
    pub fn case(&self) -> Result<Case> {
        let (spec, data, shape) = (self.spec(), HostData::new(self), sizes::shape(&self.seqs));
        let stored = |noise: &KvNoise| {
            noise.tensors(&[shape.keys, spec.kv_heads], |it, shape| it.host_tensor(0, shape))
        };
        let ((k, k_scales), (v, v_scales)) = (stored(&data.k)?, stored(&data.v)?);
        let q = data.q.host_tensor(0, &[shape.tokens, spec.q_heads, spec.head_dim])?;
        let sequences = self.placed().map(|seq| CaseSequence::new(seq.tokens, seq.keys));

        let mut case = Case::new([q, k, v], sequences.collect());
        [case.sinks, case.alibi_slopes, case.mask_tensor, case.bias, case.key_indices] =
            data.shared(self)?;
        [case.k_format, case.v_format] = [spec.k_format, spec.v_format]
            .map(|it| it.block_bytes().map(|_| it).unwrap_or_default());
        (case.k_scales, case.v_scales) = (k_scales, v_scales);
        (case.mask, case.scale, case.softcap) = (self.plan_mask(), self.scale, self.softcap);
        case.index_block = spec.key_lists.map_or(1, |lists| lists.index_block);
        if let Some((ranges, most)) = self.ranges.as_ref().zip(spec.key_ranges) {
            let mut ends = Vec::new();
            reserve(&mut ends, 2 * most * shape.tokens)?;
            for of_token in ranges.iter() {
                let all = of_token.iter().flat_map(|keys| [keys.start as i32, keys.end as i32]);
                ends.extend(all.chain(std::iter::repeat(0)).take(2 * most));
            }
            case.key_ranges = Some(HostTensor::from_i32(&[shape.tokens, most, 2], &ends)?);
        }
        Ok(case)
    }
}

fn shuffled_tables(work: &AttentionWork, rng: &mut fastrand::Rng) -> Vec<u32> {
    let mut pages = Vec::from_iter(0..work.pages() as u32);
    rng.shuffle(&mut pages);
    let (shared, unused) = pages.split_at(work.shared_pages());
    let (mut tables, mut unused) = (Vec::new(), unused.iter());
    for seq in work.placed() {
        let table = shared.iter().chain(&mut unused);
        tables.extend(table.take(seq.keys.div_ceil(work.page_size())));
    }
    tables
}

/// `[tokens, 1, keys]`, with the second of `values` in each token's block and the first elsewhere.
fn diagonal(work: &AttentionWork, size: usize, dtype: DType, values: [f32; 2]) -> Result<Vec<u8>> {
    let [hidden, shown] = values.map(|value| dtype.encode_all(&[value]).repeat(work.most_keys()));
    let mut bytes = Vec::new();
    reserve(&mut bytes, work.tokens() * hidden.len())?;
    for seq in work.placed() {
        for token in 0..seq.tokens {
            let keys = seq.diagonal_block(token, size);
            let [start, end] = [keys.start, keys.end].map(|key| key * dtype.size());
            for piece in [&hidden[..start], &shown[start..end], &hidden[end..]] {
                bytes.extend_from_slice(piece);
            }
        }
    }
    Ok(bytes)
}

fn key_indices(work: &AttentionWork, size: KeyLists) -> Result<HostTensor> {
    let (mut bytes, lists) = (Vec::new(), work.lists_per_token());
    reserve(&mut bytes, work.list_bytes() as usize)?;
    for seq in work.placed() {
        for token in 0..seq.tokens {
            for list in 0..lists {
                encode_key_list(size, &work.key_list(size, seq, token, list), &mut bytes)?;
            }
        }
    }
    HostTensor::from_bytes(DType::I32, &[work.tokens(), lists, size.entries], bytes)
}
