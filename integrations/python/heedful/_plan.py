"""Ragged batches and the paged KV cache: plan once a step, run once a layer."""

from __future__ import annotations

import math
import operator
import sys
from os import PathLike
from typing import TYPE_CHECKING, Literal, TypedDict

from . import _native
from ._arrays import (
    AnyArray,
    Array,
    Indices,
    SupportsDLPack,
    Table,
    as_float32,
    check_rank,
    empty,
    for_inference,
    library_of,
)
from ._call import Call, Rules
from ._threads import runtime_for

if TYPE_CHECKING:
    from typing_extensions import Unpack

KvLayout = Literal["NHD", "HND"]


class Options(TypedDict, total=False):
    """A layer's optional inputs: see `Plan.run`."""

    scale: float | None
    softcap: float | None
    sinks: SupportsDLPack | None
    alibi_slopes: SupportsDLPack | None
    mask: SupportsDLPack | None
    bias: SupportsDLPack | None
    k_scale: float
    v_scale: float


class Plan:
    """One step's sequences and the keys that their queries see. It serves every layer.

    Sequence `s` has the tokens of `q` from `query_start_loc[s]` to `query_start_loc[s + 1]`, and
    `seq_lens[s]` keys, the new ones included. Keys lie in the pages `block_table[s]`, or without a
    table are packed end to end. These are vLLM's arrays; lists will do too. They are copied, and
    checked against heads and page size by the first run.

    A sequence's first key has position `k_offsets[s]`, or 0. Its first query has position
    `q_offsets[s]`; by default its last query stands at its last key. A key is visible if every
    rule that is set holds:

    Args:
        causal: It is not after the query.
        sliding_window: It is one of this many keys that end with the query's own, as in
            transformers and vLLM. This means `causal` with `window_left=sliding_window - 1`.
        window_left: It is at most this many positions before the query, as in FlashAttention.
        window_right: It is at most this many positions after the query.
        chunk: It is in the query's chunk of this many positions, as in Llama 4.
        kv_layout: Caches are `[pages, page_size, kv_heads, dim]` for "NHD", and
            `[pages, kv_heads, page_size, dim]` for "HND".
    """

    def __init__(
        self,
        query_start_loc: Indices,
        seq_lens: Indices,
        block_table: Table | None = None,
        *,
        causal: bool = False,
        sliding_window: int | None = None,
        window_left: int | None = None,
        window_right: int | None = None,
        chunk: int | None = None,
        q_offsets: Indices | None = None,
        k_offsets: Indices | None = None,
        kv_layout: KvLayout = "NHD",
    ) -> None:
        _check_count("sliding_window", sliding_window, least=1)
        _check_count("window_left", window_left, least=0)
        _check_count("window_right", window_right, least=0)
        _check_count("chunk", chunk, least=1)
        if sliding_window is not None:
            if window_left is not None:
                raise ValueError(
                    "sliding_window and window_left are both given, but only one may be"
                )
            causal, window_left = True, sliding_window - 1
        self._heads_first = _is_head_major(kv_layout)
        if block_table is None and self._heads_first:
            raise ValueError("kv_layout is 'HND', but there is no block_table, and so no cache")
        self._kv_axes = ("keys", "kv_heads", "dim") if block_table is None else _AXES[kv_layout]
        rules = Rules(causal, window_left, window_right, chunk)
        self._native = _native.Plan.packed(
            rules, query_start_loc, seq_lens, block_table, q_offsets, k_offsets
        )
        self._tokens = self._native.tokens

    def run(
        self, q: Array, k: Array, v: Array, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Array:
        """Computes one layer's attention, as `[tokens, q_heads, v_head_dim]` in `q`'s type.

        Args:
            q: `[tokens, q_heads, head_dim]` in float32, float16 or bfloat16. Tokens after the last
                sequence give zeros.
            k: The cache, or `[keys, kv_heads, head_dim]`. It may also be an 8-bit float.
            v: Like `k`, with a head size of its own.
            out: Where to write the result, in place of a new array.
            scale: The factor on `q . k`. The default is `1 / sqrt(head_dim)`.
            softcap: Replaces each score by `softcap * tanh(score / softcap)`.
            sinks: `[q_heads]`: logits that take probability but have no value.
            alibi_slopes: `[q_heads]`: each score loses its slope times the distance to the key.
            mask: `[tokens, q_heads or 1, keys]` in bool, where false hides a key. Keys count from
                each sequence's first.
            bias: Shaped like `mask`, and added to the scores.
            k_scale: The factor that K is multiplied by as it is read.
            v_scale: The same for V.
        """
        result: Array = self._run(self._call(q, k, v, **options), out, None)
        return result

    def run_with_lse(
        self, q: Array, k: Array, v: Array, *, out: Array | None = None, **options: Unpack[Options]
    ) -> tuple[Array, Array]:
        """Like `run`, and also gives what `merge_states` needs.

        That is the natural log of each softmax denominator, `[tokens, q_heads]` in float32.
        """
        call, library = self._call(q, k, v, **options), library_of("q", q)
        lse = library.full(call.q.shape[:2], -math.inf, dtype=library.float32, device="cpu")
        return self._run(call, out, lse), lse

    def save_case(
        self,
        path: str | PathLike[str],
        q: Array,
        k: Array,
        v: Array,
        *,
        expected: Array | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Writes what `run` would be given to a case file, which `heedful run` replays.

        With `expected`, the result that the call should have, `heedful run` checks it too.
        """
        call = self._call(q, k, v, **options)
        if expected is not None:
            expected = for_inference("expected", expected)
            check_expected(expected, _out_shape(call))
        # A case file has no padding, and does not broadcast along tokens.
        tokens, library = call.q.shape[0], library_of("q", q)

        def unpadded(array: AnyArray | None) -> AnyArray | None:
            if array is None:
                return None
            return library.broadcast_to(array, (tokens, *array.shape[1:]))[: self._tokens]

        call = call._replace(q=unpadded(call.q), mask=unpadded(call.mask), bias=unpadded(call.bias))
        self._native.save_case(path, call, as_float32("expected", unpadded(expected)))

    def _call(
        self,
        q: AnyArray,
        k: AnyArray,
        v: AnyArray,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: AnyArray | None = None,
        alibi_slopes: AnyArray | None = None,
        mask: AnyArray | None = None,
        bias: AnyArray | None = None,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
    ) -> Call:
        q, k, v = for_inference("q", q), for_inference("k", k), for_inference("v", v)
        check_rank("q", q, "tokens", "q_heads", "head_dim")
        check_rank("k", k, *self._kv_axes)
        check_rank("v", v, *self._kv_axes)
        if mask is not None:
            mask = for_inference("mask", mask)
            check_rank("mask", mask, "tokens", "q_heads", "keys")
        if bias is not None:
            bias = as_float32("bias", bias)
            check_rank("bias", bias, "tokens", "q_heads", "keys")
        sinks, slopes = as_float32("sinks", sinks), as_float32("alibi_slopes", alibi_slopes)
        return Call(
            q, k, v, self._heads_first, scale, mask, bias, softcap, sinks, slopes, k_scale, v_scale
        )

    def _run(self, call: Call, out: AnyArray | None, lse: AnyArray | None) -> AnyArray:
        library = library_of("q", call.q)
        if out is None:
            out = target = empty(library, call.q, *_out_shape(call))
        else:
            target = for_inference("out", out)
            check_rank("out", target, "tokens", "q_heads", "v_head_dim")
        self._native.run(runtime_for(library), call, target, lse)
        if target.shape[0] > self._tokens:
            target[self._tokens :] = 0
        return out


def append(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slot_mapping: Indices,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_layout: KvLayout = "NHD",
) -> None:
    """Writes new keys and values, `[tokens, kv_heads, dim]`, to a paged cache in place.

    Token `i` goes to index `slot_mapping[i] % page_size` of page `slot_mapping[i] // page_size`,
    and is skipped if its slot is negative. What is stored is `k / k_scale` and `v / v_scale`,
    rounded to the cache's type; 8-bit floats saturate. Give `Plan.run` the same scales.
    """
    new = for_inference("k", k), for_inference("v", v)
    caches = for_inference("k_cache", k_cache), for_inference("v_cache", v_cache)
    runtime = runtime_for(library_of("k", k))
    _native.append(
        runtime, new, caches, (k_scale, v_scale), slot_mapping, _is_head_major(kv_layout)
    )


def check_expected(expected: AnyArray, shape: tuple[int, ...]) -> None:
    if tuple(expected.shape) != shape:
        raise ValueError(f"expected has shape {list(expected.shape)}, but must be {list(shape)}")


_AXES: dict[str, tuple[str, ...]] = {
    "NHD": ("pages", "page_size", "kv_heads", "dim"),
    "HND": ("pages", "kv_heads", "page_size", "dim"),
}


def _is_head_major(kv_layout: str) -> bool:
    if kv_layout not in _AXES:
        raise ValueError(f"kv_layout is {kv_layout!r}, but must be 'NHD' or 'HND'")
    return kv_layout == "HND"


def _out_shape(call: Call) -> tuple[int, int, int]:
    tokens, q_heads, _ = call.q.shape
    return tokens, q_heads, call.v.shape[-1]


def _check_count(name: str, count: int | None, least: int) -> None:
    if count is not None and not least <= operator.index(count) <= sys.maxsize:
        raise ValueError(f"{name} is {count}, but must be None or from {least} to {sys.maxsize}")
