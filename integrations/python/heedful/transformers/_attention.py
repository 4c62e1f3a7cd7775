"""The function that transformers' attention layers call."""

import sys
import warnings
from typing import Any

import torch

from .. import _native
from .._arrays import check_array
from .._broadcast import as_rows
from .._call import Keywords, with_one_bias
from .._checks import check_no_dropout
from .._dispatch import attend_rows, is_left_alone
from . import _documents, _minimax, _paged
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
    if others.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn('output_attentions needs attn_implementation="eager"', stacklevel=2)
    layer, has_mask = type(module).__name__, attention_mask is not None
    call: Keywords = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if "heedful_pages" in others:
        out = _paged.attend_step(layer, query, key, value, others, call)
        unserved = {
            "position_bias": position_bias,
            "indices": indices,
            "block_indices": block_indices,
        }
        refuse_unknown(layer, others | unserved | {"attention_mask": attention_mask}, has_mask)
        return out, None

    shape = batch, tokens, keys = max(len(query), len(key)), query.shape[2], key.shape[2]
    is_causal = not has_mask and key_counts is None and tokens > 1 and _is_causal(module, is_causal)
    documents = _packed_documents(others, shape, is_causal)
    refuse_unknown(layer, others, has_mask)
    attn_mask, key_ranges = attention_mask, None
    if attention_mask is not None:
        fits = attention_mask.shape == (batch, 1, tokens, keys)
        if isinstance(attention_mask, StepMask) and not fits:
            attn_mask = attention_mask + 0
        elif isinstance(attention_mask, StepMask) and not torch.compiler.is_compiling():
            attn_mask, key_ranges = attention_mask.parts()
        elif fits and (parts := exported_parts(attention_mask)) is not None:
            attn_mask, key_ranges = parts
    elif key_counts is not None:
        key_ranges, attn_mask = _minimax.causal_keys(key_counts, tokens, keys)
    elif block_indices is not None:
        raise NotImplementedError(
            f"{layer} passes block_indices but no mask, so its padding is unknown: "
            'use attn_implementation="eager"'
        )
    elif is_causal and documents is None:
        call["causal_offset"] = 0

    call["attn_mask"], call["bias"], call["token_major"] = attn_mask, position_bias, True
    call["key_ranges"] = _documents.inside(key_ranges, documents)
    if indices is not None or block_indices is not None:
        call["key_indices"], call["index_block"] = _key_lists(module, indices, block_indices)
    if is_left_alone(query, key, value, attn_mask, position_bias, s_aux):
        state = _native.attend(None, query, key, value, with_one_bias(call) | {"may_decline": True})
        if state is not None:
            return state[0], None

    rows = as_rows(query, key, value, enable_gqa=True)
    is_ready = attn_mask is None or attn_mask.shape == (batch, 1, 1, keys)
    if not is_ready and not isinstance(attn_mask, StepMask):
        call["attn_mask"] = rows.like_scores("attention_mask", attn_mask)
    call["bias"] = rows.like_scores("position_bias", position_bias)
    return attend_rows(rows.q, rows.k, rows.v, call)[0], None


def _packed_documents(
    keywords: Keywords, shape: tuple[int, int, int], causal: bool
) -> torch.Tensor | None:
    """The keys of each token's own document, if there are any. It takes the keywords it uses."""
    starts, key_starts = keywords.pop("cu_seq_lens_q", None), keywords.pop("cu_seq_lens_k", None)
    ids = keywords.pop("seq_idx", None)
    if starts is not None:
        return _documents.from_bounds(
            starts, starts if key_starts is None else key_starts, shape, causal
        )
    if key_starts is not None or (ids is not None and shape[1] != shape[2]):
        raise NotImplementedError("seq_idx with a cache, and cu_seq_lens_k, need cu_seq_lens_q too")
    return None if ids is None else _documents.from_ids(ids, causal)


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
