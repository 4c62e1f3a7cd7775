"""The records that the native module takes."""

from typing import NamedTuple

from ._arrays import AnyArray


class Rules(NamedTuple):
    """Which keys a query sees, by position."""

    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    chunk: int | None = None


class Placed(NamedTuple):
    """A sequence in a padded row. Offsets are its first query's and key's positions."""

    row: int
    query_start: int
    query_len: int
    key_start: int
    seq_len: int
    q_offset: int
    k_offset: int


class Call(NamedTuple):
    """One layer's arrays and numbers."""

    q: AnyArray
    k: AnyArray
    v: AnyArray
    # Whether arrays of four axes, the output included, have heads before tokens.
    heads_first: bool
    scale: float | None = None
    mask: AnyArray | None = None
    bias: AnyArray | None = None
    softcap: float | None = None
    sinks: AnyArray | None = None
    alibi_slopes: AnyArray | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0
