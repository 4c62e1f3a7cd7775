"""A workload, as far as every peer can express it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from . import ComparisonError

FEW_TOKENS = 8
"""Up to this many new tokens on a cached prefix, reading K and V is most of the work."""

_MINIATURE_SCALE = 6
_NOT_IN_ALL_PEERS = ("kv_dtype", "v_head_dim", "softcap", "sinks", "alibi", "mask", "bias")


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

    @classmethod
    def from_fields(cls, file: Path, fields: dict[str, Any], operations: int) -> Self:
        """Takes an entry that Heedful has accepted, and found to have so many operations."""
        given = {key: value for key, value in fields.items() if value is not None}
        counts = ("q_heads", "kv_heads", "head_dim", "window_left", "window_right", "chunk")
        workload = cls(
            file=file,
            name=given["name"],
            dtype=given["dtype"].lower(),
            layers=int(given.get("layers", 1)),
            seqs=tuple((int(tokens), int(keys)) for tokens, keys in given["seqs"] if tokens),
            causal=given.get("causal", False),
            **{key: int(given[key]) for key in counts if key in given},
        )
        where = f"{file}: workload {workload.name!r}"
        for key in filter(given.get, _NOT_IN_ALL_PEERS):
            raise ComparisonError(f"{where} has {key}, which cannot be compared on every peer")
        spans = [workload.visible_keys(p, n) for m, n in workload.seqs for p in range(n - m, n)]
        if not all(spans):
            raise ComparisonError(f"{where} has a token that sees no key; peers give NaN for that")
        ours = 4 * workload.q_heads * workload.head_dim * sum(map(len, spans))
        if ours != operations:
            raise ComparisonError(f"{where} has {ours} operations, but Heedful did {operations}")
        return workload

    def visible_keys(self, position: int, keys: int) -> range:
        """The keys that the token at `position` sees."""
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
