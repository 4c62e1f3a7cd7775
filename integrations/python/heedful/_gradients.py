"""The operators' backward passes. Heedful has no kernels for them: PyTorch's get its `lse`."""

import math
from typing import Any

import torch

from ._call import Keywords

_DIFFERENTIABLE = ("q", "k", "v", "attn_mask", "bias")
# What PyTorch's own attention can express, if need be by a dense mask.
_EXPRESSIBLE = {
    *_DIFFERENTIABLE,
    *("scale", "scale_tensor", "token_major"),
    *("mask", "key_ranges", "causal_offset", "window_left", "window_right"),
}


# A compiler traces the backward pass along with the forward one, so only running it may raise.
@torch.library.custom_op("heedful::no_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _no_backward(grad: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise RuntimeError(
        "Heedful has no backward pass for a Plan, merge_states, softcap, sinks, ALiBi, key lists or "
        "linear attention: train with PyTorch's own attention"
    )


_no_backward.register_fake(lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype))


def remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.kinds = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]


def refuse(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    pairs = zip(ctx.needs_input_grad, ctx.kinds, strict=False)
    return tuple(_no_backward(grads[0], *kind) if needed else None for needed, kind in pairs)


def remember_rows(ctx: Any, names: list[str], inputs: tuple[Any, ...], output: Any) -> None:
    remember_shapes(ctx, inputs, output)
    given = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
    tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
    ctx.names, ctx.saved_names = names, [*tensors, "out", "lse"]
    ctx.others = {name: x for name, x in given.items() if name not in tensors}
    ctx.save_for_backward(*tensors.values(), *output)
    ctx.mark_non_differentiable(output[1])


def of_rows(ctx: Any, grad: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    call = ctx.others | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
    out, lse = call.pop("out"), call.pop("lse").transpose(1, 2)
    needs = dict(zip(ctx.names, ctx.needs_input_grad, strict=False))
    needed = {name for name in needs if needs[name]}
    if call.keys() - _EXPRESSIBLE or needed.difference(_DIFFERENTIABLE):
        return refuse(ctx, grad)
    if call.get("token_major"):
        grad, out = grad.transpose(1, 2), out.transpose(1, 2)

    q, k, v = (call[name] for name in "qkv")
    is_alike = q.shape[3] == v.shape[3] and q.dtype == k.dtype == v.dtype
    is_plain = needed <= set("qkv") and "scale_tensor" not in call and not torch.is_grad_enabled()
    can_fuse = q.is_cpu and is_alike and is_plain and q.numel() > 0 and k.numel() > 0
    grads = _fused(call, grad, out, lse) if can_fuse else _written_out(call, grad)
    return tuple(
        grads[name].sum_to_size(call[name].shape).to(call[name].dtype) if needs[name] else None
        for name in needs
    )


def _fused(call: Keywords, grad: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> Keywords:
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in map(call.__getitem__, "qkv"))
    is_causal = call.get("causal_offset") == 0 and "window_left" not in call
    mask = _bias(call | {"causal_offset": None, "window_right": None} if is_causal else call)
    # For a row that sees no key, -inf would give NaN.
    lse = lse.masked_fill(lse == -math.inf, 0)
    grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, lse, 0.0, bool(is_causal), attn_mask=mask, scale=call.get("scale")
    )
    return dict(zip("qkv", grads, strict=True))


def _written_out(call: Keywords, grad: torch.Tensor) -> Keywords:
    """It holds every score at once, as PyTorch does for the calls that its kernel cannot take."""
    groups = (call["k"].shape[1], call["q"].shape[1] // max(call["k"].shape[1], 1))
    q, grad = call["q"].float(), grad.float()
    k, v = (call[name].float().repeat_interleave(groups[1], 1) for name in "kv")
    scale = call.get("scale_tensor", call.get("scale", q.shape[3] ** -0.5))
    scores = q @ k.mT * scale
    if (bias := _bias(call)) is not None:
        scores = scores + bias
    is_blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    of_weights = grad @ v.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
    return {
        "q": of_scores @ k * scale,
        "k": (of_scores.mT @ q * scale).unflatten(1, groups).sum(2),
        "v": (weights.mT @ grad).unflatten(1, groups).sum(2),
        "attn_mask": of_scores,
        "bias": of_scores,
    }


def _bias(call: Keywords) -> torch.Tensor | None:
    """Everything that hides a key or adds to a score, as float32 with four axes."""
    q, tokens, keys = call["q"], call["q"].shape[2], call["k"].shape[2]
    parts = [call[name] != 0 for name in ["mask"] if name in call]
    parts += [call[name] for name in ("attn_mask", "bias") if name in call]
    key, offset = torch.arange(keys, device=q.device), call.get("causal_offset")
    own = torch.arange(tokens, device=q.device)[:, None] + (
        keys - tokens if offset is None else offset
    )
    if (right := call.get("window_right") if offset is None else 0) is not None:
        parts.append(key <= own + right)
    if "window_left" in call:
        parts.append(key >= own - call["window_left"])
    if (ranges := call.get("key_ranges")) is not None:
        parts.append(((ranges[..., :1] <= key) & (key < ranges[..., 1:])).any(2)[:, None])

    bias = q.new_zeros(1, 1, 1, keys, dtype=torch.float32)
    for part in parts:
        bias = bias + part.float() if part.is_floating_point() else bias.where(part, -math.inf)
    return bias.contiguous() if parts else None
