//! candle-flash-attn's calls on sequences of different lengths, packed or paged.

use candle_core::{Result, Tensor};
use heedful::{Batch, Mask};

use crate::{
    metadata::{Placed, per_sequence, place, with_prefix_ranges},
    op::{Attend, Scores, check_rank},
};

/// Like [`flash_attn`](crate::flash_attn), on sequences that are packed end to end.
///
/// `q` is `[tokens, q_heads, head_dim]`, and `k` and `v` are `[keys, kv_heads, dim]`. `seqlens_q`
/// and `seqlens_k` are cumulative lengths, `[batch + 1]` in `u32`, `i32` or `i64`. They are read on
/// the host, so the longest lengths are not needed; keep them on the CPU to spare a GPU the wait.
#[expect(clippy::too_many_arguments, reason = "the signature is candle-flash-attn's")]
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let scores = Scores::causal(softmax_scale, causal);
    packed([q, k, v], [seqlens_q, seqlens_k], scores)
}

/// Like [`flash_attn_varlen`], with a [window](crate::flash_attn_windowed).
#[expect(clippy::too_many_arguments, reason = "the signature is candle-flash-attn's")]
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let scores = Scores::windowed(softmax_scale, window_size_left, window_size_right);
    packed([q, k, v], [seqlens_q, seqlens_k], scores)
}

/// Like [`flash_attn_varlen`], with an ALiBi slope for each query head.
#[expect(clippy::too_many_arguments, reason = "the signature is candle-flash-attn's")]
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let scores = Scores::causal(softmax_scale, causal);
    packed([q, k, v], [seqlens_q, seqlens_k], scores.alibi(Some(alibi_slopes)))
}

/// Like [`flash_attn_varlen_windowed`], with an ALiBi slope for each query head.
#[expect(clippy::too_many_arguments, reason = "the signature is candle-flash-attn's")]
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let scores = Scores::windowed(softmax_scale, window_size_left, window_size_right);
    packed([q, k, v], [seqlens_q, seqlens_k], scores.alibi(Some(alibi_slopes)))
}

/// Like [`flash_attn_varlen_alibi_windowed`], with scores capped by
/// `softcap * tanh(score / softcap)`.
#[expect(clippy::too_many_arguments, reason = "the signature is candle-flash-attn's")]
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let scores = Scores::windowed(softmax_scale, window_size_left, window_size_right);
    packed([q, k, v], [seqlens_q, seqlens_k], scores.alibi(alibi_slopes).softcap(softcap))
}

/// Like [`flash_attn_varlen_windowed`], on a paged cache.
///
/// `k` and `v` are `[pages, page_block_size, kv_heads, dim]`, with pages of any size, and
/// `block_table` is `[batch, max_pages]`. `mm_prefix_ranges` is `[batch, ranges, 2]`: positions
/// within one `start..end` see each other whatever the window.
#[expect(clippy::too_many_arguments, reason = "the signature is candle-flash-attn's")]
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    check_rank("q", q, &["tokens", "q_heads", "head_dim"])?;
    check_rank("k", k, &["pages", "page_block_size", "kv_heads", "head_dim"])?;
    check_rank("v", v, &["pages", "page_block_size", "kv_heads", "v_head_dim"])?;
    let placed = place(seqlens_q, seqlens_k)?;
    let table = per_sequence("block_table", block_table, &["batch", "max_pages"], placed.len())?;
    let mut batch = Batch::new();
    for (placed, pages) in placed.iter().zip(table) {
        batch.push_paged(placed.sequence(), pages);
    }
    let mut scores = Scores::windowed(softmax_scale, window_size_left, window_size_right)
        .softcap(softcap.unwrap_or(0.0));
    if let Some(ranges) = mm_prefix_ranges {
        batch.set_key_ranges(with_prefix_ranges(&placed, scores.mask, ranges, q.dim(0)?)?);
        scores.mask = Mask::full();
    }
    let key_ranges = mm_prefix_ranges.map(|_| 1);
    Attend { batch, page_size: Some(page_block_size), key_ranges, scores }.apply([q, k, v])
}

fn packed(
    [q, k, v]: [&Tensor; 3],
    [seqlens_q, seqlens_k]: [&Tensor; 2],
    scores: Scores,
) -> Result<Tensor> {
    check_rank("q", q, &["tokens", "q_heads", "head_dim"])?;
    check_rank("k", k, &["keys", "kv_heads", "head_dim"])?;
    check_rank("v", v, &["keys", "kv_heads", "v_head_dim"])?;
    let sequence = |placed: &Placed| placed.sequence().keys_at(0, placed.keys.start);
    let batch = place(seqlens_q, seqlens_k)?.iter().map(sequence).collect();
    Attend { batch, page_size: None, key_ranges: None, scores }.apply([q, k, v])
}
