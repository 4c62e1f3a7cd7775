"""The `key_ranges` of common patterns, for a `Plan` with the same first two arguments.

Each function gives nested lists, `[tokens][ranges][2]`, in which a query that needs fewer ranges
than another ends in empty ones. A sequence's last query stands at its last key.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from . import _native
from ._arrays import Indices, SupportsDLPack, check_array, on_host
from ._call import Layout, Rules
from ._checks import check_count
from ._memory import readable

__all__ = ["causal_for", "first_keys_and_window", "from_mask", "from_parents", "from_spans"]

Bounds: TypeAlias = list[list[list[int]]]


def from_spans(
    query_start_loc: Indices, seq_lens: Indices, spans: Sequence[Sequence[Sequence[int]]]
) -> Bounds:
    """Causal attention, except that the tokens of a span all see each other, as an image's do.

    `spans` has a list of half-open `(start, end)` pairs for each sequence. Leave the plan's
    `causal` off, and do not cut a prompt inside a span: a token cannot see keys not yet stored.
    """
    return _step(query_start_loc, seq_lens).ranges_from_spans(spans)


def causal_for(query_start_loc: Indices, seq_lens: Indices, causal: Iterable[bool]) -> Bounds:
    """Causal attention for the sequences whose flag is true. Leave the plan's `causal` off."""
    return _step(query_start_loc, seq_lens).ranges_causal_for([bool(flag) for flag in causal])


def first_keys_and_window(
    query_start_loc: Indices, seq_lens: Indices, first: int, window: int
) -> Bounds:
    """Causal attention to the `first` keys, and to a `window` that ends with the query's own."""
    check_count("first", first, least=0)
    check_count("window", window, least=1)
    return _step(query_start_loc, seq_lens).ranges_first_keys_and_window(first, window)


def from_parents(query_start_loc: Indices, seq_lens: Indices, parents: Indices) -> Bounds:
    """Trees of draft tokens: a new token sees its sequence's context, its ancestors and itself.

    `parents` has an entry for each new token: its parent's index among its own sequence's new
    tokens, or -1 if it follows the context.
    """
    return _step(query_start_loc, seq_lens).ranges_from_parents(on_host(parents))


def from_mask(mask: SupportsDLPack, most_per_query: int = 8) -> Bounds | None:
    """The keys that a `[tokens, keys]` mask shows: true in bool, and 0 rather than -inf in floats.

    The result is `None` if the mask holds any other value, or if a query needs more ranges.
    """
    check_array("mask", mask)
    check_count("most_per_query", most_per_query, least=0)
    return _native.ranges_from_mask(readable(on_host(mask)), most_per_query)


def _step(query_start_loc: Indices, seq_lens: Indices) -> _native.Plan:
    return _native.Plan.packed(Rules(), Layout(query_start_loc, seq_lens).on_host())
