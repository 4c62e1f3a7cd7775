"""The drop-in's usual call on CPU tensors. The general checks take longer than a short decode."""

import functools
from collections.abc import Callable
from types import ModuleType

from . import _native
from ._arrays import AnyArray
from ._threads import runtime_for


@functools.cache
def plain_attention(torch: ModuleType) -> Callable[..., AnyArray]:
    """A function that gives the result, or None if anything is unusual or something is watching.

    It asks what `is_unwatched` does. PyTorch's names are looked up once, since that is slow too.
    """
    tensor, empty_like, forward_ad = torch.Tensor, torch.empty_like, torch.autograd.forward_ad
    modes, function_mode = (
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
    )
    transforms, tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
    profiling, autocast = torch._C._autograd._profiler_enabled, torch._C._is_any_autocast_enabled
    is_neg, attend_plain = tensor.is_neg, _native.attend_plain

    def is_read_as_it_lies(mask: AnyArray) -> bool:
        return not (mask.requires_grad or is_neg(mask))

    def attend(
        q: AnyArray,
        k: AnyArray,
        v: AnyArray,
        mask: AnyArray,
        causal: bool,
        scale: float | None,
        gqa: bool,
    ) -> AnyArray:
        if (
            not type(q) is type(k) is type(v) is tensor
            or (modes() or function_mode() or transforms() or tracing())
            or (profiling() or autocast() or forward_ad._current_level >= 0)
            or (q.requires_grad or k.requires_grad or v.requires_grad)
            or (is_neg(q) or is_neg(k) or is_neg(v))
            or not q.is_cpu
            or not (mask is None or (type(mask) is tensor and is_read_as_it_lies(mask)))
        ):
            return None
        out = empty_like(q)
        done = attend_plain(
            runtime_for(torch), (q, k, v, out), mask, bool(causal), scale, bool(gqa)
        )
        return out if done else None

    return attend
