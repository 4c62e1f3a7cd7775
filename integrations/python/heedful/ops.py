"""Registers `torch.ops.heedful`, the operators that compilers and the profiler see.

Heedful imports this module when it first needs them. Import it yourself only to load an exported
program. Call the package's functions rather than the operators, which check less.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from . import _gradients, _native, _recurrence
from ._arrays import Indices, Number, SupportsDLPack
from ._call import NUMBERS, OPTIONS, Keywords, Layout, RowOptions, Rules, with_one_bias
from .linear import StateBatch

__all__: list[str] = []

_SCHEMAS: dict[Any, str] = {
    SupportsDLPack: "Tensor {}",
    Indices: "Tensor {}",
    bool: "bool {}=False",
    bool | None: "bool? {}=None",
    int | None: "SymInt? {}=None",
    str | None: "str? {}=None",
    Number | None: "float? {}=None",
}
_QKV = dict.fromkeys("qkv", SupportsDLPack)
_PLANNED_ON_HOST = (
    *("plan", "attend"),
    *("delta_rule_packed", "delta_rule_in_pool", "causal_conv_packed", "causal_conv_in_pool"),
)
# For each operator, the names of its arguments.
_NAMES: dict[str, list[str]] = {}


def named(operator: str, arguments: tuple[Any, ...]) -> Keywords:
    """The arguments that are given. A number may have come as a tensor."""
    pairs = zip(_NAMES[operator], arguments, strict=False)
    return {name.removesuffix("_tensor"): x for name, x in pairs if x is not None}


def _schema(fields: dict[str, Any], results: int, mutated: tuple[str, ...] = ()) -> str:
    """`fields` has the arguments' annotations, and any that is unknown is an optional tensor."""
    texts = {x: _SCHEMAS.get(kind, "Tensor? {}=None").format(x) for x, kind in fields.items()}
    texts |= {x: texts[x].replace("Tensor", f"Tensor({x}!)") for x in mutated}
    return f"({', '.join(texts.values())}) -> ({', '.join(['Tensor'] * results)})"


def _define(
    name: str,
    fields: dict[str, Any],
    results: int,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    mutated: tuple[str, ...] = (),
) -> Any:
    """The functions take keywords. Its backward pass raises until it is given another."""
    fields = fields | {f"{number}_tensor": None for number in fields if number in NUMBERS}
    _NAMES[name] = list(fields)
    operator = torch.library.custom_op(
        f"heedful::{name}",
        lambda *arguments: kernel(**named(name, arguments)),
        schema=_schema(fields, results, mutated),
        mutates_args=mutated,
        device_types=("cpu", "cuda"),
        # The graphs that Inductor captures by itself would replay one step's plan for every other.
        tags=[torch.Tag.cudagraph_unsafe] if name in _PLANNED_ON_HOST else [],
    )
    operator.register_fake(lambda *arguments: fake(**named(name, arguments)))
    if not mutated:
        operator.register_autograd(_gradients.refuse, setup_context=_gradients.remember_shapes)
    return operator


def _plan(pattern: str | None = None, **fields: Any) -> torch.Tensor:
    rules = Rules(**{name: fields.pop(name) for name in Rules._fields if name in fields})
    encoded = _native.Plan(rules, Layout(**fields), pattern, False).encode(True)
    room = _empty_plan(**fields).zero_()
    room[: len(encoded)] = torch.frombuffer(encoded, dtype=torch.uint8)
    return room


def _empty_plan(**fields: Any) -> torch.Tensor:
    """Room for any plan of these tensors: ten bytes a number, and a few numbers a row."""
    tensors = [x for x in fields.values() if isinstance(x, torch.Tensor) and x.ndim]
    size = 128 + sum(10 * x.numel() + 16 * x.shape[0] for x in tensors)
    device = "meta" if any(x.is_meta for x in tensors) else "cpu"
    return fields["seq_lens"].new_empty(size, dtype=torch.uint8, device=device)


def _attend(plan: torch.Tensor, q: Any, k: Any, v: Any, **call: Any) -> Any:
    return _native.attend(_native.Plan.from_tensor(plan), q, k, v, call | {"with_lse": True})


def _attend_rows(q: Any, k: Any, v: Any, **call: Any) -> Any:
    call = {"token_major": False, "with_lse": True} | with_one_bias(call)
    return _native.attend(None, q, k, v, call)


def _v_head_dim(v: torch.Tensor, v_format: str | None = None, **_: Any) -> Any:
    block_bytes = v_format and _native.block_bytes(v_format)
    return v.shape[-1] // block_bytes * _native.BLOCK_LEN if block_bytes else v.shape[-1]


def _empty_state(q: torch.Tensor, token_major: bool = False, **call: Any) -> Any:
    if not q.is_meta and any(getattr(x, "is_meta", False) for x in call.values()):
        raise ValueError(f"an argument is on meta, but q is on {q.device}")
    rows = q.transpose(1, 2).shape[:3] if q.ndim == 4 else q.shape[:2]
    out = q.new_empty(*(rows if token_major else q.shape[:-1]), _v_head_dim(**call))
    return out, q.new_empty(rows, dtype=torch.float32)


def _append(
    slot_mapping: Any, heads_first: bool = False, padding_page: Any = None, **x: Any
) -> None:
    k, v = ([x.get(side + part) for part in ("", "_cache", *_STORAGE)] for side in "kv")
    _native.append(k, v, slot_mapping, heads_first, padding_page)


