"""The `key_ranges` of common patterns, for a `Plan` with the same first two arguments.

Each function gives nested lists, `[tokens][ranges][2]`, in which a query that needs fewer ranges
than another ends in empty ones. A sequence's last query stands at its last key.

Spans and trees remember what they are, so that a plan's `causal` and windows mean the right thing
beside them. An array that is made of them is only ranges, which those rules simply cut.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from . import _native
from ._arrays import AnyArray, Indices, SupportsDLPack, library_of, on_host
from ._call import Layout, Rules
from ._checks import check_count

__all__ = ["causal_for", "first_keys_and_window", "from_mask", "from_parents", "from_spans"]

Bounds: TypeAlias = list[list[list[int]]]


class _Spans(Bounds):
    pattern = "spans"


class _Tree(Bounds):
    pattern = "tree"


def from_spans(
    query_start_loc: Indices, seq_lens: Indices, spans: Sequence[Sequence[Sequence[int]]]
) -> Bounds:
    """Causal attention, except that the tokens of a span all see each other, as an image's do.

    `spans` has a list of half-open `(start, end)` pairs for each sequence. A step that ends
    inside a span is an error, since a token cannot see keys that are not yet stored.
    """
    return _Spans(_lists(_step(query_start_loc, seq_lens).ranges_from_spans(spans)))


def causal_for(query_start_loc: Indices, seq_lens: Indices, causal: Iterable[bool]) -> Bounds:
    """Causal attention for the sequences whose flag is true, and full attention for the others."""
    flags = [bool(flag) for flag in causal]
    return _Spans(_lists(_step(query_start_loc, seq_lens).ranges_causal_for(flags)))


def first_keys_and_window(
    query_start_loc: Indices, seq_lens: Indices, first: int, window: int
) -> Bounds:
    """Causal attention to the `first` keys, and to a `window` that ends with the query's own."""
    check_count("first", first, least=0)
    check_count("window", window, least=1)
    return _lists(_step(query_start_loc, seq_lens).ranges_first_keys_and_window(first, window))


def from_parents(query_start_loc: Indices, seq_lens: Indices, parents: Indices) -> Bounds:
    """Trees of draft tokens: a new token sees its sequence's context, its ancestors and itself.

    `parents` has an entry for each new token: its parent's index among its own sequence's new
    tokens, or -1 if it follows the context.
    """
    return _Tree(_lists(_step(query_start_loc, seq_lens).ranges_from_parents(parents)))


def from_mask(mask: SupportsDLPack, most_per_query: int = 8) -> Bounds | None:
    """The keys that a `[tokens, keys]` mask shows: true or 1, and 0 rather than -inf in floats.

    The result is `None` if the mask holds any other value, or if a query needs more ranges.
    """
    check_count("most_per_query", most_per_query, least=0)
    library = library_of("mask", mask)
    values: AnyArray = on_host(mask)
    if values.dtype in (library.int64, library.int32, library.uint8):
        values = values != 0
    packed = _native.ranges_from_mask(values, most_per_query)
    return None if packed is None else _lists(packed)


def _step(query_start_loc: Indices, seq_lens: Indices) -> _native.Plan:
    return _native.Plan(Rules(), Layout(query_start_loc, seq_lens), None, False)


def _lists(packed: "_native.Packed") -> Bounds:
    shape, bounds = packed
    lists: AnyArray = memoryview(bounds).cast("I", shape).tolist() if bounds else []
    return lists  # type: ignore[no-any-return]
