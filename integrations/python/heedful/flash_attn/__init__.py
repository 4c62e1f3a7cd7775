"""FlashAttention 2's functions, for inference.

The conventions are flash-attn's. Causal masks, windows and ALiBi align the last query with the last
key. A side of `window_size` that is negative or `None` has no limit, and a `softcap` of 0 is none. A
query that sees no key gives zeros, and a `softmax_lse` of +inf. float32 and any page size are taken.

`deterministic` and `num_splits` change nothing: results never depend on threads or on the batch.

With CUDA tensors, lengths and tables that are on the GPU stay there, and nothing waits. The GPU
checks them, so a bad one makes a later call the error. Those on the CPU are planned exactly, which
is less work.
"""

from typing import Any

import torch

from .._arrays import check_array
from .._checks import check_no_dropout, check_shape
from .._dispatch import attend_rows, needs_operator
from . import _device_lengths, _host_lengths, _with_cache
from ._scores import Window, scores_of

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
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
    (batch, tokens, heads, _), keys = q.shape, k.shape[1]
    if k.shape[0] != batch:
        raise ValueError(f"k has a batch of {k.shape[0]}, but q has {batch}")
    scores = scores_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    scores.check(batch, heads)
    rules = {"window_left": scores.left, "window_right": scores.right, "token_major": True}
    rules["causal_offset"] = keys - tokens if causal else None
    states = []
    for rows, own in scores.groups(batch):
        qkv = [x[rows].transpose(1, 2) for x in (q, k, v)]
        states.append(attend_rows(qkv[0], qkv[1], qkv[2], own.options() | rules, return_attn_probs))
    out = states[0][0] if len(states) == 1 else torch.cat([out for out, _ in states])
    if not return_attn_probs:
        return out
    seqs = torch.arange(batch, device=q.device)[:, None]
    positions = torch.arange(keys - tokens, keys, device=q.device)
    lse = scores.softmax_lse(torch.cat([lse for _, lse in states]), seqs, positions, keys)
    return out, lse.mT.contiguous(), None


