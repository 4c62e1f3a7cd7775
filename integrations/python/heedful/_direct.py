"""The calls on real memory: what NumPy gets, and what PyTorch's operators run."""

import functools
import math
from collections.abc import Callable
from types import ModuleType

from . import _native
from ._arrays import AnyArray, empty, is_on_gpu, is_torch, library_of, on_host
from ._call import Call, RowsCall, Written
from ._memory import as_float32, as_int32, readable, writable
from ._places import place_of

_BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}
_BLOCK_LEN = 32


def out_shape(call: Call) -> tuple[int, int, int]:
    tokens, q_heads, _ = call.q.shape
    dim = call.v.shape[-1]
    if call.v_format is not None and call.v_format in _BLOCK_BYTES:
        dim = dim // _BLOCK_BYTES[call.v_format] * _BLOCK_LEN
    return tokens, q_heads, dim


def empty_lse(library: ModuleType, like: AnyArray, *shape: int) -> AnyArray:
    """That of rows which see no key, as padding tokens are left."""
    full = like.new_full if is_torch(library) else library.full
    return full(shape, -math.inf, dtype=library.float32)


def for_kernels(call: Call) -> Call:
    for index, name, convert in _CONVERSIONS:
        given = call[index]
        if given is not None and (converted := convert(name, given)) is not given:
            call = call._replace(**{name: converted})
    return call


_CONVERTERS: dict[str, Callable[[str, AnyArray], AnyArray]] = {
    **dict.fromkeys(("q", "k", "v", "mask"), lambda name, array: readable(array)),
    **dict.fromkeys(("sinks", "alibi_slopes", "bias", "k_scales", "v_scales"), as_float32),
    "key_indices": as_int32,
}
_CONVERSIONS = [(Call._fields.index(name), name, x) for name, x in _CONVERTERS.items()]


def attend(
    library: ModuleType, plan: _native.Plan, call: Call, out: AnyArray, lse: AnyArray
) -> AnyArray:
    """Gives `out`, which is made if it is `None`."""
    if out is None:
        out = target = empty(library, call.q, *out_shape(call))
    else:
        target = writable("out", out)
    # A replay may follow a refill with more tokens or fewer.
    is_captured = is_on_gpu(target) and library.cuda.is_current_stream_capturing()
    if is_captured:
        target.zero_()
    plan.run(place_of(library, call.q), for_kernels(call), target, lse)
    if not is_captured and target.shape[0] > plan.tokens:
        target[plan.tokens :] = 0
    return out


def empty_rows(library: ModuleType, call: RowsCall) -> AnyArray:
    batch, heads, tokens, _ = call.q.shape
    outer = (batch, tokens, heads) if call.token_major else (batch, heads, tokens)
    return empty(library, call.q, *outer, call.v.shape[3])


def attend_rows(library: ModuleType, call: RowsCall) -> AnyArray:
    out = empty_rows(library, call)
    mask, bias = None, as_float32("bias", call.bias)
    if call.attn_mask is not None:
        if call.attn_mask.dtype == library_of("attn_mask", call.attn_mask).bool:
            mask = readable(call.attn_mask)
        else:
            added = as_float32("attn_mask", call.attn_mask)
            bias = added if bias is None else readable(bias + added)
    if 0 in out.shape:
        return out

    q, k, v = readable(call.q), readable(call.k), readable(call.v)
    batch, _, tokens, _ = q.shape
    ranges = call.key_ranges
    bounds = None if ranges is None else _native.contents(on_host(ranges).long().contiguous())
    plan = plan_of_rows((batch, tokens, k.shape[2]), call.causal_offset, bounds)
    sinks, lists = as_float32("sinks", call.sinks), as_int32("key_indices", call.key_indices)
    options = call.scale, call.softcap, sinks, None, mask, bias, lists, call.index_block
    target = out.swapaxes(1, 2) if call.token_major else out
    plan.run(place_of(library, q), Call(q, k, v, True, *options), target, None)
    return out


# A step's first layer makes its plan, and the others find it here.
plan_of_rows = functools.lru_cache(maxsize=16)(_native.Plan.in_rows)


def append(
    library: ModuleType,
    k: Written,
    v: Written,
    slot_mapping: AnyArray,
    heads_first: bool,
    padding_page: int | None,
) -> None:
    sides = _for_writing("k", k), _for_writing("v", v)
    place, slots_on_gpu = place_of(library, k.new), is_on_gpu(slot_mapping)
    slots = readable(slot_mapping) if slots_on_gpu else slot_mapping
    _native.append(place, sides, slots, slots_on_gpu, heads_first, padding_page)


def _for_writing(name: str, side: Written) -> Written:
    cache, scales = writable(f"{name}_cache", side.cache), writable(f"{name}_scales", side.scales)
    return Written(readable(side.new), cache, side.scale, side.format, scales)


def empty_merged(library: ModuleType, outs: AnyArray) -> tuple[AnyArray, AnyArray]:
    return empty(library, outs, *outs.shape[1:]), empty_lse(library, outs, *outs.shape[1:3])


def merge_states(library: ModuleType, outs: AnyArray, lses: AnyArray) -> tuple[AnyArray, AnyArray]:
    out, lse = empty_merged(library, outs)
    states = readable(outs), as_float32("lses", lses)
    _native.merge_states(place_of(library, outs), *states, out, lse)
    return out, lse
