"""What describes a call. The operators' schemas and `heedful.testing` are made from these."""

from typing import Any, NamedTuple, TypeAlias, TypedDict

from ._arrays import Indices, Number, Ranges, SupportsDLPack, Table


class Options(TypedDict, total=False):
    """A layer's optional inputs: see `Plan.run`. `None` is the same as leaving one out."""

    scale: Number | None
    softcap: Number | None
    sinks: SupportsDLPack | None
    alibi_slopes: SupportsDLPack | None
    mask: SupportsDLPack | None
    bias: SupportsDLPack | None
    key_indices: SupportsDLPack | None
    index_block: int | None
    k_scale: Number | None
    v_scale: Number | None
    k_format: str | None
    v_format: str | None
    k_scales: SupportsDLPack | None
    v_scales: SupportsDLPack | None


class RowOptions(TypedDict, total=False):
    """More, for arrays of `[batch, heads, tokens, ..]` with one sequence in each row."""

    # Whether the result is [batch, tokens, heads, dim]. By default it is laid out like the query.
    token_major: bool | None
    # If causal, the last key that the first query sees.
    causal_offset: int | None
    window_left: int | None
    window_right: int | None
    # A mask or a bias, by its type.
    attn_mask: SupportsDLPack | None
    # [batch, tokens, ranges, 2]
    key_ranges: SupportsDLPack | None


# What `_native.attend` reads its record from: any of those options, and what is asked of the call.
Keywords: TypeAlias = dict[str, Any]

OPTIONS = Options.__annotations__
NUMBERS = frozenset(name for name, kind in OPTIONS.items() if kind == Number | None)


class Rules(NamedTuple):
    """Which keys a query sees by position, and whether its bits may depend on a prompt's cuts."""

    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    chunk: int | None = None
    invariant: bool = False


# The rules that decide only how results are rounded.
ROUNDING_RULES = ("invariant",)


class Layout(NamedTuple):
    """Where a step's sequences lie: the arrays of a `Plan`."""

    query_start_loc: Indices
    seq_lens: Indices
    block_table: Table | None = None
    q_offsets: Indices | None = None
    k_offsets: Indices | None = None
    key_ranges: Ranges | None = None
    # Where each sequence's room for packed keys starts, if it may have fewer than that.
    cu_seqlens_k: Indices | None = None


# The arguments that may be lists.
INDICES = frozenset((*Layout._fields, "slot_mapping", "slots", "start_slots", "save_slots"))


def with_one_bias(call: Keywords) -> Keywords:
    """Kernels take one, so an `attn_mask` of floats is added to it."""
    mask, bias = call.get("attn_mask"), call.get("bias")
    if mask is None or bias is None or not mask.is_floating_point():
        return call
    return call | {"attn_mask": None, "bias": bias.float() + mask}
