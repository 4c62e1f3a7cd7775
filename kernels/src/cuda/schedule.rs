//! Which program serves a sequence, where its keys are split, and so what a bucket must hold.
//!
//! The first two depend on the sequence, the spec and the tiles alone, never on the batch.

use std::ops::Range;

use heedful_hal::DeviceError;

use crate::{Bucket, KernelKey, Role, Spec, Tile};

/// A split has at least this many keys, so that its state is small beside what it reads.
const SPLIT_KEYS: usize = 256;
/// Splits start at multiples of this many keys from the first, which every decode tile divides.
const SPLIT_STEP: usize = 64;
/// One long sequence is cut for about this many blocks, which fills the largest GPUs.
const BLOCKS_OF_A_SEQUENCE: usize = 1024;

/// The rules for the sequences that decode serves.
#[derive(Debug, Clone, Copy)]
pub struct Decoding {
    /// A sequence decodes if it has no more new tokens than fit one tile, or has just one.
    pub max_tokens: usize,
    group: usize,
    max_splits: usize,
    tile_rows: usize,
}

impl Decoding {
    pub fn new(spec: &Spec, tile: Tile) -> Self {
        let group = spec.group_size();
        let max_splits = (BLOCKS_OF_A_SEQUENCE / spec.kv_heads).clamp(16, 256);
        Self { max_tokens: (tile.rows / group).max(1), group, max_splits, tile_rows: tile.rows }
    }

    /// Cuts the keys that a sequence sees into nearly equal parts, or leaves them as one.
    pub fn splits(&self, keys: &Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> {
        let count = (keys.len() / SPLIT_KEYS).clamp(1, self.max_splits);
        let steps = keys.len().div_ceil(SPLIT_STEP);
        let cut = move |i: usize| (keys.start + steps * i / count * SPLIT_STEP).min(keys.end);
        (0..count).map(move |i| cut(i)..cut(i + 1))
    }

    /// The part of `bucket` that decode and reduce depend on.
    pub fn bucket(&self, bucket: &Bucket) -> Bucket {
        let seqs = bucket.seqs.min(bucket.tokens);
        let splits = (bucket.keys / SPLIT_KEYS).min(seqs * self.max_splits);
        let query_len = bucket.query_len.min(self.max_tokens);
        match splits {
            0 | 1 => Bucket::new(seqs, 0, 0, 0),
            _ => Bucket::new(seqs, 0, query_len, splits * SPLIT_KEYS),
        }
    }

    /// How many splits leave a state, given a result of [`bucket`](Self::bucket).
    pub fn partials(&self, bucket: &Bucket) -> usize {
        bucket.keys / SPLIT_KEYS
    }

    /// The rows of one KV head in a split's state.
    pub fn partial_rows(&self, bucket: &Bucket) -> usize {
        bucket.query_len * self.group
    }

    fn row_tiles(&self) -> usize {
        self.group.div_ceil(self.tile_rows)
    }
}

/// The part of `bucket` that prefill depends on.
pub fn prefill_bucket(bucket: &Bucket, decoding: &Decoding) -> Bucket {
    let seqs = bucket.seqs.min(bucket.tokens / (decoding.max_tokens + 1));
    Bucket::new(seqs, bucket.tokens, 0, 0)
}

/// The work items, or tokens, that a program's grid has room for. It is never zero.
pub fn capacity(key: &KernelKey) -> usize {
    let KernelKey { spec, tile, bucket, .. } = key;
    let decoding = || Decoding::new(spec, *tile);
    let items = match key.role {
        // Each sequence may end in a tile that is not full.
        Role::Prefill => {
            (bucket.tokens * spec.group_size() + bucket.seqs * (tile.rows - 1)) / tile.rows
        }
        Role::Decode => {
            let splits = bucket.seqs + decoding().partials(bucket).saturating_sub(1);
            splits.min(bucket.seqs * decoding().max_splits) * decoding().row_tiles()
        }
        Role::Reduce => {
            bucket.seqs.min(decoding().partials(bucket) / 2) * decoding().partial_rows(bucket)
        }
        Role::Merge | Role::AppendKeys | Role::AppendValues => bucket.tokens,
    };
    items.max(1)
}

/// A program's grid, which its bucket fixes.
pub fn grid(key: &KernelKey) -> Result<[u32; 3], DeviceError> {
    let attends = matches!(key.role, Role::Prefill | Role::Decode | Role::Reduce);
    let blocks = capacity(key) * if attends { key.spec.kv_heads } else { 1 };
    Ok([check_index("blocks", blocks)?, 1, 1])
}

/// The kernels index with 32 bits.
pub fn check_index(what: &str, count: usize) -> Result<u32, DeviceError> {
    let limit = i32::MAX;
    i32::try_from(count).map(i32::cast_unsigned).map_err(|_| {
        let message = format!("the bucket needs {count} {what}, but CUDA's limit is {limit}");
        DeviceError::Unsupported(message)
    })
}
