"""What the native module asks of PyTorch and NumPy. A usual call needs none of it."""

import math
import sys
from pathlib import Path

from ._arrays import AnyArray, is_torch, library_of, on_host, strides, unrepeated

_INT32_MAX = 2**31 - 1


def readable(name: str, array: AnyArray) -> tuple[AnyArray, bool]:
    """The same values without the flags that DLPack refuses or drops, and whether it is a tensor."""
    if not is_torch(library_of(name, array)):
        return array, False
    if array.is_meta:
        raise ValueError(f"{name} is on meta, but must be on the CPU or on CUDA")
    array = array.detach() if array.requires_grad else array
    return array.resolve_neg() if array.is_neg() else array, True


def writable(name: str, array: AnyArray) -> AnyArray:
    """The same array, of which autograd is told that it changes."""
    library = library_of(name, array)
    if not is_torch(library):
        if not array.flags.writeable:
            raise ValueError(f"{name} is read-only, but must be writable")
        return array
    if array.is_neg():
        raise ValueError(f"{name} is lazily negated, so it cannot be written in place")
    library.autograd.graph.increment_version(array)
    return array.detach() if array.requires_grad else array


def copied(name: str, array: AnyArray, dtype: AnyArray = None) -> AnyArray:
    """A copy with a contiguous last axis. Outer axes that are broadcast stay so."""
    library, stored = library_of(name, array), unrepeated(readable(name, array)[0])
    dtype = dtype or array.dtype
    if not is_torch(library):
        return library.broadcast_to(stored.astype(dtype, order="C"), array.shape)
    # The other axes keep their order in memory, so that T5's bias, heads innermost, is read once.
    steps, axes = strides(stored), list(range(array.ndim))
    order = sorted(axes[:-1], key=lambda axis: -steps[axis]) + axes[-1:]
    copy = stored.permute(order).to(dtype, memory_format=library.contiguous_format, copy=True)
    return copy.movedim(axes, order).expand(array.shape)


def as_float32(name: str, array: AnyArray, wanted: str = "a floating-point type") -> AnyArray:
    if not _is_float(array):
        raise TypeError(f"{name} is {array.dtype}, but must be {wanted}")
    return copied(name, array, library_of(name, array).float32)


def as_bool(name: str, array: AnyArray) -> AnyArray:
    """A tokenizer's mask is in integers."""
    if _is_float(array):
        raise TypeError(f"{name} is {array.dtype}, but must be bool or integers: floats are a bias")
    return copied(name, array, library_of(name, array).bool)


def as_bool_or_float32(name: str, array: AnyArray) -> AnyArray:
    if array.dtype == library_of(name, array).bool:
        return copied(name, array)
    return as_float32(name, array, "bool or a floating-point type")


def as_int32(name: str, array: AnyArray) -> AnyArray:
    """`topk` gives int64, and an entry that names no key must not wrap round to one that does."""
    library = library_of(name, array)
    if array.dtype not in (library.int32, library.int64):
        raise TypeError(f"{name} is {array.dtype}, but must be int32 or int64")
    clipped = library.broadcast_to(unrepeated(array).clip(-1, _INT32_MAX), array.shape)
    return copied(name, clipped, library.int32)


def _is_float(array: AnyArray) -> bool:
    is_float = getattr(array, "is_floating_point", None)
    return bool(is_float() if is_float else array.dtype.kind == "f")


def cut_on_host(array: AnyArray, most: int) -> AnyArray:
    return on_host(array[..., :most] if array.ndim else array)


def empty_ndarray(like: AnyArray, shape: tuple[int, ...] | None = None) -> AnyArray:
    numpy = sys.modules["numpy"]
    return numpy.empty_like(like) if shape is None else numpy.empty(shape, like.dtype)


def empty_lse(like: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """That of rows which see no key, as padding tokens are left."""
    library = library_of("q", like)
    full = like.new_full if is_torch(library) else library.full
    return full(shape, -math.inf, dtype=library.float32)


def current_stream(index: int) -> tuple[int, bool]:
    """Its handle, and whether it is being captured."""
    torch = sys.modules["torch"]
    # The public spelling makes a Stream object, which takes as long as a launch.
    return torch._C._cuda_getCurrentRawStream(index), torch.cuda.is_current_stream_capturing()


def nvrtc_dirs() -> list[Path]:
    """Where PyTorch's wheels have NVIDIA's compiler, which builds the kernels."""
    package = Path(sys.modules["torch"].__path__[0])
    return [*sorted(package.parent.glob("nvidia/cu*/lib")), package / "lib"]
