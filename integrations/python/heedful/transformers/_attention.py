"""The function that transformers' attention layers call."""

from typing import Any

import torch

from .. import _native
from .._arrays import as_float32, empty
from .._broadcast import as_rows
from .._call import Call
from .._sdpa import check_no_dropout, whole_rows
from .._threads import runtime_for
from ._mask import StepMask

# Arguments of a few models that change the result, and that Heedful has no form for.
_UNSUPPORTED = ("sinks", "head_mask")


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[batch, heads, tokens, dim]`; gives `[batch, tokens, heads, dim]` and no weights."""
    check_no_dropout("dropout", dropout)
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(
                f"{type(module).__name__} passes {name}, which Heedful cannot honour: "
                'use attn_implementation="eager"'
            )

    plan, dense = _plan_or_dense(attention_mask, query, key, position_bias is not None)
    q, k, v, mask, bias, _ = as_rows(query, key, value, dense, enable_gqa=True)
    if position_bias is not None:
        position_bias = as_rows(query, key, value, position_bias, enable_gqa=True).bias
        bias = position_bias if bias is None else bias + position_bias

    batch, heads, tokens, _ = q.shape
    if plan is None:
        # With no mask at all the layer says whether it is causal, as it does for PyTorch's kernel.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        plan = whole_rows(batch, tokens, k.shape[2], bool(causal) and dense is None and tokens > 1)
    out = empty(torch, q, batch, tokens, heads, v.shape[3])
    call = Call(q, k, v, True, scaling, mask, bias, softcap, as_float32("s_aux", s_aux))
    plan.run(runtime_for(torch), call, out.transpose(1, 2), None)
    return out, None


def _plan_or_dense(
    mask: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor, has_bias: bool
) -> tuple[_native.Plan | None, torch.Tensor | None]:
    """The mask's plan if it fits this layer, and the part of the mask that a plan cannot hold."""
    if not isinstance(mask, StepMask):
        return None, mask
    if mask.materialised is not None:
        return None, mask.materialised
    fits = mask.shape == (query.shape[0], 1, query.shape[2], key.shape[2])
    # Kernels index a bias from each sequence's first key, which padding on the left would shift.
    if mask.plan is None or has_bias or not fits:
        return None, mask.visible
    return mask.plan, mask.real_keys