def flash_attn_qkvpacked_func(qkv: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """`flash_attn_func` on `[batch, tokens, 3, heads, dim]`, in place."""
    q, k, v = _unpacked("qkv", qkv, "batch", "tokens", parts=3)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_kvpacked_func(
    q: torch.Tensor, kv: torch.Tensor, *arguments: Any, **options: Any
) -> Any:
    """`flash_attn_func` with keys and values in `[batch, keys, 2, kv_heads, dim]`, in place."""
    k, v = _unpacked("kv", kv, "batch", "keys", parts=2)
    return flash_attn_func(q, k, v, *arguments, **options)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
) -> Any:
    """Attention on sequences that are packed end to end, `[tokens, heads, dim]`.

    With a `block_table`, `k` and `v` are `[pages, page_size, kv_heads, dim]`. With `seqused_k`, a
    sequence has only the first so many of its keys. `softmax_lse` is `[heads, tokens]`.
    """
    check_no_dropout("dropout_p", dropout_p)
    check_array("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    batch = cu_seqlens_q.shape[0] - 1
    check_shape("cu_seqlens_k", cu_seqlens_k, (batch + 1,))
    check_shape("seqused_k", seqused_k, (batch,))
    check_array("q", q, "tokens", "heads", "dim")
    kv_axes = ("keys",) if block_table is None else ("pages", "page_size")
    check_array("k", k, *kv_axes, "kv_heads", "dim")
    check_array("v", v, *kv_axes, "kv_heads", "dim")
    _check_table(block_table, batch)
    places = cu_seqlens_k if block_table is None else block_table
    seq_lens = cu_seqlens_k.diff() if seqused_k is None and cu_seqlens_k is not None else seqused_k
    if places is None or seq_lens is None:
        raise ValueError("cu_seqlens_k is None, which needs both block_table and seqused_k")
    scores = scores_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    scores.check(batch, q.shape[1])

    if _device_lengths.stay_on_gpu(q, cu_seqlens_q, seq_lens, places):
        lengths = [cu_seqlens_q, seq_lens, places]
        keys = _device_lengths.packed_batch(q, k, lengths, int(max_seqlen_q), int(max_seqlen_k))
        out, lse = _device_lengths.attend(q, k, v, keys, scores)
    else:
        out, lse = _host_lengths.attend_packed(q, k, v, cu_seqlens_q, seq_lens, places, scores)
    if not return_attn_probs:
        return out
    if batch > 0:
        seqs, before_end = _device_lengths.owners(cu_seqlens_q.to(q.device), q)
        lse = scores.softmax_lse(lse, seqs, seq_lens.to(q.device)[seqs] - before_end, max_seqlen_k)
    return out, (lse if batch > 0 else -lse).T.contiguous(), None


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor, cu_seqlens: torch.Tensor, max_seqlen: int, *arguments: Any, **options: Any
) -> Any:
    """`flash_attn_varlen_func` on `[tokens, 3, heads, dim]`, in place."""
    q, k, v = _unpacked("qkv", qkv, "tokens", parts=3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *arguments, **options
    )


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor, kv: torch.Tensor, *arguments: Any, **options: Any
) -> Any:
    """`flash_attn_varlen_func` with keys and values in `[keys, 2, kv_heads, dim]`, in place."""
    k, v = _unpacked("kv", kv, "keys", parts=2)
    return flash_attn_varlen_func(q, k, v, *arguments, **options)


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
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v`, if given, to the caches from `cache_seqlens` on, and attends to them.

    Caches are `[rows, keys, kv_heads, dim]`, of which sequence `b` has row `cache_batch_idx[b]`
    from key `cache_leftpad[b]`; or with a `block_table`, `[pages, page_size, kv_heads, dim]`.
    `rotary_cos` and `rotary_sin`, `[positions, rotary_dim / 2]`, rotate `q` and the new keys. A call
    that is refused has written nothing.
    """
    _check_padded(q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    batch, _, heads, _ = q.shape
    check_shape("cache_batch_idx", cache_batch_idx, (batch,))
    check_shape("cache_leftpad", cache_leftpad, (batch,))
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("block_table and cache_batch_idx are both given, but only one may be")
        block_table = cache_batch_idx[:, None]
    _check_table(block_table, batch)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("new keys need all of k, v and cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotation needs all of rotary_cos, rotary_sin and new keys in k")
    if k is not None and k.shape[0] != batch:
        raise ValueError(f"k has a batch of {k.shape[0]}, but q has {batch}")
    scores = scores_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    scores.check(batch, heads)

    held = cache_seqlens
    if held is None:
        held = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    if not isinstance(held, torch.Tensor):
        held = torch.full((batch,), held, device="cpu")
    held = held if held.ndim else held.expand(batch)
    check_shape("cache_seqlens", held, (batch,))
    rest = rotary_cos, rotary_sin, cache_leftpad, block_table, bool(rotary_interleaved)
    step = _with_cache.Arguments(q, k_cache, v_cache, held, k, v, *rest)
    # As in flash-attn, this function has no gradient.
    with torch.no_grad():
        if needs_operator(*step):
            out, lse = _with_cache.attend_traced(step, scores)
        else:
            out, lse = _with_cache.attend(step, scores, return_softmax_lse)
    return (out, lse) if return_softmax_lse else out


def _unpacked(name: str, packed: torch.Tensor, *outer: str, parts: int) -> tuple[torch.Tensor, ...]:
    check_array(name, packed, *outer, str(parts), "heads", "dim")
    check_shape(name, packed, (*packed.shape[:-3], parts, *packed.shape[-2:]))
    return tuple(packed.unbind(-3))


def _check_padded(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        check_array(name, tensor, "batch", "tokens", "heads", "dim")


def _check_table(block_table: torch.Tensor | None, batch: int) -> None:
    check_array("block_table", block_table, "batch", "pages")
    if block_table is not None:
        check_shape("block_table", block_table, (batch, block_table.shape[1]))
