"""PyTorch's `scaled_dot_product_attention`."""

import functools
import sys
from os import PathLike

from . import _native
from ._arrays import AnyArray, Array, Number, SupportsDLPack, library_of, strides
from ._broadcast import Rows, as_rows
from ._call import Keywords
from ._checks import check_no_dropout, check_shape
from ._dispatch import attend_rows, is_left_alone
from ._jagged import attend_jagged
from ._plan import Plan
from ._sharded import attend_sharded, is_sharded


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: SupportsDLPack | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Number | None = None,
    enable_gqa: bool = False,
) -> Array:
    """Attention with the arguments and meaning of `torch.nn.functional`'s, and its gradients.

    Args:
        query: `[..., q_heads, tokens, head_dim]` in float32, float16 or bfloat16.
        key: `[..., kv_heads, keys, head_dim]`. Axes before the last two broadcast. All three may
            instead be jagged tensors of `[batch, heads, tokens, dim]`, with ragged tokens, or
            DTensors that are sharded by batch or by head.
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
    is_like_query = attn_mask is None or type(attn_mask) is type(query)
    if dropout_p == 0 and is_like_query and is_left_alone(query, key, value, attn_mask):
        call: Keywords = {"may_decline": True, "enable_gqa": enable_gqa or False}
        if attn_mask is not None or is_causal or scale is not None:
            call["attn_mask"], call["scale"] = attn_mask, scale
            call["causal_offset"] = 0 if is_causal else None
        if state := _native.attend(None, query, key, value, call):
            result = state[0]
            return result

    check_no_dropout("dropout_p", dropout_p)
    attend = attend_jagged if getattr(query, "is_nested", False) else _attend_broadcast
    if is_sharded(query):
        attend = functools.partial(attend_sharded, _attend_broadcast)
    result = attend(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    return result


def _attend_broadcast(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    attn_mask: AnyArray,
    is_causal: bool,
    scale: Number | None,
    enable_gqa: bool,
) -> AnyArray:
    q, k, v, out_shape = rows = as_rows(query, key, value, enable_gqa)
    causal_offset, mask = _causal_offset_and_mask(rows, attn_mask, is_causal)
    # As in PyTorch, the result's axes lie in memory in the query's order, which `view` relies on.
    token_major = bool(q.shape[2] > 1 and 0 < (steps := strides(q))[1] < steps[2])
    call = {"causal_offset": causal_offset, "scale": scale, "attn_mask": mask}
    out, _ = attend_rows(q, k, v, call | {"token_major": token_major})
    out = out.swapaxes(1, 2) if token_major else out
    return out if out.shape == out_shape else out.reshape(out_shape)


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
    q, k, v, out_shape = rows
    causal_offset, dense = _causal_offset_and_mask(rows, attn_mask, is_causal)
    (batch, heads, tokens, _), keys = q.shape, k.shape[2]
    wanted: AnyArray = expected
    if wanted is not None:
        check_shape("expected", wanted, out_shape)
        wanted = _packed(wanted.reshape(batch, heads, tokens, out_shape[-1]))
    mask = bias = None
    if dense is not None:
        is_bool = dense.dtype == library_of("attn_mask", dense).bool
        dense = _packed(dense if strides(dense)[1] else dense[:, :1])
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
