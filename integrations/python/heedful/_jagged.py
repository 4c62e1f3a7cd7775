"""PyTorch's jagged tensors, which are a ragged batch already."""

from ._arrays import AnyArray, Number, library_of
from ._broadcast import in_one_type
from ._call import Layout, Rules
from ._plan import Plan


def attend_jagged(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    attn_mask: AnyArray,
    is_causal: bool,
    scale: Number | None,
    enable_gqa: bool,
) -> AnyArray:
    """`scaled_dot_product_attention` on `[batch, heads, tokens, dim]` with ragged tokens."""
    import torch

    if attn_mask is not None:
        raise NotImplementedError("attn_mask is given, but jagged tensors take only is_causal")
    q, k, v = _packed("query", query), _packed("key", key), _packed("value", value)
    q, k, v = in_one_type(library_of("query", q), q, k, v)
    if q.shape[1] != k.shape[1] and not enable_gqa:
        raise ValueError(f"query has {q.shape[1]} heads and key {k.shape[1]}: set enable_gqa")
    starts, key_starts = query.offsets(), key.offsets()
    # Tensors that share their offsets share the symbol for their ragged size.
    if key.shape[-2] != value.shape[-2] and not torch.equal(key_starts, value.offsets()):
        raise ValueError("key and value are jagged, but their sequences differ in length")

    lengths = key_starts.diff()
    layout = Layout(starts, lengths, q_offsets=torch.zeros_like(lengths), cu_seqlens_k=key_starts)
    out = Plan._fixed(Rules(causal=bool(is_causal)), layout).run(q, k, v, scale=scale)
    if query.ndim == 3:
        return torch.nested.nested_tensor_from_jagged(out[:, 0], starts)
    return torch.nested.nested_tensor_from_jagged(out, starts).transpose(1, 2)


def _packed(name: str, tensor: AnyArray) -> AnyArray:
    """Its values, as `[tokens, heads, dim]`."""
    import torch

    if getattr(tensor, "layout", None) != torch.jagged:
        raise TypeError(f"with nested tensors, {name} must be one with layout=torch.jagged")
    if tensor.ndim not in (3, 4) or tensor._ragged_idx != tensor.ndim - 2:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must be [batch, heads, ragged tokens, dim]"
        )
    if tensor.lengths() is not None:
        raise NotImplementedError(f"{name} is a jagged tensor with holes: pack it first")
    values = tensor.values()
    return values[:, None] if tensor.ndim == 3 else values.transpose(0, 1)
