"""A workload, as far as the peers can express it."""

import json
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, Self

from . import ComparisonError

FEW_TOKENS = 8
"""Up to this many new tokens on a cached prefix, reading K and V is most of the work."""

_MINIATURE_SCALE = 6
_COUNTS = ("q_heads", "kv_heads", "head_dim", "window_left", "window_right", "chunk")
_SHARED = (*_COUNTS, "name", "dtype", "layers", "seqs", "causal")
_HEEDFULS_OWN = ("page_size", "scale", "invariant", "beside", "at_least")
"""They can make Heedful's work harder, but no peer's."""


class Kind(Enum):
    """What a peer must be able to do."""

    DENSE = auto()
    QUANTIZED = auto()
    SPARSE = auto()

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Kind":
        if any(map(fields.get, ("key_ranges", "key_lists", "mask"))):
            return cls.SPARSE
        return cls.QUANTIZED if fields.get("kv_dtype") else cls.DENSE


@dataclass(frozen=True)
class KeyLists:
    count: int
    block: int
    per_kv_head: bool


@dataclass(frozen=True)
class Workload:
    """One entry of a workloads file. Peers get contiguous K and V, so it has no page size."""

    file: Path
    name: str
    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: str
    layers: int
    seqs: tuple[tuple[int, int], ...]
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    chunk: int | None = None
    kind: Kind = Kind.DENSE
    blocks: str | None = None
    """The format of K and V, if they are in ggml's blocks."""
    first_and_window: tuple[int, int] | None = None
    mask_block: int | None = None
    lists: KeyLists | None = None

    @staticmethod
    def list_file(path: Path) -> list[dict[str, Any]]:
        """The entries of a workloads file, not yet validated."""
        try:
            entries = json.loads(path.read_bytes())
        except ValueError as error:
            raise ComparisonError(f"{path}: {error}") from error
        if not (entries and isinstance(entries, list) and all(type(e) is dict for e in entries)):
            raise ComparisonError(f"{path}: a workloads file must be a JSON list of objects")
        return entries

    @staticmethod
    def obstacle(fields: dict[str, Any]) -> str | None:
        """An option of an entry that no peer is given, if it has one."""
        given = {key for key, value in fields.items() if value} - {*_SHARED, *_HEEDFULS_OWN}
        if str(fields.get("kv_dtype")).lower() in ("q8_0", "q4_0"):
            given.remove("kv_dtype")
        else:
            needs = {"key_ranges": "window", "mask": "block", "key_lists": "count"}
            given -= {k for k, n in needs.items() if type(fields.get(k)) is dict and n in fields[k]}
        return min(given, default=None)

    @classmethod
    def from_fields(cls, file: Path, fields: dict[str, Any], operations: int) -> Self:
        """Takes an entry that Heedful has accepted, and found to have so many operations."""
        given = {key: value for key, value in fields.items() if value is not None}
        where = f"{file}: workload {given['name']!r}"
        if key := cls.obstacle(given):
            raise ComparisonError(f"{where} has {key}, which cannot be compared")
        ranges, mask, lists = map(given.get, ("key_ranges", "mask", "key_lists"))
        workload = cls(
            file=file,
            name=given["name"],
            dtype=given["dtype"].lower(),
            layers=int(given.get("layers", 1)),
            seqs=tuple((int(tokens), int(keys)) for tokens, keys in given["seqs"] if tokens),
            causal=given.get("causal", False),
            kind=Kind.of(given),
            blocks=given.get("kv_dtype", "").lower() or None,
            first_and_window=(int(ranges.get("first", 0)), int(ranges["window"]))
            if ranges
            else None,
            mask_block=int(mask["block"]) if mask else None,
            lists=_key_lists(lists) if lists else None,
            **{key: int(given[key]) for key in _COUNTS if key in given},
        )
        seen = [workload._keys_seen(p, m, n) for m, n in workload.seqs for p in range(n - m, n)]
        if not all(seen):
            raise ComparisonError(f"{where} has a token that sees no key; peers give NaN for that")
        ours = 4 * workload.q_heads * workload.head_dim * sum(seen)
        if ours != operations:
            raise ComparisonError(f"{where} has {ours} operations, but Heedful did {operations}")
        return workload

    def _keys_seen(self, position: int, tokens: int, keys: int) -> int:
        seen = sum(map(len, self.ranges(position, keys)))
        if self.lists is None:
            return seen
        listed = self.lists.count * self.lists.block
        if tokens > 1 or seen < keys or listed > keys:
            raise ComparisonError(
                f"{self.file}: workload {self.name!r} has key_lists, which are compared only in "
                f"decode, on at least {listed} keys that are all visible"
            )
        return listed

    def visible_keys(self, position: int, keys: int) -> range:
        """The keys that causality, windows and chunks show the token at `position`."""
        starts, ends = [0], [keys]
        if self.causal:
            ends.append(position + 1)
        if self.window_left is not None:
            starts.append(position - self.window_left)
        if self.window_right is not None:
            ends.append(position + self.window_right + 1)
        if self.chunk is not None:
            starts.append(position - position % self.chunk)
            ends.append(position - position % self.chunk + self.chunk)
        return range(max(starts), min(ends))

    def ranges(self, position: int, keys: int) -> list[range]:
        """`visible_keys`, less what key ranges or a mask hide. None overlap, but some are empty."""
        shown, parts = self.visible_keys(position, keys), [(0, keys)]
        if self.mask_block:
            start = position - position % self.mask_block
            shown = range(max(shown.start, start), min(shown.stop, start + self.mask_block))
        if self.first_and_window:
            first, window = self.first_and_window
            parts = [
                (0, min(first, position + 1)),
                (max(first, position + 1 - window), position + 1),
            ]
        return [range(max(start, shown.start), min(stop, shown.stop)) for start, stop in parts]

    def is_sliceable(self) -> bool:
        """Whether cutting the queries into slices would let each slice skip some keys."""
        is_local = self.window_left is not None or self.chunk is not None
        return is_local and any(tokens > FEW_TOKENS for tokens, _ in self.seqs)

    def is_foldable(self) -> bool:
        """Whether some sequence gains by treating a group's query heads as rows."""
        is_grouped = self.q_heads > self.kv_heads
        return is_grouped and any(m <= FEW_TOKENS and m < n for m, n in self.seqs)

    def miniature(self) -> Self:
        """One layer with every length cut down alike, for finding hopeless forms cheaply."""

        def cut(length: int) -> int:
            return max(min(length, FEW_TOKENS), length // _MINIATURE_SCALE)

        return replace(
            self,
            layers=1,
            seqs=tuple((cut(tokens), cut(keys)) for tokens, keys in self.seqs),
            window_left=self.window_left and cut(self.window_left),
            window_right=self.window_right and cut(self.window_right),
            chunk=self.chunk and cut(self.chunk),
        )


def _key_lists(fields: dict[str, Any]) -> KeyLists:
    block, per_kv_head = int(fields.get("index_block", 1)), fields.get("per_kv_head", False)
    return KeyLists(int(fields["count"]), block, per_kv_head)
