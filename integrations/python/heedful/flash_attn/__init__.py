"""FlashAttention 2's three main functions, for inference.

The conventions are flash-attn's. Causal masks, windows and ALiBi align the last query with the last
key. A negative side of `window_size` has no limit, and a `softcap` of 0 is none. A query that sees
no key gives zeros, and a `softmax_lse` of +inf. float32 and any page size are taken too.

`deterministic` and `num_splits` change nothing: results never depend on threads or on the batch.

With CUDA tensors, lengths and tables that are on the GPU stay there: nothing waits, nothing checks
their values, and `max_seqlen_q` and `max_seqlen_k` must cover them. Those on the CPU are planned
exactly, which is less work.
"""

import math
from typing import Any

import torch

from .._append import append
from .._arrays import check_array, is_on_gpu
from .._checks import check_no_dropout, check_shape
from . import _device_lengths, _host_lengths
from ._rotary import rotated
from ._scores import Scores, State

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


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
    scores = Scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    scores.check(batch, q.shape[2])
    out, lse = _in_rows(q, _host_lengths.attend_whole_rows(q, k, v, scores))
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

    With a `block_table`, `k` and `v` are `[pages, page_size, kv_heads, dim]`. `softmax_lse` is
    `[heads, tokens]`.
    """
    check_no_dropout("dropout_p", dropout_p)
    check_array("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    check_array("cu_seqlens_k", cu_seqlens_k, "batch + 1")
    check_shape("cu_seqlens_k", cu_seqlens_k, tuple(cu_seqlens_q.shape))
    check_array("q", q, "tokens", "heads", "dim")
    kv_axes = ("keys",) if block_table is None else ("pages", "page_size")
    check_array("k", k, *kv_axes, "kv_heads", "dim")
    check_array("v", v, *kv_axes, "kv_heads", "dim")
    _check_table(block_table, cu_seqlens_q.shape[0] - 1)
    scores = Scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    scores.check(cu_seqlens_q.shape[0] - 1, q.shape[1])
    if _stay_on_gpu(q, cu_seqlens_q, cu_seqlens_k, block_table):
        starts, key_starts = _beside(q, cu_seqlens_q), _beside(q, cu_seqlens_k)
        places = key_starts[:-1] if block_table is None else _beside(q, block_table)
        keys, most = key_starts.diff(), (int(max_seqlen_q), int(max_seqlen_k))
        batch = _device_lengths.Batch(starts, torch.zeros_like(keys), keys, places, *most)
        out, lse = _device_lengths.attend(q, k, v, batch, scores)
    else:
        bounds = cu_seqlens_q, cu_seqlens_k
        out, lse = _host_lengths.attend_packed(q, k, v, *bounds, block_table, scores)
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
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("block_table and cache_batch_idx are both given, but only one may be")
        block_table = cache_batch_idx[:, None]
    _check_table(block_table, batch)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("new keys need all of k, v and cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotation needs all of rotary_cos, rotary_sin and new keys in k")
    scores = Scores(softmax_scale, causal, window_size, softcap, alibi_slopes)
    scores.check(batch, heads)

    room = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    new_keys = 0 if k is None else k.shape[1]
    held = room if cache_seqlens is None else cache_seqlens
    _check_lengths(held, batch, new_keys, room)
    if k is not None and v is not None:
        first_new = _lengths(q, held, batch)[:, None]
        positions = first_new + torch.arange(new_keys, device=q.device)
        if rotary_cos is not None:
            k = rotated(k, positions, rotary_cos, rotary_sin, rotary_interleaved)
            # Queries that all see every key all stand at the first new position.
            step = 1 if causal or max(window_size) >= 0 else 0
            at = first_new + step * torch.arange(tokens, device=q.device)
            q = rotated(q, at, rotary_cos, rotary_sin, rotary_interleaved)
        page_size = k_cache.shape[1]
        pages = _table(q, block_table, batch).gather(1, positions // page_size)
        append(k, v, k_cache, v_cache, (pages * page_size + positions % page_size).flatten())

    if _stay_on_gpu(q, held, block_table, cache_leftpad):
        starts = torch.arange(batch + 1, device=q.device) * tokens
        first_keys = _lengths(q, 0 if cache_leftpad is None else cache_leftpad, batch)
        keys = first_keys, _lengths(q, held, batch) + new_keys, _table(q, block_table, batch)
        step_keys = _device_lengths.Batch(starts, *keys, tokens, room)
        state = _device_lengths.attend(q.flatten(0, 1), k_cache, v_cache, step_keys, scores)
    else:
        host = torch.empty(0, device="cpu")
        keys = (
            _lengths(host, held, batch) + new_keys,
            _table(host, block_table, batch),
            cache_leftpad,
        )
        state = _host_lengths.attend_rows(q, k_cache, v_cache, *keys, scores)
    out, lse = _in_rows(q, state)
    return (out, _marked(lse)) if return_softmax_lse else out


def _check_padded(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        check_array(name, tensor, "batch", "tokens", "heads", "dim")


def _check_table(block_table: torch.Tensor | None, batch: int) -> None:
    check_array("block_table", block_table, "batch", "pages")
    if block_table is not None:
        check_shape("block_table", block_table, (batch, block_table.shape[1]))


def _check_lengths(held: int | torch.Tensor, batch: int, new_keys: int, room: int) -> None:
    if isinstance(held, torch.Tensor) and held.ndim:
        check_shape("cache_seqlens", held, (batch,))
    if not torch.compiler.is_compiling() and not is_on_gpu(held):
        lengths = torch.as_tensor(held, device="cpu").long().expand(batch) + new_keys
        if ((lengths < new_keys) | (lengths > room)).any():
            raise ValueError(
                f"cache_seqlens and the new keys make {lengths.tolist()}, but a sequence has room "
                f"for 0 to {room} keys"
            )


def _stay_on_gpu(q: torch.Tensor, *lengths_and_tables: object) -> bool:
    return is_on_gpu(q) and any(is_on_gpu(x) for x in lengths_and_tables)


def _beside(other: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return indices.to(other.device, torch.int64, non_blocking=other.is_cuda)


def _lengths(beside: torch.Tensor, given: int | torch.Tensor, batch: int) -> torch.Tensor:
    if isinstance(given, torch.Tensor):
        return _beside(beside, given).expand(batch)
    return beside.new_full((batch,), given, dtype=torch.int64)


def _table(beside: torch.Tensor, given: torch.Tensor | None, batch: int) -> torch.Tensor:
    """Without one, each sequence has its own row of the cache as its one page."""
    if given is None:
        return torch.arange(batch, device=beside.device)[:, None]
    return _beside(beside, given)


def _in_rows(q: torch.Tensor, state: State) -> State:
    out, lse = (x.unflatten(0, q.shape[:2]) for x in state)
    return out, lse.transpose(1, 2)


def _marked(lse: torch.Tensor) -> torch.Tensor:
    return lse.masked_fill(lse == -math.inf, math.inf).contiguous()
