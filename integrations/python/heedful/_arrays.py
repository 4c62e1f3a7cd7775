"""What differs between PyTorch and NumPy. Neither is imported unless the caller has done so."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias, TypeVar


class SupportsDLPack(Protocol):
    """A `torch.Tensor` or a `numpy.ndarray`."""

    def __dlpack_device__(self) -> Any: ...


Array = TypeVar("Array", bound=SupportsDLPack)
Number: TypeAlias = float | SupportsDLPack
Indices: TypeAlias = Sequence[int] | SupportsDLPack
Table: TypeAlias = Sequence[Indices] | SupportsDLPack
Ranges: TypeAlias = Sequence[Sequence[Sequence[int]]] | SupportsDLPack
# Inside the package, which uses only what the two libraries spell alike.
AnyArray: TypeAlias = Any

_HOOKS = ("__torch_function__", "__torch_dispatch__", "__array_ufunc__", "__array_function__")


def library_of(name: str, array: AnyArray) -> ModuleType:
    """The module `torch` or `numpy`. Refuses an array whose memory does not tell its values."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        if array.is_nested or array.layout != torch.strided:
            kind = "nested" if array.is_nested else array.layout
            raise TypeError(f"{name} is a {kind} tensor, but must be a dense one")
        if type(array) is not torch.Tensor and type(array) is not torch.nn.Parameter:
            _check_subclass(name, type(array), torch.Tensor)
        if not (array.is_cpu or array.is_cuda or array.is_meta):
            raise ValueError(f"{name} is on {array.device}, but must be on the CPU or on CUDA")
        return torch
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray):
        if type(array) is not numpy.ndarray:
            _check_subclass(name, type(array), numpy.ndarray)
        return numpy
    kind = type(array).__name__
    raise TypeError(f"{name} is a {kind}, but must be a torch.Tensor or a numpy.ndarray")


def _check_subclass(name: str, kind: type, base: type) -> None:
    # PyTorch's tracers stand in for plain tensors with subclasses, and so does our own mask.
    if kind.__module__.startswith(("torch._subclasses.", "heedful.")):
        return
    for ancestor in kind.__mro__[: kind.__mro__.index(base)]:
        has_hook = any(hook in vars(ancestor) for hook in _HOOKS)
        if (has_hook and ancestor.__name__ != "Parameter") or ancestor.__name__ == "MaskedArray":
            raise TypeError(
                f"{name} is a {kind.__name__}, whose meaning Heedful does not know: "
                f"convert it to a plain {base.__name__}"
            )


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def is_on_gpu(value: object) -> bool:
    return getattr(value, "is_cuda", False)


def on_host(value: AnyArray) -> AnyArray:
    """A copy of a CUDA tensor, which waits for the GPU, and anything else as it is."""
    return value.cpu() if is_on_gpu(value) else value


def is_torch(library: ModuleType) -> bool:
    return library.__name__ == "torch"


def strides(array: AnyArray) -> tuple[int, ...]:
    """In elements or in bytes, so they are good only for comparing."""
    return tuple(array.stride() if hasattr(array, "stride") else array.strides)


def unrepeated(array: AnyArray) -> AnyArray:
    """With size 1 on the outer axes that it is only broadcast along."""
    return array[(*(slice(None if step else 1) for step in strides(array)[:-1]), ...)]


def check_array(name: str, array: AnyArray | None, *axes: str) -> None:
    """Checks an array that may be absent, and that has these axes if any are named."""
    if array is None:
        return
    library_of(name, array)
    if axes and array.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(array.shape)}, but must be [{', '.join(axes)}]")
