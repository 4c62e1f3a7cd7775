"""The function that transformers' attention layers call."""

import sys
import warnings
from typing import Any

import torch

from .. import _direct
from .._arrays import check_array
from .._broadcast import as_rows
from .._call import RowsCall
from .._checks import check_no_dropout
from .._tracing import needs_operator, operators
from . import _minimax
from ._keywords import refuse_unknown
from ._mask import StepMask, exported_parts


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
    indices: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    key_counts: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[batch, heads, tokens, dim]`; gives `[batch, tokens, heads, dim]` and no weights."""
    check_no_dropout("dropout", dropout)
    check_array("s_aux", s_aux)
    refuse_unknown(type(module).__name__, others, has_mask=attention_mask is not None)
    if others.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn('output_attentions needs attn_implementation="eager"', stacklevel=2)
    rows = as_rows(query, key, value, enable_gqa=True)
    (batch, _, tokens, _), keys = rows.q.shape, rows.k.shape[2]

    attn_mask = key_ranges = causal_offset = None
    if attention_mask is not None:
        fits = attention_mask.shape == (batch, 1, tokens, keys)
        if isinstance(attention_mask, StepMask):
            attn_mask = attention_mask if fits else rows.like_scores("mask", attention_mask + 0)
        elif fits and (parts := exported_parts(attention_mask)) is not None:
            attn_mask, key_ranges = parts
        else:
            attn_mask = rows.like_scores("attention_mask", attention_mask)
    elif key_counts is not None:
        key_ranges, attn_mask = _minimax.causal_keys(key_counts, tokens, keys)
    elif block_indices is not None:
        raise NotImplementedError(
            f"{type(module).__name__} passes block_indices but no mask, so its padding is unknown: "
            'use attn_implementation="eager"'
        )
    elif tokens > 1 and _is_causal(module, is_causal):
        causal_offset = 0

    bias = rows.like_scores("position_bias", position_bias)
    lists = _key_lists(module, indices, block_indices)
    options = attn_mask, bias, key_ranges, softcap, s_aux, *lists
    call = RowsCall(rows.q, rows.k, rows.v, True, causal_offset, scaling, *options)
    if not torch.compiler.is_compiling() and isinstance(attn_mask, StepMask):
        attn_mask, key_ranges = attn_mask.parts()
        call = call._replace(attn_mask=attn_mask, key_ranges=key_ranges)
    if needs_operator(torch, call):
        return operators(torch).attend_rows(*call), None
    return _direct.attend_rows(torch, call), None


def _key_lists(
    module: torch.nn.Module, indices: torch.Tensor | None, block_indices: torch.Tensor | None
) -> tuple[torch.Tensor | None, int]:
    """`[batch, kv_heads or 1, tokens, entries]`, and the keys that an entry names."""
    if block_indices is not None:
        if indices is not None:
            raise NotImplementedError("indices and block_indices are both given")
        check_array("block_indices", block_indices, "batch", "kv_heads", "tokens", "entries")
        return block_indices, module.config.index_block_size
    if indices is not None and indices.ndim == 3:
        indices = indices[:, None]
    check_array("indices", indices, "batch", "kv_heads", "tokens", "entries")
    return indices, 1


def _is_causal(module: torch.nn.Module, is_causal: bool | None) -> bool:
    """With no mask at all the layer says, as it does for PyTorch's kernel."""
    if _is_for_eager_only(type(module).__module__):
        return False
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_for_eager_only(file: str) -> bool:
    """Whether a file's models claim no other attention than eager, which masks nothing by itself.

    Nothing else reads the `is_causal` of their layers, and some have it wrong.
    """
    claims = ("_supports_sdpa", "_supports_flash_attn", "_supports_attention_backend")
    if file not in _EAGER_ONLY:
        values = vars(sys.modules[file]).values() if file in sys.modules else ()
        classes = [x for x in values if isinstance(x, type) and x.__module__ == file]
        models = [model for model in classes if hasattr(model, claims[0])]
        supported = any(getattr(model, claim, False) for model in models for claim in claims)
        _EAGER_ONLY[file] = bool(models) and not supported
    return _EAGER_ONLY[file]


_EAGER_ONLY: dict[str, bool] = {}
