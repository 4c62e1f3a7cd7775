"""When a call must go through PyTorch's dispatcher.

An operator written in Python costs more than a short decode does. So a call goes straight to the
kernels unless something would notice: a compiler, a mode, the profiler or autograd.
"""

from collections.abc import Iterable
from types import ModuleType

from ._arrays import AnyArray, is_torch

_NUMBERS = frozenset([type(None), bool, int, float])


def is_traced(torch: ModuleType) -> bool:
    """Whether operators are being recorded or intercepted, so that tensors may have no values."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_unwatched(torch: ModuleType) -> bool:
    """Whether a call on plain tensors that need no gradient may skip the dispatcher."""
    return not (
        is_traced(torch)
        or torch._C._autograd._profiler_enabled()
        or torch.autograd.forward_ad._current_level >= 0
    )


def needs_operator(library: ModuleType, arguments: Iterable[AnyArray]) -> bool:
    """`library` is the query's. `arguments` may hold other things than tensors."""
    if not is_torch(library):
        return False
    if not is_unwatched(library):
        if library.autograd.forward_ad._current_level >= 0:
            _refuse_tangents(library, arguments)
        return True
    tensor = library.Tensor
    for argument in arguments:
        # Asking whether a number is a tensor is slow.
        if type(argument) in _NUMBERS or not isinstance(argument, tensor):
            continue
        # Fake tensors stay fake outside their mode.
        if type(argument).__torch_dispatch__ is not tensor.__torch_dispatch__ or (
            argument.requires_grad and library.is_grad_enabled()
        ):
            return True
    return False


def _refuse_tangents(torch: ModuleType, arguments: Iterable[AnyArray]) -> None:
    """An operator with no rule for them would drop them."""
    tensors = (argument for argument in arguments if isinstance(argument, torch.Tensor))
    if any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("Heedful is for inference, and has no forward-mode derivative")


def for_operator(torch: ModuleType, arguments: Iterable[AnyArray]) -> list[AnyArray]:
    """The arguments, with any NumPy arrays among them as tensors."""
    return [
        torch.as_tensor(x, device="cpu") if type(x).__name__ == "ndarray" else x for x in arguments
    ]


def operators(torch: ModuleType) -> AnyArray:
    """`torch.ops.heedful`, registered by now even if Heedful was imported before PyTorch."""
    import heedful.ops  # noqa: F401

    return torch.ops.heedful
