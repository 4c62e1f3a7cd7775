"""PyTorch's rules for the shapes and types of attention's arguments."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from ._arrays import AnyArray, is_on_gpu, is_torch, library_of
from ._native import MAX_HEADS


class Rows(NamedTuple):
    """Arrays of shape `[batch, heads, tokens, dim]`, and the shape that the caller's result has."""

    q: AnyArray
    k: AnyArray
    v: AnyArray
    out_shape: tuple[int, ...]

    def like_scores(self, name: str, mask: AnyArray) -> AnyArray:
        """A mask or a bias, if there is one, as `[batch, heads, tokens, keys]`."""
        if mask is None:
            return None
        library, scores = library_of(name, mask), (*self.out_shape[:-1], self.k.shape[2])
        if _common_shape([mask.shape, scores]) != scores:
            raise ValueError(
                f"{name} has shape {list(mask.shape)}, but must broadcast to {list(scores)}"
            )
        return library.broadcast_to(mask, scores).reshape(*self.q.shape[:3], scores[-1])


def as_rows(q: AnyArray, k: AnyArray, v: AnyArray, enable_gqa: bool) -> Rows:
    """Checks the arguments of `scaled_dot_product_attention`, and gives each four axes."""
    library = library_of("query", q)
    library_of("key", k)
    library_of("value", v)
    q, k, v = in_one_type(library, q, k, v)
    return _broadcast(library, q, k, v, enable_gqa)


def in_one_type(
    library: ModuleType, q: AnyArray, k: AnyArray, v: AnyArray
) -> tuple[AnyArray, AnyArray, AnyArray]:
    device = "cuda" if is_on_gpu(q) else "cpu"
    if is_torch(library) and library.is_autocast_enabled(device):
        dtype = library.get_autocast_dtype(device)
        q, k, v = (x if x.dtype == library.float64 else x.to(dtype) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"query is {q.dtype}, key {k.dtype} and value {v.dtype}, but all must have one type"
        )
    return q, k, v


def _broadcast(
    library: ModuleType, q: AnyArray, k: AnyArray, v: AnyArray, enable_gqa: bool
) -> Rows:
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise _misfit(q, k, v, "each must end in [tokens, dim]")
    if q.shape[-1] != k.shape[-1]:
        raise _misfit(q, k, v, "query and key must have the same last axis")
    if k.shape[-2] != v.shape[-2]:
        raise _misfit(q, k, v, "key and value must have the same number of tokens")
    q_heads, k_heads, v_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    batch = _common_shape([x.shape[:-3] for x in (q, k, v)])
    if batch is None:
        raise _misfit(q, k, v, "their batch axes must broadcast")
    if enable_gqa and k_heads and v_heads:
        if q_heads % k_heads or q_heads % v_heads:
            raise _misfit(q, k, v, "the heads of key and of value must divide those of query")
    elif heads := _common_shape([(q_heads,), (k_heads,), (v_heads,)]):
        q_heads = heads[0]
    else:
        raise _misfit(q, k, v, "their heads must broadcast unless enable_gqa is set")

    outer = (*batch, q_heads) if max(q.ndim, k.ndim, v.ndim) > 2 else ()
    rows = math.prod(batch)
    kv_heads = k_heads if k_heads == v_heads else math.lcm(int(k_heads), int(v_heads))
    if q_heads > MAX_HEADS * kv_heads:
        kv_heads = q_heads

    def spread(x: AnyArray, heads: int) -> AnyArray:
        """Repeats each head until there are `heads`. Reshaping copies only where it must."""
        own, inner = x.shape[-3] if x.ndim > 2 else 1, tuple(x.shape[-2:])
        if x.ndim == 4 and x.shape[0] == rows and own == heads and q_heads <= MAX_HEADS:
            return x
        x = library.broadcast_to(x[..., None, :, :], (*batch, own, heads // max(own, 1), *inner))
        if q_heads > MAX_HEADS:
            # What a three-axis call has there is often a batch: each KV head becomes a row.
            return x.reshape(rows * kv_heads, heads // kv_heads, *inner)
        return x.reshape(rows, heads, *inner)

    out_shape = (*outer, q.shape[-2], v.shape[-1])
    return Rows(spread(q, q_heads), spread(k, kv_heads), spread(v, kv_heads), out_shape)


def _common_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    common = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis, size in enumerate(shape, len(common) - len(shape)):
            if common[axis] == 1:
                common[axis] = size
            elif size != 1 and size != common[axis]:
                return None
    return tuple(common)


def _misfit(q: AnyArray, k: AnyArray, v: AnyArray, rule: str) -> ValueError:
    return ValueError(
        f"query has shape {list(q.shape)}, key {list(k.shape)} and value {list(v.shape)}, "
        f"but {rule}"
    )
