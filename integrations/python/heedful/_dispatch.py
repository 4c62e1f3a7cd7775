"""The choice between the native module and PyTorch's dispatcher.

An operator written in Python costs more than a short decode does. So a call goes straight to the
kernels unless something would notice: a compiler, a mode, the profiler or autograd.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from types import ModuleType

from . import _native
from ._arrays import AnyArray, check_array, is_array
from ._call import INDICES, NUMBERS, Keywords, with_one_bias


def needs_operator(*arguments: AnyArray) -> bool:
    """The first argument is the query. The others may be other things than arrays."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    return bool(torch.compiler.is_dynamo_compiling()) or _watcher(torch)(arguments)


def is_left_alone(*arguments: AnyArray) -> bool:
    """Whether a call needs no operator, and no cast for `torch.autocast` either."""
    torch = sys.modules.get("torch")
    return torch is None or not (
        torch.compiler.is_dynamo_compiling()
        or torch._C._is_any_autocast_enabled()
        or _watcher(torch)(arguments)
    )


@functools.cache
def _watcher(torch: ModuleType) -> Callable[[tuple[AnyArray, ...]], bool]:
    """PyTorch's names are looked up once, since that would show in a short decode."""
    tensor, forward_ad, has_grad = torch.Tensor, torch.autograd.forward_ad, torch.is_grad_enabled
    modes, transforms = (
        torch._C._len_torch_dispatch_stack,
        torch._C._are_functorch_transforms_active,
    )
    function_mode, tracing = torch._C._is_torch_function_mode_enabled, torch._C._is_tracing
    profiling, no_arrays = torch._C._autograd._profiler_enabled, {type(None), bool, int, float}

    def is_watched(arguments: tuple[AnyArray, ...]) -> bool:
        if type(query := arguments[0]) is not tensor and not isinstance(query, tensor):
            return False
        if forward_ad._current_level >= 0:
            _refuse_tangents(torch, arguments)
        if modes() or function_mode() or transforms() or tracing() or profiling() or query.is_meta:
            return True
        for argument in arguments:
            if (kind := type(argument)) is not tensor:
                # Asking whether a number is a tensor is slow.
                if kind in no_arrays or not isinstance(argument, tensor):
                    continue
                # Fake tensors stay fake outside their mode.
                if kind.__torch_dispatch__ is not tensor.__torch_dispatch__:
                    return True
            if argument.requires_grad and has_grad():
                return True
        return False

    return is_watched


def _refuse_tangents(torch: ModuleType, arguments: Iterable[AnyArray]) -> None:
    """An operator with no rule for them would drop them."""
    tensors = (argument for argument in arguments if isinstance(argument, torch.Tensor))
    if any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("Heedful has no forward-mode derivative")


def is_traced(torch: ModuleType) -> bool:
    """Whether operators are being recorded or intercepted, so that tensors may have no values."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def operators() -> AnyArray:
    """`torch.ops.heedful`, registered by now even if Heedful was imported before PyTorch."""
    import heedful.ops  # noqa: F401

    return sys.modules["torch"].ops.heedful


def for_operator(fields: Keywords) -> Keywords:
    """As keywords: lists and arrays become tensors, and a number in one has a name of its own."""
    torch, keywords = sys.modules["torch"], {}
    for name, value in fields.items():
        if value is None:
            continue
        if is_array(value):
            check_array(name, value)
            value = (
                value if isinstance(value, torch.Tensor) else torch.as_tensor(value, device="cpu")
            )
            name = f"{name}_tensor" if name in NUMBERS else name
        elif name in INDICES:
            value = torch.tensor(value, device="cpu")
        keywords[name] = value
    return keywords


def attend_rows(
    q: AnyArray, k: AnyArray, v: AnyArray, call: Keywords, with_lse: bool = False
) -> tuple[AnyArray, AnyArray]:
    """For four axes that need no broadcasting. `lse` is `[batch, tokens, heads]`."""
    state: AnyArray
    if needs_operator(q, k, v, *call.values()):
        state = operators().attend_rows_with_lse(**for_operator({"q": q, "k": k, "v": v} | call))
    else:
        state = _native.attend(None, q, k, v, with_one_bias(call) | {"with_lse": with_lse})
    return state[0], state[1]
