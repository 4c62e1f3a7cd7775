"""What differs between PyTorch and NumPy. Neither is imported unless the caller has done so."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias, TypeVar


class SupportsDLPack(Protocol):
    """A `torch.Tensor` or a `numpy.ndarray`."""

    def __dlpack_device__(self) -> Any: ...


Array = TypeVar("Array", bound=SupportsDLPack)
Indices: TypeAlias = Sequence[int] | SupportsDLPack
Table: TypeAlias = Sequence[Indices] | SupportsDLPack
# Inside the package, which uses only what the two libraries spell alike.
AnyArray: TypeAlias = Any


def library_of(name: str, array: object) -> ModuleType:
    """The module `torch` or `numpy`."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return torch
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray):
        return numpy
    kind = type(array).__name__
    raise TypeError(f"{name} is a {kind}, but must be a torch.Tensor or a numpy.ndarray")


def is_torch(library: ModuleType) -> bool:
    return library.__name__ == "torch"


def for_inference(name: str, array: AnyArray) -> AnyArray:
    """The same memory, if DLPack tells the whole truth about it and no gradient is expected."""
    library = library_of(name, array)
    if not is_torch(library):
        return array
    if not array.is_cpu:
        raise ValueError(f"{name} is on {array.device}, but must be on the CPU")
    if array.requires_grad:
        if library.is_grad_enabled():
            raise RuntimeError(
                f"{name} requires gradients, but Heedful is for inference and has no backward "
                "pass: call it under torch.no_grad() or torch.inference_mode()"
            )
        array = array.detach()
    # PyTorch may negate lazily, with a flag that DLPack drops.
    return array.resolve_neg() if array.is_neg() else array


def as_float32(name: str, array: AnyArray | None) -> AnyArray | None:
    """Sinks, slopes and biases in the type that kernels read. Only other types are copied."""
    if array is None:
        return None
    library, array = library_of(name, array), for_inference(name, array)
    if array.dtype == library.float32:
        return array
    if not (array.is_floating_point() if is_torch(library) else array.dtype.kind == "f"):
        raise TypeError(f"{name} is {array.dtype}, but must be a floating-point type")
    # Axes that are broadcast stay so, or the copy could be far larger than the array.
    stored = array[tuple(slice(None if stride else 1) for stride in strides(library, array))]
    return library.broadcast_to(library.asarray(stored, dtype=library.float32), array.shape)


def strides(library: ModuleType, array: AnyArray) -> tuple[int, ...]:
    """In elements or in bytes, so they are good only for comparing."""
    return tuple(array.stride() if is_torch(library) else array.strides)


def empty(library: ModuleType, like: AnyArray, *shape: int) -> AnyArray:
    """A contiguous array of `like`'s type. PyTorch parses this spelling twice as fast as others."""
    return like.new_empty(*shape) if is_torch(library) else library.empty(shape, like.dtype)


def check_rank(name: str, array: AnyArray, *axes: str) -> None:
    if array.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(array.shape)}, but must be [{', '.join(axes)}]")
