"""Registers `torch.ops.heedful`, the operators that compilers and the profiler see.

Heedful imports this module when it first needs them. Import it yourself only to load an exported
program. Call the package's functions rather than the operators, which check less.
"""

import sys
from typing import Any

import torch

from . import _direct, _encoding, _native
from ._call import Call, Layout, RowsCall, Rules, Written

__all__: list[str] = []

_TORCH = sys.modules["torch"]


def _define(name: str, schema: str, kernel: Any, fake: Any, mutated: tuple[str, ...] = ()) -> Any:
    # The graphs that Inductor captures by itself would replay one step's plan for every other.
    tags = [torch.Tag.cudagraph_unsafe] if name in ("plan", "attend") else []
    settings = {"mutates_args": mutated, "device_types": ("cpu", "cuda"), "tags": tags}
    operator = torch.library.custom_op(f"heedful::{name}", kernel, schema=schema, **settings)
    operator.register_fake(fake)
    return operator


def _plan(*arguments: Any) -> torch.Tensor:
    count = len(Layout._fields)
    plan = _native.Plan.packed(Rules(*arguments[count:]), Layout(*arguments[:count]).on_host())
    encoded, room = _encoding.to_tensor(_TORCH, plan), _empty_plan(*arguments)
    room[: len(encoded)] = encoded
    return room


def _empty_plan(*arguments: Any) -> torch.Tensor:
    size = _encoding.most_bytes(list(arguments[: len(Layout._fields)]))
    return arguments[0].new_empty(size, dtype=torch.uint8, device="cpu")


_define(
    "plan",
    "(Tensor query_start_loc, Tensor seq_lens, Tensor? block_table, Tensor? q_offsets,"
    " Tensor? k_offsets, Tensor? key_ranges, bool causal, SymInt? window_left,"
    " SymInt? window_right, SymInt? chunk, bool invariant) -> Tensor",
    _plan,
    _empty_plan,
)


def _attend(plan: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call = Call(*arguments)
    lse = _direct.empty_lse(_TORCH, call.q, *call.q.shape[:2])
    return _direct.attend(_TORCH, _encoding.from_tensor(plan), call, None, lse), lse


def _empty_state(plan: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call = Call(*arguments)
    shape = _direct.out_shape(call)
    return call.q.new_empty(shape), call.q.new_empty(shape[:2], dtype=torch.float32)


_attend_operator = _define(
    "attend",
    "(Tensor plan, Tensor q, Tensor k, Tensor v, bool heads_first, float? scale, float? softcap,"
    " Tensor? sinks, Tensor? alibi_slopes, Tensor? mask, Tensor? bias, Tensor? key_indices,"
    " SymInt index_block, float k_scale, float v_scale, str? k_format, str? v_format,"
    " Tensor? k_scales, Tensor? v_scales) -> (Tensor, Tensor)",
    _attend,
    _empty_state,
)

_attend_rows_operator = _define(
    "attend_rows",
    "(Tensor q, Tensor k, Tensor v, bool token_major, SymInt? causal_offset, float? scale,"
    " Tensor? attn_mask, Tensor? bias, Tensor? key_ranges, float? softcap, Tensor? sinks,"
    " Tensor? key_indices, SymInt index_block) -> Tensor",
    lambda *arguments: _direct.attend_rows(_TORCH, RowsCall(*arguments)),
    lambda *arguments: _direct.empty_rows(_TORCH, RowsCall(*arguments)),
)


def _append(*arguments: Any) -> None:
    count = len(Written._fields)
    k, v = Written(*arguments[:count]), Written(*arguments[count : 2 * count])
    _direct.append(_TORCH, k, v, *arguments[2 * count :])


_define(
    "append",
    "(Tensor k, Tensor(a!) k_cache, float k_scale, str? k_format, Tensor(b!)? k_scales,"
    " Tensor v, Tensor(c!) v_cache, float v_scale, str? v_format, Tensor(d!)? v_scales,"
    " Tensor slot_mapping, bool heads_first, SymInt? padding_page) -> ()",
    _append,
    lambda *arguments: None,
    mutated=("k_cache", "k_scales", "v_cache", "v_scales"),
)

_merge_operator = _define(
    "merge_states",
    "(Tensor outs, Tensor lses) -> (Tensor, Tensor)",
    lambda outs, lses: _direct.merge_states(_TORCH, outs, lses),
    lambda outs, lses: _direct.empty_merged(_TORCH, outs),
)


def _raise_no_backward(*arguments: Any) -> torch.Tensor:
    raise RuntimeError(
        "Heedful is for inference, and has no backward pass: train with PyTorch's own attention"
    )


# A compiler traces the backward pass along with the forward one, so only running it may raise.
_no_backward = _define(
    "no_backward",
    "(Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor",
    _raise_no_backward,
    lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype),
)


def _remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.kinds = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]


def _backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    pairs = zip(ctx.needs_input_grad, ctx.kinds, strict=True)
    return tuple(_no_backward(grads[0], *kind) if needed else None for needed, kind in pairs)


for _operator in (_attend_operator, _attend_rows_operator, _merge_operator):
    _operator.register_autograd(_backward, setup_context=_remember_shapes)
