"""What transformers gets for a mask: a plan, in the guise of a tensor."""

import functools
import itertools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from .. import _native
from .._call import Placed
from ._pattern import Pattern, recognise


class StepMask(torch.Tensor):
    """One step's mask. Padding, windows and chunks are lengths and key ranges in its `plan`.

    It has the shape and type of eager attention's `[batch, 1, tokens, keys]` mask, but no memory.
    A model that computes with the mask itself gets eager's values, which are only then built.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type["StepMask"], **arguments: Any) -> Any:
        shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        dtype, device = arguments.get("dtype", torch.float32), arguments.get("device", "cpu")
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(self, **arguments: Any) -> None:
        """Takes what transformers gives to every mask function."""
        # A static cache counts in tensors, which it advances before the layers run.
        offsets = {name: int(arguments.get(name, 0)) for name in ("q_offset", "kv_offset")}
        never_none = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        self._arguments = arguments | offsets | never_none
        # Eager's mask, once the model has used it, and so may have changed it in place.
        self.materialised: torch.Tensor | None = None
        # None if only a dense mask can say which keys are visible.
        self.plan: _native.Plan | None = None
        # [batch, 1, 1, keys], if padding leaves gaps that lengths cannot express.
        self.real_keys: torch.Tensor | None = None

        pattern = recognise(arguments.get("mask_function", masking_utils.causal_mask_function))
        padding = arguments.get("attention_mask")
        if pattern is None or (padding is not None and padding.shape[:-1] != self.shape[:1]):
            return
        if pattern.sequence_ids is None:
            self.plan = _native.Plan.padded(pattern.rules, self._padded_rows(pattern, padding))
        elif padding is None and self.shape[2] == self.shape[3] and not any(offsets.values()):
            self.plan = _native.Plan.padded(pattern.rules, _packed_rows(pattern))

    @functools.cached_property
    def visible(self) -> torch.Tensor:
        """The dense mask, in bool."""
        return masking_utils.sdpa_mask(**self._arguments)

    def _padded_rows(self, pattern: Pattern, padding: torch.Tensor | None) -> list[Placed]:
        batch, _, tokens, keys = self.shape
        q_offset, kv_offset = self._arguments["q_offset"], self._arguments["kv_offset"]
        starts, lens = [0] * batch, [keys] * batch
        if padding is not None:
            # A static cache has more keys than the padding covers; those are not real either.
            real = masking_utils.prepare_padding_mask(padding, keys, kv_offset)
            real = real[:, kv_offset : kv_offset + keys].bool()
            seen = real.cumsum(-1)
            first, count = (seen == 0).sum(-1), real.sum(-1)
            before_last = (seen < count[:, None]).sum(-1)
            if ((before_last + 1 - first == count) | (count == 0)).all():
                starts, lens = first.tolist(), count.tolist()
            else:
                self.real_keys = real[:, None, None, :]
        origins = _chunk_starts(pattern, batch)
        # Padding tokens stay queries: eager gives them values, and cross attention has no others.
        return [
            Placed(row, 0, tokens, start, count, q_offset - origin, kv_offset + start - origin)
            for row, (start, count, origin) in enumerate(zip(starts, lens, origins, strict=True))
        ]

    def _materialise(self) -> torch.Tensor:
        if self.materialised is None:
            self.materialised = masking_utils.eager_mask(**self._arguments).contiguous()
        return self.materialised

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._materialise, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:
        return f"StepMask(shape={list(self.shape)})"


def _chunk_starts(pattern: Pattern, batch: int) -> list[int]:
    return [0] * batch if pattern.chunk_starts is None else list(pattern.chunk_starts.tolist())


def _packed_rows(pattern: Pattern) -> list[Placed]:
    """A sequence for each run of tokens with one id."""
    assert pattern.sequence_ids is not None
    sequences, rows = [], pattern.sequence_ids.tolist()
    for row, (ids, origin) in enumerate(zip(rows, _chunk_starts(pattern, len(rows)), strict=True)):
        start = 0
        for _, run in itertools.groupby(ids):
            count = len(list(run))
            first = start if pattern.position_ids is None else int(pattern.position_ids[row, start])
            sequences.append(
                Placed(row, start, count, start, count, first - origin, first - origin)
            )
            start += count
    return sequences
