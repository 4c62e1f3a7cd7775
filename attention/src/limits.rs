//! The largest sizes that Heedful accepts. Anything larger is refused before memory is allocated.

use std::{fmt::Display, ops::RangeInclusive};

use crate::{Bucket, DType, Error, Result, Spec, error::ensure, stored::Stored};

/// Query heads in a layer.
pub const MAX_HEADS: usize = 1024;
/// The size of a head of Q, K or V. The GPUs have a lower limit of their own.
pub const MAX_HEAD_DIM: usize = 1024;
/// Sequences in a batch.
pub const MAX_SEQS: usize = 1 << 20;
/// Keys in a sequence, and in a page.
pub const MAX_KEYS: usize = 1 << 24;
/// New tokens in a batch.
pub const MAX_TOKENS: usize = 1 << 28;
/// Pages in a cache, so that every id fits an `i32`.
pub const MAX_PAGES: usize = 1 << 31;
/// Separate key ranges of a query.
pub const MAX_KEY_RANGES: usize = 1 << 16;
/// Keys that a key list can name: its entries, times the keys of each.
pub const MAX_LISTED_KEYS: usize = 1 << 25;
/// The magnitude of a query offset or a key offset.
pub const MAX_OFFSET: i64 = 1 << 60;

/// Refuses a `value` outside its `range`, by the name of its `field`.
pub fn check_range<T: PartialOrd + Display>(
    field: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    let (min, max) = (range.start(), range.end());
    ensure!(range.contains(&value), "{field} is {value}, but must be from {min} to {max}");
    Ok(())
}

pub(crate) fn check_float(field: &str, dtype: DType) -> Result<()> {
    let is_known = matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
    ensure!(is_known, "{field} is {dtype}, but must be f32, f16 or bf16");
    Ok(())
}

/// Checks that `spec` is one that Heedful could serve, given a device that supports it.
pub fn check_spec(spec: &Spec) -> Result<()> {
    let Spec { q_heads, kv_heads, dtype, .. } = *spec;
    check_range("q_heads", q_heads, 1..=MAX_HEADS)?;
    check_range("kv_heads", kv_heads, 1..=MAX_HEADS)?;
    ensure!(
        q_heads.is_multiple_of(kv_heads),
        "q_heads is {q_heads}, but must be a multiple of kv_heads, which is {kv_heads}"
    );
    check_range("head_dim", spec.head_dim, 1..=MAX_HEAD_DIM)?;
    check_range("v_head_dim", spec.v_head_dim, 1..=MAX_HEAD_DIM)?;
    check_range("page_size", spec.page_size.unwrap_or(1), 1..=MAX_KEYS)?;
    check_float("the dtype of q", dtype)?;
    Stored::of(spec).iter().try_for_each(Stored::check)?;
    let ranges = spec.key_ranges.unwrap_or(0);
    check_range("the number of key_ranges of a query", ranges, 0..=MAX_KEY_RANGES)?;
    if let Some(lists) = spec.key_lists {
        check_range("index_block", lists.index_block, 1..=MAX_KEYS)?;
        let most = MAX_KEYS.min(MAX_LISTED_KEYS / lists.index_block);
        check_range("the number of key_indices in a list", lists.entries, 0..=most)?;
    }
    Ok(())
}

pub(crate) fn check_bucket(bucket: &Bucket) -> Result<()> {
    check_range("the bucket's seqs", bucket.seqs, 0..=MAX_SEQS)?;
    check_range("the bucket's tokens", bucket.tokens, 0..=MAX_TOKENS)?;
    check_range("the bucket's query_len", bucket.query_len, 0..=MAX_TOKENS)?;
    check_range("the bucket's keys", bucket.keys, 0..=MAX_SEQS.saturating_mul(MAX_KEYS))
}

pub(crate) fn page_size(spec: &Spec) -> Result<usize> {
    let message = "the spec has no page_size, so it has no cache: see Spec::paged";
    let page_size = spec.page_size.ok_or_else(|| Error::Invalid(message.into()))?;
    check_range("page_size", page_size, 1..=MAX_KEYS).map(|()| page_size)
}
