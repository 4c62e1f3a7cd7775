"""Ragged batches and the paged KV cache: plan once a step, run once a layer."""

from __future__ import annotations

import sys
from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import _native
from ._arrays import (
    AnyArray,
    Array,
    Indices,
    Ranges,
    Table,
    check_array,
    is_array,
    library_of,
    on_host,
)
from ._call import OPTIONS, Keywords, Layout, Options, Rules
from ._checks import KvLayout, check_count, check_shape, is_heads_first
from ._dispatch import for_operator, is_traced, needs_operator, operators

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
            count from the sequence's first key. `heedful.key_ranges` makes the common ones, and
            its spans see both ways whatever `causal` says.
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
        if is_heads_first(kv_layout) and block_table is None:
            raise ValueError("kv_layout is 'HND', but there is no block_table, and so no cache")
        layout = Layout(query_start_loc, seq_lens, block_table, q_offsets, k_offsets, key_ranges)
        self._start(Rules(causal, window_left, window_right, chunk, invariant), layout, kv_layout)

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
        return vars(self) | {"_native": bytes(self._plan().encode(False)), "_encoded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hold(_native.Plan.unpickled(state["_native"]))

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
            mask: `[tokens, q_heads or 1, keys]` in bool or integers, where false or 0 hides a key.
                Keys count from each sequence's first.
            bias: Shaped like `mask`, and added to the scores.
            key_indices: `[tokens, kv_heads or 1, entries]` in int32 or int64: each query sees only
                the set of keys that it lists. An entry that is negative or past the end names none.
            index_block: How many keys an entry of `key_indices` names. The default is 1.
            k_scale: What K is multiplied by as it is read. int8 needs this or `k_scales`.
            k_format: What a uint8 `k` holds: ggml's blocks, such as "q8_0" or "q4_0", or the 8-bit
                floats "fp8_e4m3" or "fp8_e5m2".
            k_scales: More factors for an 8-bit `k`, shaped like it but with a last axis of groups.
                Any other axis may have size 1.
            v_scale, v_format, v_scales: The same for V.
        """
        result: Array = self._run(q, k, v, options, out, with_lse=False)[0]
        return result

    def run_with_lse(
        self, q: Array, k: Array, v: Array, *, out: Array | None = None, **options: Unpack[Options]
    ) -> tuple[Array, Array]:
        """Like `run`, and also gives what `merge_states` needs.

        That is the natural log of each softmax denominator, `[tokens, q_heads]` in float32.
        """
        result, lse = self._run(q, k, v, options, out, with_lse=True)
        return result, lse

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
        plan, paged = self._plan(), self._kv_layout is not None
        call: Keywords = {
            name: on_host(x) for name, x in {"q": q, "k": k, "v": v, **options}.items()
        }
        qkv = [call.pop(name) for name in "qkv"]
        # Running it refuses whatever `heedful run` would.
        out = self._run(qkv[0], qkv[1], qkv[2], dict(call), None, with_lse=False)[0]
        check_shape("expected", expected, tuple(out.shape))

        # A case file has no padding, and its masks do not broadcast along tokens.
        counts = dict.fromkeys(("q", "mask", "bias", "key_indices"), plan.tokens)
        counts |= dict.fromkeys(() if paged else ("k", "v", "k_scales", "v_scales"), plan.keys)
        qkv = [_first_rows(x, counts.get(name)) for name, x in zip("qkv", qkv, strict=True)]
        call = {name: _first_rows(x, counts.get(name)) for name, x in call.items()}
        call["heads_first"] = self._kv_layout == "HND"
        _native.save_case(path, plan, qkv, call, _first_rows(on_host(expected), plan.tokens))

    @classmethod
    def _fixed(cls, rules: Rules, layout: Layout) -> Plan:
        """For a plan that each layer makes anew. It is never refilled, so equal ones are shared."""
        plan = cls.__new__(cls)
        plan._start(rules, layout, "NHD", may_refill=False)
        return plan

    def _start(self, rules: Rules, layout: Layout, kv_layout: str, may_refill: bool = True) -> None:
        self._rules, self._has_key_ranges = rules, layout.key_ranges is not None
        self._kv_layout = None if layout.block_table is None else kv_layout
        # The step in two forms, for direct calls and for operators. One is always there.
        self._native: _native.Plan | None = None
        self._encoded: AnyArray = None
        self._fill(layout, may_refill)

    def _fill(self, layout: Layout, may_refill: bool = True) -> None:
        torch, pattern = sys.modules.get("torch"), getattr(layout.key_ranges, "pattern", None)
        if torch is not None and _has_no_values(torch, layout):
            fields = _with_even_rows(layout) | self._rules._asdict() | {"pattern": pattern}
            self._native, self._encoded = None, operators().plan(**for_operator(fields))
        elif self._native is None:
            self._hold(_native.Plan(self._rules, layout, pattern, may_refill))
        else:
            self._hold(self._native.refilled(layout, pattern))

    def _hold(self, plan: _native.Plan) -> None:
        self._native = plan
        # torch.compile cannot call the native module to get this later.
        if (torch := sys.modules.get("torch")) is not None:
            self._encoded = torch.frombuffer(plan.encode(True), dtype=torch.uint8)
            # A compiled function then takes the next step's too, whatever its length.
            if "torch._dynamo" in sys.modules:
                torch._dynamo.maybe_mark_dynamic(self._encoded, 0)

    def _plan(self) -> _native.Plan:
        if self._native is None:
            self._native = _native.Plan.from_tensor(self._encoded)
        return self._native

    def _run(
        self, q: AnyArray, k: AnyArray, v: AnyArray, call: Any, out: AnyArray, with_lse: bool
    ) -> AnyArray:
        """`call` holds the caller's options, and is added to."""
        for name in call:
            if name not in OPTIONS:
                raise TypeError(f"{name} is no option of a layer: they are {', '.join(OPTIONS)}")
        call["heads_first"] = self._kv_layout == "HND"
        if not needs_operator(q, k, v, out, *call.values()):
            call["with_lse"] = with_lse
            return _native.attend(self._native or self._plan(), q, k, v, call, out)

        if self._encoded is None:
            self._hold(self._plan())
        check_array("q", q, "tokens", "q_heads", "head_dim")
        fields = for_operator({"q": q, "k": k, "v": v} | call)
        result, lse = operators().attend(self._encoded, **fields)
        if out is None:
            return result, lse
        target = for_operator({"out": out})["out"]
        check_shape("out", target, tuple(result.shape))
        if target.dtype != result.dtype:
            raise ValueError(f"out is {target.dtype}, but must be {result.dtype}")
        target.copy_(result)
        return out, lse


def _has_no_values(torch: ModuleType, layout: Layout) -> bool:
    """Whether the arrays must not be read now, since a traced program will be given others."""
    if torch.compiler.is_dynamo_compiling():
        return True
    tensors: list[AnyArray] = [x for x in layout if x is not None and isinstance(x, torch.Tensor)]
    return bool(tensors) and (is_traced(torch) or any(x.is_meta for x in tensors))


def _with_even_rows(layout: Layout) -> Keywords:
    """Short rows are filled with entries that name no page, or no key."""
    fields = layout._asdict()
    for name, filler in (("block_table", -1), ("key_ranges", [0, 0])):
        if (rows := fields[name]) is not None and not is_array(rows):
            width = max([1, *(len(row) for row in rows)])
            fields[name] = [[*row, *[filler] * (width - len(row))] for row in rows]
    return fields


def _first_rows(array: AnyArray, count: int | None) -> AnyArray:
    if array is None or count is None:
        return array
    return library_of("array", array).broadcast_to(array[:count], (count, *array.shape[1:]))
