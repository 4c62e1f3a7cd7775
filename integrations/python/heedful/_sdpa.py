"""PyTorch's `scaled_dot_product_attention`."""

import functools
from os import PathLike

from . import _native
from ._arrays import AnyArray, Array, SupportsDLPack, empty, for_inference, library_of, strides
from ._broadcast import as_rows
from ._call import Call, Placed, Rules
from ._plan import Plan, check_expected
from ._threads import runtime_for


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
        key: `[..., kv_heads, keys, head_dim]`. Axes before the last two broadcast.
        value: `[..., kv_heads, keys, v_head_dim]`.
        attn_mask: Broadcasts to `[..., q_heads, tokens, keys]`. A false bool hides a key; a float
            is added to the score. A query that sees no key gives zeros.
        dropout_p: Must be 0.
        is_causal: Query `i` sees keys 0 to `i`, however many keys there are. For new tokens after
            a cached prefix, use a `Plan`.
        scale: The factor on `query . key`. The default is `1 / sqrt(head_dim)`.
        enable_gqa: Lets `q_heads` be a multiple of `kv_heads`.

    Returns:
        `[..., q_heads, tokens, v_head_dim]`, of `query`'s library and type.
    """
    check_no_dropout("dropout_p", dropout_p)
    q, k, v, mask, bias, out_shape = as_rows(query, key, value, attn_mask, enable_gqa)
    library = library_of("query", q)
    batch, heads, tokens, _ = q.shape
    dim = out_shape[-1]
    # As in PyTorch, the result's axes lie in memory in the query's order, which `view` relies on.
    if tokens > 1 and 0 < (q_strides := strides(library, q))[1] < q_strides[2]:
        out = empty(library, q, batch, tokens, heads, dim).swapaxes(1, 2)
    else:
        out = empty(library, q, batch, heads, tokens, dim)
    if 0 not in out_shape:
        plan = whole_rows(batch, tokens, k.shape[2], bool(is_causal))
        plan.run(runtime_for(library), Call(q, k, v, True, scale, mask, bias), out, None)
    result: Array = out if out_shape == (batch, heads, tokens, dim) else out.reshape(out_shape)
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
    q, k, v, mask, bias, out_shape = as_rows(query, key, value, attn_mask, enable_gqa)
    (batch, heads, tokens, _), keys = q.shape, k.shape[2]
    wanted = None
    if expected is not None:
        wanted = for_inference("expected", expected)
        check_expected(wanted, out_shape)
        wanted = _packed(wanted.reshape(batch, heads, tokens, out_shape[-1]))
    starts = [row * tokens for row in range(batch + 1)]
    plan = Plan(starts, [keys] * batch, causal=bool(is_causal), q_offsets=[0] * batch)
    mask, bias = (None if x is None else _packed(_unrepeated_heads(x)) for x in (mask, bias))
    plan.save_case(
        path, _packed(q), _packed(k), _packed(v), expected=wanted, scale=scale, mask=mask, bias=bias
    )


def check_no_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise ValueError(f"{name} is {probability}, but must be 0: Heedful is for inference")


@functools.lru_cache(maxsize=16)
def whole_rows(batch: int, tokens: int, keys: int, causal: bool) -> _native.Plan:
    """The plan in which each row is one sequence. A model's layers find it here in turn."""
    rows = [Placed(row, 0, tokens, 0, keys, 0, 0) for row in range(batch)]
    return _native.Plan.padded(Rules(causal), rows)


def _packed(rows: AnyArray) -> AnyArray:
    batch, heads, tokens, dim = rows.shape
    return rows.swapaxes(1, 2).reshape(batch * tokens, heads, dim)


def _unrepeated_heads(mask: AnyArray) -> AnyArray:
    return mask if strides(library_of("attn_mask", mask), mask)[1] else mask[:, :1]
