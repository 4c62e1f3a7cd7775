"""Linear attention for engines: the gated delta rule, and the causal convolution before it.

Each layer keeps its states in a pool that you own, and a `StateBatch` names each sequence's slot.
The first layer of a step plans it, and the others find that plan. A call that is refused has
changed no state. Tokens after the last sequence give zeros. There is no backward pass.
"""

from typing import Literal, NamedTuple

from . import _native
from ._arrays import Array, Indices, SupportsDLPack
from ._call import Keywords
from ._recurrence import dispatch

__all__ = ["StateBatch", "causal_conv", "delta_rule"]


class StateBatch(NamedTuple):
    """A step's sequences, and the slots of their states in each layer's pool.

    Each field is a list, or an array that is best kept on the CPU. A slot of -1 is none. No slot
    may be written twice, and no sequence may start from a slot that another one writes.

    Attributes:
        query_start_loc: `[sequences + 1]`: where each sequence's tokens start, and where the last
            one's end. With `None`, arrays start with an axis of rows, and each is a sequence.
        slots: `[sequences]`: where each leaves its final state.
        start_slots: `[sequences]`: the state that each continues, by default that in `slots`.
            Give -1 to start from zeros, or another slot to fork it.
        save_slots: `[tokens]`: where to leave the state after each token as well, for a cache of
            prefixes or for drafts that may be rejected.
    """

    query_start_loc: Indices | None = None
    slots: Indices | None = None
    start_slots: Indices | None = None
    save_slots: Indices | None = None


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: SupportsDLPack | None,
    beta: SupportsDLPack | None,
    states: SupportsDLPack | None,
    batch: StateBatch,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    value_major: bool = False,
) -> Array:
    """Gives one layer's output, which is like `v`, and updates its `states` in place.

    Args:
        q, k: `[tokens, k_heads, k_dim]`.
        v: `[tokens, v_heads, v_dim]`. Head `h` reads key head `h // (v_heads // k_heads)`.
        g: The logarithm of the decay: `[tokens, v_heads]`, or `[tokens, v_heads, k_dim]` for KDA.
        beta: `[tokens, v_heads]`. With `None` there is no correction.
        states: `[slots, v_heads, k_dim, v_dim]` in float32.
        scale: The factor on the output, by default `k_dim ** -0.5`.
        normalize_qk: Whether each head of Q and K is first scaled to unit length.
        value_major: Whether `states` is `[slots, v_heads, v_dim, k_dim]`, as in vLLM.
    """
    call = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "states": states, "scale": scale}
    call |= {"normalize_qk": normalize_qk, "value_major": value_major}
    out: Array = dispatch(_native.delta_rule, "delta_rule_in_pool", call | batch._asdict())
    return out


def causal_conv(
    x: Array,
    weight: SupportsDLPack,
    bias: SupportsDLPack | None,
    states: SupportsDLPack | None,
    batch: StateBatch,
    *,
    activation: Literal["silu"] | None = "silu",
    channel_major: bool = False,
) -> Array:
    """Gives one layer's output, which is like `x`, and updates its `states` in place.

    Args:
        x: `[tokens, channels]`. All arrays have its type.
        weight: `[channels, width]`, in which the newest token's is last.
        bias: `[channels]`.
        states: `[slots, width - 1, channels]`: each sequence's last inputs, oldest first.
        channel_major: Whether `states` is `[slots, channels, width - 1]`.
    """
    if activation not in ("silu", None):
        raise ValueError(f"activation is {activation!r}, but must be 'silu' or None")
    call: Keywords = {"x": x, "weight": weight, "bias": bias, "states": states}
    call |= {"silu": activation == "silu", "channel_major": channel_major}
    out: Array = dispatch(_native.causal_conv, "causal_conv_in_pool", call | batch._asdict())
    return out
