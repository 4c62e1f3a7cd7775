"""The records that the native module takes. The operators list the same fields, in this order."""

from typing import NamedTuple

from ._arrays import AnyArray, Indices, Ranges, Table, on_host


class Rules(NamedTuple):
    """Which keys a query sees by position, and whether its bits may depend on a prompt's cuts."""

    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    chunk: int | None = None
    invariant: bool = False


class Layout(NamedTuple):
    """Where a step's sequences lie: the arrays of a `Plan`."""

    query_start_loc: Indices
    seq_lens: Indices
    block_table: Table | None = None
    q_offsets: Indices | None = None
    k_offsets: Indices | None = None
    key_ranges: Ranges | None = None

    def on_host(self) -> "Layout":
        """The planner runs on the CPU."""
        return Layout._make(map(on_host, self))


class Call(NamedTuple):
    """One layer's arrays and numbers."""

    q: AnyArray
    k: AnyArray
    v: AnyArray
    # Whether arrays of four axes, the output included, have heads before tokens.
    heads_first: bool
    scale: float | None = None
    softcap: float | None = None
    sinks: AnyArray = None
    alibi_slopes: AnyArray = None
    mask: AnyArray = None
    bias: AnyArray = None
    key_indices: AnyArray = None
    index_block: int = 1
    k_scale: float = 1.0
    v_scale: float = 1.0
    k_format: str | None = None
    v_format: str | None = None
    k_scales: AnyArray = None
    v_scales: AnyArray = None


class RowsCall(NamedTuple):
    """A call whose arrays are `[batch, heads, tokens, ..]`, with one sequence in each row."""

    q: AnyArray
    k: AnyArray
    v: AnyArray
    # Whether the result is [batch, tokens, heads, dim], and not [batch, heads, tokens, dim].
    token_major: bool
    # If causal, the last key that the first query sees.
    causal_offset: int | None = None
    scale: float | None = None
    # In bool, or added to the scores.
    attn_mask: AnyArray = None
    bias: AnyArray = None
    # [batch, tokens, ranges, 2]
    key_ranges: AnyArray = None
    softcap: float | None = None
    sinks: AnyArray = None
    key_indices: AnyArray = None
    index_block: int = 1


class Written(NamedTuple):
    """What `append` writes for K, or for V."""

    new: AnyArray
    cache: AnyArray
    scale: float
    format: str | None
    scales: AnyArray
