"""PyTorch's `scaled_dot_product_attention`."""

import sys
from os import PathLike

from . import _direct
from ._arrays import AnyArray, Array, SupportsDLPack, check_array, library_of, strides
from ._broadcast import Rows, as_rows
from ._call import RowsCall
from ._checks import check_no_dropout, check_shape
from ._jagged import attend_jagged
from ._plain import plain_attention
from ._plan import Plan
from ._tracing import for_operator, needs_operator, operators


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: SupportsDLPack | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """Attention with the arguments and meaning of `torch.nn.functional`'s, for inference.

    Args:
        query: `[..., q_heads, tokens, head_dim]` in float32, float16 or bfloat16.
        key: `[..., kv_heads, keys, head_dim]`. Axes before the last two broadcast. All three may
            instead be jagged tensors of `[batch, heads, tokens, dim]`, with ragged tokens.
        value: `[..., kv_heads, keys, v_head_dim]`.
        attn_mask: Broadcasts to `[..., q_heads, tokens, keys]`. A false bool hides a key; a float
            is added to the score. A query that sees no key gives zeros. PyTorch's
            `causal_upper_left` and `causal_lower_right` need no mask in memory.
        dropout_p: Must be 0.
        is_causal: Query `i` sees keys 0 to `i`, however many keys there are. For new tokens after
            a cached prefix, use a `Plan`.
        scale: The factor on `query . key`. The default is `1 / sqrt(head_dim)`.
        enable_gqa: Lets `q_heads` be a multiple of `kv_heads`.

    Returns:
        `[..., q_heads, tokens, v_head_dim]`, of `query`'s library and type.
    """
    result: Array
    torch = sys.modules.get("torch")
    if dropout_p == 0 and torch is not None and not torch.compiler.is_dynamo_compiling():
        result = plain_attention(torch)(query, key, value, attn_mask, is_causal, scale, enable_gqa)
        if result is not None:
            return result
    check_no_dropout("dropout_p", dropout_p)
    if getattr(query, "is_nested", False):
        result = attend_jagged(query, key, value, attn_mask, is_causal, scale, enable_gqa)
        return result
    rows = as_rows(query, key, value, enable_gqa)
    library, q, k, v, out_shape = rows
    causal_offset, mask = _causal_offset_and_mask(rows, attn_mask, is_causal)
    # As in PyTorch, the result's axes lie in memory in the query's order, which `view` relies on.
    token_major = bool(q.shape[2] > 1 and 0 < (steps := strides(library, q))[1] < steps[2])
    call = RowsCall(q, k, v, token_major, causal_offset, scale, mask)
    if needs_operator(library, (q, k, v, mask)):
        out = operators(library).attend_rows(*for_operator(library, call))
    else:
        out = _direct.attend_rows(library, call)
    out = out.swapaxes(1, 2) if token_major else out
    result = out if out.shape == out_shape else out.reshape(out_shape)
    return result


def save_case(
    path: str | PathLike[str],
    query: Array,
    key: Array,
    value: Array,
    attn_mask: SupportsDLPack | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    expected: Array | None = None,
) -> None:
    """Writes a `scaled_dot_product_attention` call to a case file, which `heedful run` replays.

    With `expected`, the result that the call should have, `heedful run` checks it too.
    `Plan.save_case` does the same for ragged batches and paged caches.
    """
    check_no_dropout("dropout_p", dropout_p)
    rows = as_rows(query, key, value, enable_gqa)
    _, q, k, v, out_shape = rows
    causal_offset, dense = _causal_offset_and_mask(rows, attn_mask, is_causal)
    (batch, heads, tokens, _), keys = q.shape, k.shape[2]
    wanted: AnyArray = expected
    if wanted is not None:
        check_array("expected", wanted)
        check_shape("expected", wanted, out_shape)
        wanted = _packed(wanted.reshape(batch, heads, tokens, out_shape[-1]))
    mask = bias = None
    if dense is not None:
        is_bool = dense.dtype == library_of("attn_mask", dense).bool
        dense = _packed(_unrepeated_heads(dense))
        mask, bias = (dense, None) if is_bool else (None, dense)
    starts, offsets = [row * tokens for row in range(batch + 1)], [causal_offset or 0] * batch
    plan = Plan(starts, [keys] * batch, causal=causal_offset is not None, q_offsets=offsets)
    plan.save_case(
        path, _packed(q), _packed(k), _packed(v), expected=wanted, scale=scale, mask=mask, bias=bias
    )


def _causal_offset_and_mask(
    rows: Rows, attn_mask: AnyArray, is_causal: bool
) -> tuple[int | None, AnyArray]:
    """If causal, the last key that the first query sees; and the mask that is left to read."""
    if attn_mask is None:
        return 0 if is_causal else None, None
    biases = sys.modules.get("torch.nn.attention.bias")
    if biases is None or not isinstance(attn_mask, biases.CausalBias):
        return 0 if is_causal else None, rows.like_scores("attn_mask", attn_mask)

    # A CausalBias is only two lengths and a corner. Its storage is never initialised.
    tokens, keys = rows.q.shape[2], rows.k.shape[2]
    if is_causal:
        raise ValueError("attn_mask is a CausalBias and is_causal is set, but only one may be")
    if (attn_mask.seq_len_q, attn_mask.seq_len_kv) != (tokens, keys):
        raise ValueError(
            f"attn_mask is a CausalBias for {attn_mask.seq_len_q} queries and "
            f"{attn_mask.seq_len_kv} keys, but there are {tokens} and {keys}"
        )
    return keys - tokens if attn_mask.variant == biases.CausalVariant.LOWER_RIGHT else 0, None


def _packed(rows: AnyArray) -> AnyArray:
    batch, heads, tokens, dim = rows.shape
    return rows.swapaxes(1, 2).reshape(batch * tokens, heads, dim)


def _unrepeated_heads(mask: AnyArray) -> AnyArray:
    return mask if strides(library_of("attn_mask", mask), mask)[1] else mask[:, :1]