def _empty_merged(outs: torch.Tensor, lses: torch.Tensor) -> Any:
    return outs.new_empty(outs.shape[1:]), outs.new_empty(outs.shape[1:3], dtype=torch.float32)


_STORAGE = ("_scale", "_format", "_scales")
_PLAN = Layout.__annotations__ | Rules.__annotations__ | {"pattern": str | None}
_ATTEND = {"plan": SupportsDLPack} | _QKV | {"heads_first": bool} | OPTIONS
_APPEND = (
    dict.fromkeys(("k", "k_cache", "v", "v_cache", "slot_mapping"), SupportsDLPack)
    | {name: kind for name, kind in OPTIONS.items() if name.endswith(_STORAGE)}
    | {"heads_first": bool, "padding_page": int | None}
)
_ROWS = _QKV | RowOptions.__annotations__ | OPTIONS
_MERGE = dict.fromkeys(("outs", "lses"), SupportsDLPack)

_define("plan", _PLAN, 1, _plan, _empty_plan)
_define(
    "append", _APPEND, 0, _append, lambda **_: None, ("k_cache", "v_cache", "k_scales", "v_scales")
)
_define("attend", _ATTEND, 2, _attend, _empty_state)
_define("merge_states", _MERGE, 2, lambda **x: tuple(_native.merge_states(**x)), _empty_merged)
_define("attend_rows_with_lse", _ROWS, 2, _attend_rows, _empty_state).register_autograd(
    _gradients.of_rows,
    setup_context=lambda ctx, inputs, output: _gradients.remember_rows(
        ctx, _NAMES["attend_rows_with_lse"], inputs, output
    ),
)

_RULE = _QKV | {"g": None, "beta": None, "scale": Number | None}
_RULE |= {"normalize_qk": bool, "value_major": bool}
_RULE_IN_ROWS = _RULE | {"initial_state": None, "with_state": bool}
_CONV = dict.fromkeys(("x", "weight"), SupportsDLPack) | {"bias": None, "silu": bool}
_CONV_IN_ROWS = _CONV | {"initial_state": None}
_POOL = dict.fromkeys(("states", *StateBatch._fields))
_rule = 2, _recurrence.delta_rule, _recurrence.empty_out_and_state
_conv = 1, _recurrence.causal_conv, lambda x, **_: x.new_empty(x.shape)
_define("delta_rule", _RULE_IN_ROWS, *_rule)
_define("delta_rule_packed", _RULE_IN_ROWS | {"cu_seqlens": None, "seq_idx": None}, *_rule)
_define("causal_conv", _CONV_IN_ROWS, *_conv)
_define("causal_conv_packed", _CONV_IN_ROWS | {"seq_idx": None}, *_conv)
for _name, _fields, _body, _fake in (
    ("delta_rule", _RULE, _native.delta_rule, lambda v, **_: v.new_empty(v.shape)),
    ("causal_conv", _CONV | {"channel_major": bool}, _native.causal_conv, _conv[2]),
):
    _define(f"{_name}_in_pool", _fields | _POOL, 1, _body, _fake, ("states",))

# Programs that 0.2.0 exported hold this name, with these arguments.
_STORED = (
    *("q", "k", "v", "token_major", "causal_offset", "scale", "attn_mask", "bias", "key_ranges"),
    *("softcap", "sinks", "key_indices", "index_block"),
)
torch.library.define("heedful::attend_rows", _schema({name: _ROWS[name] for name in _STORED}, 1))


@torch.library.impl("heedful::attend_rows", "CompositeImplicitAutograd")  # type: ignore[untyped-decorator]
def _stored_attend_rows(*arguments: Any) -> Any:
    return torch.ops.heedful.attend_rows_with_lse(**dict(zip(_STORED, arguments, strict=False)))[0]


def _flops(operator: str, *arguments: Any) -> int:
    """As PyTorch counts them: both products, for every key of a token's sequence, hidden or not."""
    call = named(operator, arguments)
    q, k, plan = call["q"], call["k"], call.get("plan")
    if plan is None:
        scores = q.shape[0] * q.shape[2] * k.shape[2]
    elif type(plan) is torch.Tensor and not plan.is_meta:
        scores = _native.Plan.from_tensor(plan).scores
    else:
        scores = q.shape[0] * k.shape[:-1].numel() // k.shape[1 if call.get("heads_first") else -2]
    return int(2 * scores * q.shape[1] * (q.shape[-1] + _v_head_dim(**call)))


for _name in ("attend", "attend_rows_with_lse"):
    register_flop_formula(getattr(torch.ops.heedful, _name), get_raw=True)(
        lambda *arguments, out_val, name=_name: _flops(name, *arguments)
    )
for _name in ("delta_rule", "delta_rule_packed", "delta_rule_in_pool"):
    register_flop_formula(getattr(torch.ops.heedful, _name))(
        lambda q, k, v, *_, out_shape: 6 * v.numel() * k[-1]
    )
for _name in ("causal_conv", "causal_conv_packed", "causal_conv_in_pool"):
    register_flop_formula(getattr(torch.ops.heedful, _name))(
        lambda x, weight, *_, out_shape: 2 * x.numel() * weight[-1]
    )
