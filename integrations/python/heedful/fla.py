"""The delta rule under the names of flash-linear-attention (FLA), for inference.

All four functions take the same arguments, and give `(out, final_state)`:

    q, k: `[batch, tokens, k_heads, k_dim]`.
    v: `[batch, tokens, v_heads, v_dim]`, with a multiple of `k_heads` heads. `out` is like it.
    g: The logarithm of the decay: `[batch, tokens, v_heads]`, and for KDA a last axis of `k_dim`.
    beta: `[batch, tokens, v_heads]`, by default ones.
    scale: The factor on the output, by default `k_dim ** -0.5`.
    initial_state: `[sequences, v_heads, k_dim, v_dim]`, by default zeros. It is left as it is.
    output_final_state: Whether to give the final state, in float32, or `None`.
    use_qk_l2norm_in_kernel: Whether each head of Q and K is first scaled to unit length.
    cu_seqlens: `[sequences + 1]`: the bounds of sequences that are packed into a batch of one.
    cu_seqlens_cpu: The same on the CPU, so that a call need not wait for the GPU.
    state_v_first: Whether states are `[sequences, v_heads, v_dim, k_dim]`.

One kernel serves the chunked and the recurrent names, so both give the same bits.
"""

from functools import partial
from typing import Any

import torch

from . import _recurrence
from ._arrays import check_array
from ._checks import check_shape

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]

# FLA's other options, which may be given if they are off.
_UNSERVED = (
    *("A_log", "allow_neg_eigval", "cp_context", "dt_bias", "gk", "gv", "head_first"),
    *("lower_bound", "return_intermediate_states", "safe_gate", "transpose_state_layout"),
    *("use_beta_sigmoid_in_kernel", "use_gate_in_kernel"),
)


def _rule(
    gate_axes: tuple[str, ...],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor | None = None,
    beta: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    check_array("g", g, "batch", "tokens", *gate_axes)
    value_major, on_cpu = options.pop("state_v_first", False), options.pop("cu_seqlens_cpu", None)
    for name, value in options.items():
        if name not in _UNSERVED:
            raise TypeError(f"{name} is not a keyword that heedful.fla knows")
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is given, but Heedful does not serve it")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, but must be a torch.Tensor")
        check_array(name, x, "batch", "tokens", "heads", "dim")
    sequences = q.shape[0]
    if cu_seqlens is not None:
        cu_seqlens = cu_seqlens if on_cpu is None else on_cpu
        check_array("cu_seqlens", cu_seqlens, "sequences + 1")
        if sequences != 1:
            raise ValueError(f"q has a batch of {sequences}, but with cu_seqlens must have 1")
        sequences = cu_seqlens.shape[0] - 1
    if initial_state is not None:
        dims = (v.shape[3], k.shape[3]) if value_major else (k.shape[3], v.shape[3])
        check_shape("initial_state", initial_state, (sequences, v.shape[2], *dims))
    if beta is None:
        beta = v.new_ones(v.shape[:3], dtype=torch.float32)

    call = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "scale": scale}
    call |= {"initial_state": initial_state, "with_state": bool(output_final_state)}
    call |= {"normalize_qk": bool(use_qk_l2norm_in_kernel), "value_major": bool(value_major)}
    call["cu_seqlens"] = cu_seqlens
    out, state = _recurrence.dispatch(_recurrence.delta_rule, "delta_rule", call)
    return out, state if output_final_state else None


# One gate for each head, as in Qwen3.5.
chunk_gated_delta_rule = fused_recurrent_gated_delta_rule = partial(_rule, ("v_heads",))
# One gate for each key channel, as in Kimi Linear.
chunk_kda = fused_recurrent_kda = partial(_rule, ("v_heads", "k_dim"))
