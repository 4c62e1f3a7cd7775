"""A workload as `heedful bench --dry-run --json` prints it, and what the peers make of that."""

from enum import Enum, auto
from types import SimpleNamespace
from typing import Self

FEW_TOKENS = 8
"""Up to this many new tokens on a cached prefix, reading K and V is most of the work."""
GGML_BLOCKS = {"q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20}
"""Each block format's number in ggml."""

_MINIATURE_SCALE = 6
_LOCAL = ("window_left", "window_right", "chunk")
RULES = ("causal", *_LOCAL)
_SHARED = (*RULES, "q_heads", "kv_heads", "head_dim", "dtype", "layers", "seqs")
_HEEDFULS_OWN = ("page_size", "scale", "invariant")
"""They can make Heedful's work harder, but no peer's."""
_ABOUT = ("file", "name", "beside", "at_least", "operations", "bytes", "ranges_per_query")
_SPARSE = {"key_ranges": "window", "mask": "block", "key_lists": "count"}
"""Each sparse option, and the key of the one form of it that is compared."""


class Kind(Enum):
    """What a peer must be able to do."""

    DENSE = auto()
    QUANTIZED = auto()
    SPARSE = auto()
    LINEAR = auto()
    """The delta rule, or its convolution."""


class Workload(SimpleNamespace):
    """Its attributes are the row's fields, and the `file` that it is from."""

    @property
    def blocks(self) -> str | None:
        """The format of K and V, if they are in ggml's blocks."""
        return self.kv_dtype if self.kv_dtype in GGML_BLOCKS else None

    @property
    def kind(self) -> Kind:
        if hasattr(self, "operation"):
            return Kind.LINEAR
        if any(getattr(self, option) for option in _SPARSE):
            return Kind.SPARSE
        return Kind.QUANTIZED if self.blocks else Kind.DENSE

    def obstacle(self) -> str | None:
        """An option that no peer is given, if it has one."""
        fields = vars(self)
        if self.kind is Kind.LINEAR:
            return "head_map" if fields.get("head_map") == "tiled" else None
        usual = {"v_head_dim": self.head_dim, "kv_dtype": self.blocks or self.dtype}
        given = {key for key, value in fields.items() if value and value != usual.get(key)}
        given -= {*_SHARED, *_HEEDFULS_OWN, *_ABOUT}
        if not self.blocks:
            given -= {
                k for k, form in _SPARSE.items() if type(fields[k]) is dict and form in fields[k]
            }
        if any(tokens > keys for tokens, keys in self.seqs):
            given.add("more new tokens than keys")
        return min(given, default=None)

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

    def is_sliceable(self) -> bool:
        """Whether cutting the queries into slices would let each slice skip some keys."""
        is_local = self.window_left is not None or self.chunk is not None
        return is_local and any(tokens > FEW_TOKENS for tokens, _ in self.seqs)

    def is_foldable(self) -> bool:
        """Whether some sequence gains by treating a group's query heads as rows."""
        has_few = any(m <= FEW_TOKENS and m < n for m, n in self.seqs)
        return has_few and bool(self.q_heads > self.kv_heads)

    def changed(self, **fields: object) -> Self:
        return type(self)(**vars(self) | fields)

    def miniature(self) -> Self:
        """One layer with every length cut down alike, for finding hopeless forms cheaply."""

        def cut(length: int) -> int:
            return max(min(length, FEW_TOKENS), length // _MINIATURE_SCALE)

        local = {rule: cut(getattr(self, rule)) for rule in _LOCAL if getattr(self, rule)}
        return self.changed(layers=1, seqs=[(cut(m), cut(n)) for m, n in self.seqs], **local)
