"""FlashAttention 2's three main functions, for inference on CPU tensors.

The conventions are flash-attn's. Causal masks, windows and ALiBi align the last query with the last
key. A negative side of `window_size` has no limit, and a `softcap` of 0 is none. A query that sees
no key gives zeros, and a `softmax_lse` of +inf. float32 and any page size are taken too.

`deterministic` and `num_splits` change nothing: results never depend on threads or on the batch.
"""

import math
from typing import Any, NamedTuple

import torch

from ._append import append
from ._arrays import check_array
from ._checks import check_no_dropout, check_shape
from ._plan import Plan

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


class _Scores(NamedTuple):
    """The arguments that all three functions share."""

    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: torch.Tensor | None


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, tokens, heads, dim]`. `alibi_slopes` is `[heads]` or `[batch, heads]`.

    With `return_attn_probs` the result is `(out, softmax_lse, None)`, where `softmax_lse` is
    `[batch, heads, tokens]`. As in flash-attn without dropout, there are no probabilities.
    """
    check_no_dropout("dropout_p", dropout_p)
    _check_padded(q=q, k=k, v=v)
    batch = q.shape[0]
    if k.shape[0] != batch:
        raise ValueError(f"k has a batch of {k.shape[0]}, but q has {batch}")
    scores = _Scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    seq_lens, table = torch.full((batch,), k.shape[1]), torch.arange(batch)[:, None]
    out, lse = _attend_padded(q, k, v, seq_lens, table, None, scores)
    return (out, _marked(lse), None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention on sequences that are packed end to end, `[tokens, heads, dim]`.

    With a `block_table`, `k` and `v` are `[pages, page_size, kv_heads, dim]`. The two maxima are
    not needed. `softmax_lse` is `[heads, tokens]`.
    """
    check_no_dropout("dropout_p", dropout_p)
    check_array("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    check_array("cu_seqlens_k", cu_seqlens_k, "batch + 1")
    check_shape("cu_seqlens_k", cu_seqlens_k, tuple(cu_seqlens_q.shape))
    if block_table is None and not torch.compiler.is_compiling() and cu_seqlens_k[0] != 0:
        raise ValueError(f"cu_seqlens_k[0] is {int(cu_seqlens_k[0])}, but must be 0")
    scores = _Scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    seq_lens = cu_seqlens_k.diff()
    if not _has_slopes_for_each(scores, seq_lens.shape[0], q.shape[1]):
        out, lse = _attend(q, k, v, cu_seqlens_q, seq_lens, block_table, None, scores)
    else:
        out = q.new_zeros(*q.shape[:2], v.shape[-1])
        lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
        starts, key_starts = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
        for seq in range(len(seq_lens)):
            own, tokens = slice(seq, seq + 1), slice(starts[seq], starts[seq + 1])
            keys = slice(key_starts[seq] if block_table is None else 0, None)
            table = None if block_table is None else block_table[own]
            batch = [0, tokens.stop - tokens.start], seq_lens[own], table, None
            state = _attend(q[tokens], k[keys], v[keys], *batch, _of_sequence(scores, seq))
            out[tokens], lse[tokens] = state
    return (out, _marked(lse.T), None) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v`, if given, to the caches from `cache_seqlens` on, and attends to them.

    Caches are `[rows, keys, kv_heads, dim]`, of which sequence `b` has row `cache_batch_idx[b]`
    from key `cache_leftpad[b]`; or with a `block_table`, `[pages, page_size, kv_heads, dim]`.
    `rotary_cos` and `rotary_sin`, `[positions, rotary_dim / 2]`, rotate `q` and the new keys.
    """
    _check_padded(q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    batch, tokens, heads, _ = q.shape
    for name, value in (("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad)):
        if value is not None:
            check_shape(name, value, (batch,))
    if block_table is None:
        block_table = (torch.arange(batch) if cache_batch_idx is None else cache_batch_idx)[:, None]
    elif cache_batch_idx is not None:
        raise ValueError("block_table and cache_batch_idx are both given, but only one may be")
    check_array("block_table", block_table, "batch", "pages")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("new keys need all of k, v and cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotation needs all of rotary_cos, rotary_sin and new keys in k")
    scores = _Scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    _has_slopes_for_each(scores, batch, heads)

    page_size = k_cache.shape[1]
    room = block_table.shape[1] * page_size
    held = torch.as_tensor(room if cache_seqlens is None else cache_seqlens).long()
    if held.ndim:
        check_shape("cache_seqlens", held, (batch,))
    held = held.expand(batch)
    seq_lens = held + (0 if k is None else k.shape[1])
    if not torch.compiler.is_compiling() and ((held < 0) | (seq_lens > room)).any():
        raise ValueError(
            f"cache_seqlens and the new keys make {seq_lens.tolist()}, but a sequence has room "
            f"for 0 to {room} keys"
        )

    if k is not None and v is not None:
        positions = held[:, None] + torch.arange(k.shape[1])
        if rotary_cos is not None:
            k = _rotated(k, positions, rotary_cos, rotary_sin, rotary_interleaved)
            # Queries that all see every key all stand at the first new position.
            step = 1 if causal or max(window_size) >= 0 else 0
            at = held[:, None] + step * torch.arange(tokens)
            q = _rotated(q, at, rotary_cos, rotary_sin, rotary_interleaved)
        pages = block_table.long().gather(1, positions // page_size)
        append(k, v, k_cache, v_cache, (pages * page_size + positions % page_size).flatten())

    ranges = None
    if cache_leftpad is not None:
        ranges = torch.stack([cache_leftpad.long(), seq_lens], -1)[:, None, None]
        ranges = ranges.expand(batch, tokens, 1, 2)
    out, lse = _attend_padded(q, k_cache, v_cache, seq_lens, block_table, ranges, scores)
    return (out, _marked(lse)) if return_softmax_lse else out


def _check_padded(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        check_array(name, tensor, "batch", "tokens", "heads", "dim")


def _has_slopes_for_each(scores: _Scores, batch: int, heads: int) -> bool:
    """Kernels take one slope for each head, so such sequences run one at a time."""
    slopes = scores.alibi_slopes
    if slopes is None:
        return False
    check_shape("alibi_slopes", slopes, (heads,) if slopes.ndim == 1 else (batch, heads))
    return bool(slopes.ndim == 2)


def _of_sequence(scores: _Scores, seq: int) -> _Scores:
    assert scores.alibi_slopes is not None
    return scores._replace(alibi_slopes=scores.alibi_slopes[seq])


def _attend_padded(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor,
    table: torch.Tensor,
    ranges: torch.Tensor | None,
    scores: _Scores,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A padded row of keys is read in place as one long page."""
    batch, tokens, heads, _ = q.shape
    if k.shape[1] == 0:
        k, v = (x.new_empty(x.shape[0], 1, *x.shape[2:]) for x in (k, v))

    def attend(rows: slice, scores: _Scores) -> tuple[torch.Tensor, torch.Tensor]:
        count = q[rows].shape[0]
        packed, starts = q[rows].flatten(0, 1), torch.arange(count + 1) * tokens
        seen = None if ranges is None else ranges[rows].flatten(0, 1)
        out, lse = _attend(packed, k, v, starts, seq_lens[rows], table[rows], seen, scores)
        return out.unflatten(0, (count, tokens)), lse.unflatten(0, (count, tokens)).transpose(1, 2)

    if not _has_slopes_for_each(scores, batch, heads):
        return attend(slice(None), scores)
    states = [attend(slice(row, row + 1), _of_sequence(scores, row)) for row in range(batch)]
    return torch.cat([out for out, _ in states]), torch.cat([lse for _, lse in states])


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: torch.Tensor | list[int],
    seq_lens: torch.Tensor,
    table: torch.Tensor | None,
    ranges: torch.Tensor | None,
    scores: _Scores,
) -> tuple[torch.Tensor, torch.Tensor]:
    left, right = (None if side < 0 else side for side in scores.window_size)
    rules = {"causal": bool(scores.causal), "window_left": left, "window_right": right}
    plan = Plan(starts, seq_lens, table, key_ranges=ranges, **rules)  # type: ignore[arg-type]
    scale, softcap, slopes = scores.softmax_scale, scores.softcap or None, scores.alibi_slopes
    return plan.run_with_lse(q, k, v, scale=scale, softcap=softcap, alibi_slopes=slopes)


def _marked(lse: torch.Tensor) -> torch.Tensor:
    return lse.masked_fill(lse == -math.inf, math.inf).contiguous()


def _rotated(
    x: torch.Tensor,
    positions: torch.Tensor,
    rotary_cos: torch.Tensor,
    rotary_sin: torch.Tensor,
    interleaved: bool,
) -> torch.Tensor:
    """Rotates neighbouring pairs of a head's first elements, or else pairs from the two halves."""
    check_array("rotary_cos", rotary_cos, "positions", "rotary_dim / 2")
    check_shape("rotary_sin", rotary_sin, tuple(rotary_cos.shape))
    width = 2 * rotary_cos.shape[1]
    if width > x.shape[3]:
        raise ValueError(f"rotary_cos rotates {width} elements, but a head has {x.shape[3]}")
    cos, sin = (table[positions][:, :, None].float() for table in (rotary_cos, rotary_sin))
    axis, split = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = x[..., :width].float().unflatten(-1, split).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., width:]], -1)
