"""A plan as a tensor of bytes, which is how operators take it.

The tensor holds the whole step, so an exported program needs nothing from the process that made
it. It starts with the number of bytes that are in use.
"""

import functools
import sys
import weakref
from types import ModuleType

from . import _native
from ._arrays import AnyArray, is_array
from ._call import Layout

_PREFIX = 8


def to_tensor(torch: ModuleType, plan: _native.Plan) -> AnyArray:
    buffer = plan.encode(_PREFIX)
    buffer[:_PREFIX] = (len(buffer) - _PREFIX).to_bytes(_PREFIX, "little")
    return torch.frombuffer(buffer, dtype=torch.uint8)


def to_input(torch: ModuleType, plan: _native.Plan) -> AnyArray:
    """Like `to_tensor`. A compiled function takes the next step's too, whatever its length."""
    tensor = to_tensor(torch, plan)
    _sources[id(tensor)] = plan
    weakref.finalize(tensor, _sources.pop, id(tensor))
    if "torch._dynamo" in sys.modules:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def from_tensor(tensor: AnyArray) -> _native.Plan:
    if (plan := _sources.get(id(tensor))) is not None:
        return plan
    tensor = tensor.contiguous()
    size = int.from_bytes(_native.contents(tensor, _PREFIX), "little")
    return _decode(_native.contents(tensor, min(_PREFIX + size, sys.maxsize))[_PREFIX:])


def shared(plan: _native.Plan) -> _native.Plan:
    """The same object for equal plans, and so the same tables on a GPU."""
    return _decode(bytes(plan.encode(0)))


# An operator must run the very plan that it was given, or a refill would miss its graphs.
_sources: dict[int, _native.Plan] = {}

# A step's first layer decodes its plan, and the others find it here.
_decode = functools.lru_cache(maxsize=16)(_native.Plan.decode)


def most_bytes(arrays: list[AnyArray]) -> AnyArray:
    """Room for any plan of a layout's tensors: ten bytes a number, and a few numbers a row."""
    return 128 + sum(10 * x.numel() + 16 * x.shape[0] for x in arrays if x is not None and x.ndim)


def as_tensors(torch: ModuleType, layout: Layout) -> list[AnyArray]:
    """Short rows are filled with entries that name no page, or no key."""
    fillers = {"block_table": -1, "key_ranges": [0, 0]}
    return [
        _as_tensor(torch, value, fillers.get(name))
        for name, value in zip(Layout._fields, layout, strict=True)
    ]


def _as_tensor(torch: ModuleType, value: AnyArray, filler: object) -> AnyArray:
    if value is None:
        return None
    if is_array(value):
        return value if isinstance(value, torch.Tensor) else torch.as_tensor(value, device="cpu")
    if filler is not None:
        width = max([1, *(len(row) for row in value)])
        value = [[*row, *[filler] * (width - len(row))] for row in value]
    return torch.tensor(value, dtype=torch.int64, device="cpu")
