"""The bodies of linear attention's operators, and the choice between them and the dispatcher.

These take tensors of `[batch, tokens, ..]`, and leave the state that they are given as it is. The
operators `in_pool` are the native functions themselves.
"""

from collections.abc import Callable
from typing import Any

from . import _native
from ._arrays import AnyArray
from ._call import Keywords
from ._checks import check_shape
from ._dispatch import for_operator, needs_operator, operators


def dispatch(body: Callable[..., Any], operator: str, call: Keywords) -> Any:
    """Runs `body`, through its operator if anything would notice."""
    if not needs_operator(*call.values()):
        return body(**call)
    is_packed = call.get("cu_seqlens") is not None or call.get("seq_idx") is not None
    return getattr(operators(), f"{operator}_packed" if is_packed else operator)(
        **for_operator(call)
    )


def delta_rule(
    with_state: bool = False, cu_seqlens: AnyArray = None, seq_idx: AnyArray = None, **call: Any
) -> tuple[AnyArray, AnyArray]:
    """There is a state for each of `cu_seqlens`' sequences, or else for each row."""
    states = _empty_states(with_state=with_state, cu_seqlens=cu_seqlens, **call)
    batch = _batch(call["v"], call.get("initial_state"), with_state, cu_seqlens, seq_idx)
    return _native.delta_rule(states=states if with_state else None, **batch, **call), states


def causal_conv(seq_idx: AnyArray = None, **call: Any) -> AnyArray:
    """`initial_state` is `[batch, channels, width - 1]`."""
    batch = _batch(call["x"], call.get("initial_state"), False, None, seq_idx)
    return _native.causal_conv(channel_major=True, **batch, **call)


def empty_out_and_state(v: AnyArray, **call: Any) -> tuple[AnyArray, AnyArray]:
    return v.new_empty(v.shape), _empty_states(v=v, **call)


def _empty_states(
    k: AnyArray,
    v: AnyArray,
    with_state: bool = False,
    value_major: bool = False,
    cu_seqlens: AnyArray = None,
    **_: Any,
) -> AnyArray:
    import torch

    count = v.shape[0] if cu_seqlens is None else cu_seqlens[1:].shape[0]
    dims = (v.shape[3], k.shape[3]) if value_major else (k.shape[3], v.shape[3])
    return v.new_empty(count if with_state else 0, v.shape[2], *dims, dtype=torch.float32)


def _batch(
    x: AnyArray, initial: AnyArray, with_state: bool, cu_seqlens: AnyArray, seq_idx: AnyArray
) -> Keywords:
    """In `seq_idx`, each run of one number is a sequence, and a row's state passes its two ends."""
    rows, tokens = x.shape[:2]
    first = last = list(range(rows if cu_seqlens is None else len(cu_seqlens) - 1))
    if seq_idx is not None and rows * tokens > 0:
        check_shape("seq_idx", seq_idx, (rows, tokens))
        is_start = seq_idx.diff(prepend=seq_idx[:, :1] - 1) != 0
        cu_seqlens = [*is_start.flatten().nonzero()[:, 0].tolist(), rows * tokens]
        first = [-1 if start % tokens else start // tokens for start in cu_seqlens[:-1]]
        last = [-1 if end % tokens else end // tokens - 1 for end in cu_seqlens[1:]]
    return {
        "cu_seqlens": cu_seqlens,
        "slots": last if with_state else None,
        "start_slots": [-1] * len(first) if initial is None else first,
    }
