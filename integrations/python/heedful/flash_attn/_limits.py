"""Checking lengths and tables where they are, with no wait for a GPU and under any compiler."""

import torch

from .. import _native
from .._dispatch import needs_operator


def within(values: torch.Tensor, low: int, limit: int, message: str) -> torch.Tensor:
    """The values, which must be from `low` to `limit`. `message` has `{value}` and `{limit}`.

    On a GPU they are clamped instead, and a later call is the error.
    """
    return (_operator if needs_operator(values) else _checked)(values, low, limit, message)


def _checked(values: torch.Tensor, low: int, limit: int, message: str) -> torch.Tensor:
    clamped = values.clamp(low, limit).contiguous()
    if values.is_cuda:
        _native.flag_outside(values.flatten().long(), low, limit, message)
    elif not torch.equal(clamped, values):
        raise ValueError(message.format(value=int(values[clamped != values][0]), limit=limit))
    return clamped


_operator = torch.library.custom_op("heedful::within", _checked, mutates_args=())
_operator.register_fake(lambda values, *_: values.new_empty(values.shape))
