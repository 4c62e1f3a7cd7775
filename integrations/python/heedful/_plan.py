"""Ragged batches and the paged KV cache: plan once a step, run once a layer."""

from __future__ import annotations

import sys
from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypedDict

from . import _direct, _encoding, _native
from ._arrays import (
    AnyArray,
    Array,
    Indices,
    Ranges,
    SupportsDLPack,
    Table,
    check_array,
    is_array,
    library_of,
    on_host,
)
from ._call import Call, Layout, Rules
from ._checks import KvLayout, cache_axes, check_count, check_shape
from ._memory import as_float32
from ._places import open_gpus
from ._tracing import for_operator, is_traced, needs_operator, operators

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    """A layer's optional inputs: see `Plan.run`."""

    scale: float | None
    softcap: float | None
    sinks: SupportsDLPack | None
    alibi_slopes: SupportsDLPack | None
    mask: SupportsDLPack | None
    bias: SupportsDLPack | None
    key_indices: SupportsDLPack | None
    index_block: int
    k_scale: float
    v_scale: float
    k_format: str | None
    v_format: str | None
    k_scales: SupportsDLPack | None
    v_scales: SupportsDLPack | None


class Plan:
    """One step's sequences and the keys that their queries see. It serves every layer.

    Sequence `s` has the tokens of `q` from `query_start_loc[s]` to `query_start_loc[s + 1]`, and
    `seq_lens[s]` keys, the new ones included. Keys lie in the pages `block_table[s]`, or without a
    table are packed end to end. These are vLLM's arrays; lists will do too. They are copied, which
    waits for a GPU if they are on one, and checked against heads and page size by the first run.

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
        key_ranges: It lies in one of its query's half-open ranges, `[tokens, ranges, 2]`, which
            count from the sequence's first key. `heedful.key_ranges` makes the common ones.
        invariant: Gives a row the same bits however its prompt is cut into steps.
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
        key_ranges: Ranges | None = None,
        invariant: bool = False,
        q_offsets: Indices | None = None,
        k_offsets: Indices | None = None,
        kv_layout: KvLayout = "NHD",
    ) -> None:
        check_count("sliding_window", sliding_window, least=1)
        check_count("window_left", window_left, least=0)
        check_count("window_right", window_right, least=0)
        check_count("chunk", chunk, least=1)
        if sliding_window is not None:
            if window_left is not None:
                raise ValueError(
                    "sliding_window and window_left are both given, but only one may be"
                )
            causal, window_left = True, sliding_window - 1
        cache_axes(kv_layout)
        if block_table is None and kv_layout == "HND":
            raise ValueError("kv_layout is 'HND', but there is no block_table, and so no cache")
        self._kv_layout = None if block_table is None else kv_layout
        self._rules = Rules(causal, window_left, window_right, chunk, invariant)
        self._has_key_ranges = key_ranges is not None
        # The step in two forms, for direct calls and for operators. One is always there.
        self._native: _native.Plan | None = None
        self._encoded: AnyArray = None
        self._fill(Layout(query_start_loc, seq_lens, block_table, q_offsets, k_offsets, key_ranges))

    def refill(
        self,
        query_start_loc: Indices,
        seq_lens: Indices,
        block_table: Table | None = None,
        *,
        key_ranges: Ranges | None = None,
        q_offsets: Indices | None = None,
        k_offsets: Indices | None = None,
    ) -> None:
        """Replaces the step and keeps the rules. CUDA graphs that ran this plan replay the new one.

        It must then fit the graphs' tensors, and be no larger than the step that they captured in
        sequences, in new tokens or in keys. A step that is refused changes nothing.
        """
        for name, value, had in (
            ("block_table", block_table, self._kv_layout is not None),
            ("key_ranges", key_ranges, self._has_key_ranges),
        ):
            if (value is not None) != had:
                raise ValueError(f"{name} must be given if and only if the plan was made with it")
        self._fill(Layout(query_start_loc, seq_lens, block_table, q_offsets, k_offsets, key_ranges))

    def __repr__(self) -> str:
        plan = self._plan()
        fields = [f"sequences={plan.sequences}", f"tokens={plan.tokens}", f"keys={plan.keys}"]
        rules = self._rules._asdict() | {"key_ranges": self._has_key_ranges}
        fields += [f"{name}={x}" for name, x in rules.items() if x is not None and x is not False]
        if self._kv_layout is not None:
            fields += ["paged=True", f"kv_layout={self._kv_layout!r}"]
        return f"Plan({', '.join(fields)})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_native": bytes(self._plan().encode(0)), "_encoded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hold(_native.Plan.decode(state["_native"]))

    def run(
        self, q: Array, k: Array, v: Array, *, out: Array | None = None, **options: Unpack[Options]
    ) -> Array:
        """Computes one layer's attention, as `[tokens, q_heads, v_head_dim]` in `q`'s type.

        Args:
            q: `[tokens, q_heads, head_dim]` in float32, float16 or bfloat16. Tokens after the last
                sequence give zeros.
            k: The cache, or `[keys, kv_heads, head_dim]`. It may also be an 8-bit float, int8, or
                uint8 with a `k_format`.
            v: Like `k`, with a head size of its own.
            out: Where to write the result, in place of a new array.
            scale: The factor on `q . k`. The default is `1 / sqrt(head_dim)`.
            softcap: Replaces each score by `softcap * tanh(score / softcap)`.
            sinks: `[q_heads]`: logits that take probability but have no value.
            alibi_slopes: `[q_heads]`: each score loses its slope times the distance to the key.
            mask: `[tokens, q_heads or 1, keys]` in bool, where false hides a key. Keys count from
                each sequence's first.
            bias: Shaped like `mask`, and added to the scores.
            key_indices: `[tokens, kv_heads or 1, entries]` in int32 or int64: each query sees only
                the keys that it lists. An entry that is negative or past the end is skipped.
            index_block: How many keys an entry of `key_indices` names. The default is 1.
            k_scale: The factor that K is multiplied by as it is read.
            k_format: What a uint8 `k` holds: ggml's blocks "q8_0" or "q4_0", or the 8-bit floats
                "fp8_e4m3" or "fp8_e5m2".
            k_scales: More factors for an 8-bit `k`, shaped like it but with a last axis of groups.
                Any other axis may have size 1.
            v_scale, v_format, v_scales: The same for V.
        """
        result: Array = self._run(self._call(q, k, v, **options), out, with_lse=False)[0]
        return result

    def run_with_lse(
        self, q: Array, k: Array, v: Array, *, out: Array | None = None, **options: Unpack[Options]
    ) -> tuple[Array, Array]:
        """Like `run`, and also gives what `merge_states` needs.

        That is the natural log of each softmax denominator, `[tokens, q_heads]` in float32.
        """
        return self._run(self._call(q, k, v, **options), out, with_lse=True)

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
        call = _direct.for_kernels(Call._make(map(on_host, self._call(q, k, v, **options))))
        if expected is not None:
            check_array("expected", expected)
            check_shape("expected", expected, _direct.out_shape(call))
        # Running it refuses whatever `heedful run` would.
        plan = self._plan()
        _direct.attend(library_of("q", q), plan, call, None, None)
        wanted = _first_rows(as_float32("expected", on_host(expected)), plan.tokens)
        plan.save_case(path, _unpadded(call, plan, self._kv_layout is not None), wanted)

    def _fill(self, layout: Layout) -> None:
        for name, value in zip(Layout._fields, layout, strict=True):
            if is_array(value):
                check_array(name, value)
        torch = sys.modules.get("torch")
        if torch is not None and _has_no_values(torch, layout):
            arrays = _encoding.as_tensors(torch, layout)
            self._native, self._encoded = None, operators(torch).plan(*arrays, *self._rules)
            return
        plan = _native.Plan.packed(self._rules, layout.on_host())
        if self._native is not None:
            for place in open_gpus():
                self._native.hand_over(place, plan)
        self._hold(plan)

    def _share(self) -> None:
        """For a plan that is made anew in each layer, and never refilled."""
        if self._native is not None:
            self._hold(_encoding.shared(self._native))

    def _hold(self, plan: _native.Plan) -> None:
        self._native = plan
        # torch.compile cannot call the native module to get this later.
        if (torch := sys.modules.get("torch")) is not None:
            self._encoded = _encoding.to_input(torch, plan)

    def _plan(self) -> _native.Plan:
        if self._native is None:
            self._native = _encoding.from_tensor(self._encoded)
        return self._native

    def _call(self, q: AnyArray, k: AnyArray, v: AnyArray, **options: Any) -> Call:
        for name in options:
            if name not in _OPTIONS:
                raise TypeError(f"{name} is no option of a layer: they are {', '.join(_OPTIONS)}")
        call = Call(q, k, v, self._kv_layout == "HND", **options)
        kv_axes = cache_axes(self._kv_layout) if self._kv_layout else ("keys", "kv_heads", "dim")
        for name, array, axes in (("q", q, _Q_AXES), ("k", k, kv_axes), ("v", v, kv_axes)):
            if array is None:
                raise TypeError(f"{name} is None, but must be a torch.Tensor or a numpy.ndarray")
            check_array(name, array, *axes)
        for name, value in options.items():
            if name in _OPTION_AXES:
                check_array(name, value, *_OPTION_AXES[name])
            elif name in ("k_scales", "v_scales"):
                check_array(name, value, *kv_axes[:-1], "groups")
            elif name == "index_block":
                check_count(name, value, least=1)
        return call

    def _run(self, call: Call, out: AnyArray, with_lse: bool) -> tuple[AnyArray, AnyArray]:
        library = library_of("q", call.q)
        check_array("out", out, "tokens", "q_heads", "v_head_dim")
        if not needs_operator(library, (*call, out)):
            lse = _direct.empty_lse(library, call.q, *call.q.shape[:2]) if with_lse else None
            return _direct.attend(library, self._plan(), call, out, lse), lse

        if self._encoded is None:
            self._hold(self._plan())
        result, lse = operators(library).attend(self._encoded, *for_operator(library, call))
        if out is None:
            return result, lse
        check_shape("out", out, tuple(result.shape))
        (target,) = for_operator(library, [out])
        if target.dtype != result.dtype:
            raise ValueError(f"out is {target.dtype}, but must be {result.dtype}")
        target.copy_(result)
        return out, lse


_OPTIONS = Call._fields[4:]
_Q_AXES = ("tokens", "q_heads", "head_dim")
_OPTION_AXES = {
    "sinks": ("q_heads",),
    "alibi_slopes": ("q_heads",),
    "mask": ("tokens", "q_heads", "keys"),
    "bias": ("tokens", "q_heads", "keys"),
    "key_indices": ("tokens", "kv_heads", "entries"),
}


def _has_no_values(torch: ModuleType, layout: Layout) -> bool:
    """Whether the arrays must not be read now, since a traced program will be given others."""
    return bool(torch.compiler.is_dynamo_compiling()) or (
        is_traced(torch) and any(isinstance(value, torch.Tensor) for value in layout)
    )


def _unpadded(call: Call, plan: _native.Plan, paged: bool) -> Call:
    """A case file has no padding, and its masks do not broadcast along tokens."""
    per_token = ("q", "mask", "bias", "key_indices")
    per_key = () if paged else ("k", "v", "k_scales", "v_scales")
    counts = dict.fromkeys(per_token, plan.tokens) | dict.fromkeys(per_key, plan.keys)
    return call._replace(
        **{name: _first_rows(getattr(call, name), n) for name, n in counts.items()}
    )


def _first_rows(array: AnyArray, count: int) -> AnyArray:
    if array is None:
        return None
    return library_of("array", array).broadcast_to(array[:count], (count, *array.shape[1:]))
