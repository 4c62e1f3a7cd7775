"""Joining results that were computed over disjoint sets of keys."""

from collections.abc import Sequence

from . import _native
from ._arrays import AnyArray, Array, check_array, library_of
from ._dispatch import for_operator, needs_operator, operators


def merge_states(
    outs: Array | Sequence[Array], lses: Array | Sequence[Array]
) -> tuple[Array, Array]:
    """Gives the `(out, lse)` of attending to all the states' keys at once.

    `outs` is `[states, tokens, heads, dim]` and `lses` is `[states, tokens, heads]`, or each is a
    list of states, as `Plan.run_with_lse` returns them. A state with no visible key adds nothing:
    its `lse` is -inf, or +inf as FlashAttention 2 marks it. A sink counts once for each state that
    was computed with it, so give it to just one.
    """
    states = {"outs": _stacked("outs", outs), "lses": _stacked("lses", lses)}
    if needs_operator(*states.values()):
        check_array("outs", states["outs"], "states", "tokens", "heads", "dim")
        out, lse = operators().merge_states(**for_operator(states))
    else:
        out, lse = _native.merge_states(**states)
    return out, lse


def _stacked(name: str, states: AnyArray) -> AnyArray:
    if not isinstance(states, Sequence):
        return states
    libraries = [library_of(f"{name}[{index}]", state) for index, state in enumerate(states)]
    shapes = [tuple(state.shape) for state in states]
    if not shapes or any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"{name} has states of shapes {shapes}, but must have one shape")
    return libraries[0].stack(list(states))
