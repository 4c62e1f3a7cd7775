"""The fused operator under `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` in inference.

It never calls `scaled_dot_product_attention`. Turning it off would slow small inputs and change
what padding tokens hold, so the switch stands in for it too.
"""

import functools
from typing import Any

import torch
from torch.nn.functional import linear

from . import _native
from ._arrays import unrepeated
from ._call import Layout, Rules

_OPERATOR = "_native_multi_head_attention"
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_KEY_PADDING = 1
# Its place among the arguments. The dispatcher leaves out the last ones if they are the defaults.
_NEED_WEIGHTS = 10


def override() -> torch.library.Library:
    """PyTorch calls Heedful for as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("CPU", "NestedTensorCPU"):
        own = torch.library.get_kernel(f"aten::{_OPERATOR}", key)
        library.impl(_OPERATOR, functools.partial(_kernel, own), key, with_keyset=True)
    return library


def _kernel(own: Any, keys: Any, *arguments: Any) -> Any:
    out, reason = None, "need_weights asks for the attention weights"
    # That is the layer's default, so it is passed back with the least delay.
    if len(arguments) > _NEED_WEIGHTS and not arguments[_NEED_WEIGHTS]:
        try:
            out = _attend(*arguments)
        except (NotImplementedError, TypeError, ValueError) as refusal:
            reason = str(refusal)
    _native.count_call(reason if out is None else None)
    return own.call_boxed(keys, *arguments) if out is None else (out, None)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    width: int,
    heads: int,
    qkv_weight: torch.Tensor,
    qkv_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: torch.Tensor | None,
    need_weights: bool,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> torch.Tensor:
    if query.dtype not in _FLOATS:
        raise NotImplementedError("query is not float32, float16 or bfloat16")
    is_usual = query is key is value and query.dim() == 3 and width <= heads * _native.MAX_HEAD_DIM
    if not is_usual or not query.numel() or (query.is_nested and mask is not None):
        raise NotImplementedError("it is not multi-head attention's usual call")

    state: Any
    if query.is_nested:
        query = query.contiguous()
        sizes = query._nested_tensor_size()
        starts = torch.nn.functional.pad(sizes[:, 0].cumsum(0), (1, 0))
        qkv = linear(query.values().view(-1, width), qkv_weight, qkv_bias)
        q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
        plan = _native.Plan(Rules(), Layout(starts, sizes[:, 0]), None, False)
        state = _native.attend(plan, q, k, v, {})
        out = linear(state[0].flatten(1), out_weight, out_bias).flatten()
        strides, offsets = query._nested_tensor_strides(), query._nested_tensor_storage_offsets()
        return torch._nested_view_from_buffer(out, sizes, strides, offsets)

    if mask is not None:
        # Whatever is not zero hides a key.
        mask = unrepeated(mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    # On a few tokens, `unflatten` and `chunk` would take as long as the attention.
    batch, tokens, _ = query.shape
    qkv = linear(query, qkv_weight, qkv_bias).view(batch, tokens, 3 * heads, -1)
    q, k, v = qkv.transpose(1, 2).split_with_sizes((heads, heads, heads), 1)
    state = _native.attend(None, q, k, v, {"token_major": True, "mask": mask})
    return linear(state[0].flatten(2), out_weight, out_bias)
