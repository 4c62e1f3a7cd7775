"""Reads one of transformers' mask functions as ranges of keys, without calling it.

Everything here is tensor arithmetic on one number for each query, so a compiler can trace it.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._dispatch import is_traced

MaskFunction = Callable[..., Any]
# Each query's first key and the one past its last, as [batch, tokens]. None is no limit.
Range = tuple[torch.Tensor | None, torch.Tensor | None]


class Grid(NamedTuple):
    """The positions that a mask function would be called with."""

    # [batch, tokens]
    queries: torch.Tensor
    # Key i stands at position kv_offset + i.
    kv_offset: int
    kv_length: int
    # [batch, keys]: false for padding.
    real: torch.Tensor | None


def visible_keys(function: MaskFunction, grid: Grid) -> list[Range] | None:
    """Ranges of positions, or None if any part of the function is not one of transformers' own."""
    return _read(function, grid, packed=False, remapped=False)


def as_key_ranges(ranges: list[Range], grid: Grid) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`[batch, tokens, ranges, 2]` in key indices, without the padding at either end of a row.

    Also gives `[batch, 1, 1, keys]` in bool, unless it is known that no padding is left inside.
    """
    first = torch.zeros_like(grid.queries)
    past_last, gaps = first + grid.kv_length, None
    if grid.real is not None:
        flags = grid.real.to(torch.uint8)
        first = first + flags.argmax(-1, keepdim=True)
        past_last = past_last - flags.flip(-1).argmax(-1, keepdim=True)
        if is_traced(torch) or (past_last - first != grid.real.sum(-1, keepdim=True)).any():
            gaps = grid.real[:, None, None, :].clone()

    def index(position: torch.Tensor | None, limit: torch.Tensor) -> torch.Tensor:
        return limit if position is None else (position - grid.kv_offset).clamp(first, past_last)

    pairs = [torch.stack([index(a, first), index(b, past_last)], -1) for a, b in ranges]
    return torch.stack(pairs, 2), gaps


def _read(function: MaskFunction, grid: Grid, packed: bool, remapped: bool) -> list[Range] | None:
    """`packed`: queries see only their own sequence. `remapped`: positions restart in each."""
    maker, held = _closure(function)
    queries = grid.queries
    if maker == "bidirectional_mask_function":
        return [(None, None)]
    if maker == "causal_mask_function":
        return [(None, queries + 1)]
    if maker == "sliding_window_overlay":
        return [(queries - held["sliding_window"] + 1, None)]
    if maker == "sliding_window_bidirectional_overlay":
        return [(queries - held["sliding_window"], queries + held["sliding_window"] + 1)]
    if maker == "chunked_overlay":
        start = queries - (queries - held["left_padding"][:, None]) % held["chunk_size"]
        return [(start, start + held["chunk_size"])]
    if maker == "blockwise_overlay" and not remapped:
        return _own_group(held["block_sequence_ids"], grid, negative_is_none=True)
    if maker == "packed_sequence_mask_function" and not remapped:
        return _own_group(held["packed_sequence_mask"], grid, negative_is_none=False)
    # Positions are consecutive only within a packed sequence.
    if maker == "remap_positions_for_packed_sequence" and packed and not remapped:
        positions = held["position_ids"].gather(1, queries)
        ranges = _read(held["mask_function"], grid._replace(queries=positions), packed, True)
        shift = queries - positions
        return ranges and [(_plus(start, shift), _plus(end, shift)) for start, end in ranges]
    if maker in ("and_masks", "or_masks") and held["mask_functions"]:
        parts = held["mask_functions"]
        if maker == "and_masks" and len(parts) == 2:
            packed = packed or _closure(parts[1])[0] == "packed_sequence_mask_function"
        read = [_read(part, grid, packed, remapped) for part in parts]
        known = [ranges for ranges in read if ranges is not None]
        if len(known) == len(parts):
            return functools.reduce(_both if maker == "and_masks" else operator.add, known)
    return None


def _closure(function: MaskFunction) -> tuple[str, dict[str, Any]]:
    """The name of the function in masking_utils that made this one, and the values that it holds."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return "", {}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    held = dict(zip(function.__code__.co_freevars, cells, strict=True))
    return function.__qualname__.partition(".")[0], held


def _own_group(ids: torch.Tensor, grid: Grid, negative_is_none: bool) -> list[Range] | None:
    """The real keys whose id is the query's. They are one range unless the group is scattered."""
    rows = torch.arange(grid.queries.shape[0])[:, None]
    wanted = ids[rows, grid.queries].long()
    keys = ids[rows, torch.arange(grid.kv_length) + grid.kv_offset].long()
    real = torch.ones_like(keys, dtype=torch.bool) if grid.real is None else grid.real
    in_order, order = keys.masked_fill(~real, torch.iinfo(torch.long).max).sort(stable=True)
    left = torch.searchsorted(in_order, wanted)
    right = torch.searchsorted(in_order, wanted, right=True)
    found = (right > left) & (wanted >= 0) if negative_is_none else right > left
    first = order.gather(1, left.clamp(max=grid.kv_length - 1))
    last = order.gather(1, (right - 1).clamp(min=0))

    ranks = real.cumsum(-1)
    is_whole = (~found | (ranks.gather(1, last) - ranks.gather(1, first) + 1 == right - left)).all()
    if is_traced(torch):
        torch._assert_async(is_whole, "Heedful compiles only spans whose tokens are consecutive")
    elif not is_whole:
        return None
    return [(first + grid.kv_offset, torch.where(found, last + 1, first) + grid.kv_offset)]


def _both(ours: list[Range], theirs: list[Range]) -> list[Range]:
    def tighter(pick: Any, a: torch.Tensor | None, b: torch.Tensor | None) -> torch.Tensor | None:
        return b if a is None else a if b is None else pick(a, b)

    return [
        (tighter(torch.maximum, a[0], b[0]), tighter(torch.minimum, a[1], b[1]))
        for a in ours
        for b in theirs
    ]


def _plus(bound: torch.Tensor | None, shift: torch.Tensor) -> torch.Tensor | None:
    return None if bound is None else bound + shift
