"""Joining results that were computed over disjoint sets of keys."""

from collections.abc import Sequence

from . import _native
from ._arrays import AnyArray, Array, as_float32, check_rank, empty, for_inference, library_of
from ._threads import runtime_for


def merge_states(
    outs: Array | Sequence[Array], lses: Array | Sequence[Array]
) -> tuple[Array, Array]:
    """Gives the `(out, lse)` of attending to all the states' keys at once.

    `outs` is `[states, tokens, heads, dim]` and `lses` is `[states, tokens, heads]`, or each is a
    list of states, as `Plan.run_with_lse` returns them. A state with no visible key adds nothing.
    A sink counts once for each state that was computed with it, so give it to just one.
    """
    all_outs, all_lses = _stacked("outs", outs), _stacked("lses", lses)
    check_rank("outs", all_outs, "states", "tokens", "heads", "dim")
    check_rank("lses", all_lses, "states", "tokens", "heads")
    library = library_of("outs", all_outs)
    out = empty(library, all_outs, *all_outs.shape[1:])
    lse = library.empty(all_outs.shape[1:3], dtype=library.float32, device="cpu")
    _native.merge_states(runtime_for(library), all_outs, as_float32("lses", all_lses), out, lse)
    return out, lse


def _stacked(name: str, states: AnyArray) -> AnyArray:
    if not isinstance(states, Sequence):
        return for_inference(name, states)
    states = [for_inference(f"{name}[{index}]", state) for index, state in enumerate(states)]
    shapes = {tuple(state.shape) for state in states}
    if len(shapes) != 1:
        raise ValueError(f"{name} has states of shapes {sorted(shapes)}, but must have one shape")
    return library_of(name, states[0]).stack(states)
