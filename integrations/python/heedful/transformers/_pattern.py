"""Reads one of transformers' mask functions as rules on positions, without calling it."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .._call import Rules

MaskFunction = Callable[..., Any]


@dataclasses.dataclass
class Pattern:
    rules: Rules
    # [batch]: the position at which each row's first chunk starts.
    chunk_starts: torch.Tensor | None = None
    # [batch, tokens], for rows that hold several sequences: each token's sequence and position.
    sequence_ids: torch.Tensor | None = None
    position_ids: torch.Tensor | None = None


def recognise(mask_function: MaskFunction) -> Pattern | None:
    """The pattern, or None if any part of the function is not one of transformers' own."""
    pattern = Pattern(Rules())
    if not _add(pattern, mask_function):
        return None
    # Positions are consecutive only within a packed sequence.
    return None if pattern.position_ids is not None and pattern.sequence_ids is None else pattern


def _add(pattern: Pattern, function: MaskFunction) -> bool:
    """Narrows `pattern` by `function`. The closures that masking_utils makes hold the numbers."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return False
    maker = function.__qualname__.partition(".")[0]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    rules = pattern.rules
    match maker, dict(zip(function.__code__.co_freevars, cells, strict=True)):
        case "bidirectional_mask_function", _:
            pass
        case "causal_mask_function", _:
            pattern.rules = rules._replace(causal=True)
        case "sliding_window_overlay", {"sliding_window": int(keys)} if keys > 0:
            pattern.rules = rules._replace(window_left=_least(rules.window_left, keys - 1))
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(reach)} if reach >= 0:
            left, right = _least(rules.window_left, reach), _least(rules.window_right, reach)
            pattern.rules = rules._replace(window_left=left, window_right=right)
        case "chunked_overlay", {"chunk_size": int(size), "left_padding": starts} if (
            not rules.chunk
        ):
            pattern.rules, pattern.chunk_starts = rules._replace(chunk=size), starts
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids}:
            is_first, pattern.sequence_ids = pattern.sequence_ids is None, ids
            return is_first
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": ids}:
            is_first, pattern.position_ids = pattern.position_ids is None, ids
            return is_first and _add(pattern, inner)
        case "and_masks", {"mask_functions": parts}:
            return all(_add(pattern, part) for part in parts)
        case _:
            return False
    return True


def _least(limit: int | None, other: int) -> int:
    return other if limit is None else min(limit, other)
