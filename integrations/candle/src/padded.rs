//! candle-flash-attn's calls on batches whose sequences all have one length.

use candle_core::{Result, Tensor, bail};
use heedful::Sequence;

use crate::op::{Attend, Scores, check_rank};

/// Computes `softmax(q . k * softmax_scale) . v`.
///
/// `q` is `[batch, tokens, q_heads, head_dim]`, `k` and `v` are `[batch, keys, kv_heads, dim]`, and
/// the result is `[batch, tokens, q_heads, v_head_dim]`. `kv_heads` divides `q_heads`. The last
/// token stands at the position of the last key, and a query that sees no key gives zeros.
pub fn flash_attn(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    attend([q, k, v], Scores::causal(softmax_scale, causal))
}

/// Like [`flash_attn`], seeing at most so many keys before and after each query's own.
///
/// A `window_size_right` of `Some(0)` is causal.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    attend([q, k, v], Scores::windowed(softmax_scale, window_size_left, window_size_right))
}

/// Like [`flash_attn`], with an ALiBi slope for each query head.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let scores = Scores::causal(softmax_scale, causal).alibi(Some(alibi_slopes));
    attend([q, k, v], scores)
}

/// Like [`flash_attn_windowed`], with an ALiBi slope for each query head.
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let scores = Scores::windowed(softmax_scale, window_size_left, window_size_right);
    attend([q, k, v], scores.alibi(Some(alibi_slopes)))
}

/// Like [`flash_attn_alibi_windowed`], with scores capped by `softcap * tanh(score / softcap)`.
#[expect(clippy::too_many_arguments, reason = "the signature is candle-flash-attn's")]
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let scores = Scores::windowed(softmax_scale, window_size_left, window_size_right);
    attend([q, k, v], scores.alibi(alibi_slopes).softcap(softcap))
}

fn attend([q, k, v]: [&Tensor; 3], scores: Scores) -> Result<Tensor> {
    check_rank("q", q, &["batch", "tokens", "q_heads", "head_dim"])?;
    check_rank("k", k, &["batch", "keys", "kv_heads", "head_dim"])?;
    check_rank("v", v, &["batch", "keys", "kv_heads", "v_head_dim"])?;
    let ((rows, tokens, ..), (k_rows, keys, ..)) = (q.dims4()?, k.dims4()?);
    if k_rows != rows {
        bail!("k has a batch of {k_rows}, but q has one of {rows}");
    }
    let row = |row| Sequence::new(tokens, keys).queries_at(row, 0).keys_at(row, 0);
    let batch = (0..rows).map(row).collect();
    Attend { batch, page_size: None, key_ranges: None, scores }.apply([q, k, v])
}
