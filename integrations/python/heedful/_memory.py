"""Arrays in the form that the native module borrows. Each function passes `None` through."""

from types import ModuleType

from ._arrays import AnyArray, is_torch, library_of, strides

_INT32_MAX = 2**31 - 1


def readable(array: AnyArray) -> AnyArray:
    """The same values, without the flags of PyTorch's that DLPack refuses or drops."""
    if not hasattr(array, "is_neg"):
        return array
    if array.requires_grad:
        array = array.detach()
    if array.is_neg():
        array = array.resolve_neg()
    # On the CPU, the native module makes this copy.
    return _with_contiguous_rows(array) if array.is_cuda and _has_spread_rows(array) else array


def writable(name: str, array: AnyArray) -> AnyArray:
    """The same memory, of which autograd is told that it changes."""
    if not hasattr(array, "is_neg"):
        return array
    if array.is_neg():
        raise ValueError(f"{name} is lazily negated, so it cannot be written in place")
    library_of(name, array).autograd.graph.increment_version(array)
    return array.detach() if array.requires_grad else array


def as_float32(name: str, array: AnyArray) -> AnyArray:
    """Sinks, slopes, biases and scales in the type that kernels read. Others are copied."""
    if array is None:
        return None
    library, array = library_of(name, array), readable(array)
    if is_torch(library) and _has_spread_rows(array):
        # T5's bias has its heads innermost. PyTorch copies it on all of its threads.
        array = _with_contiguous_rows(array)
    if array.dtype == library.float32:
        return array
    if not (array.is_floating_point() if is_torch(library) else array.dtype.kind == "f"):
        raise TypeError(f"{name} is {array.dtype}, but must be a floating-point type")
    # Axes that are broadcast stay so, or the copy could be far larger than the array.
    stored = array[tuple(slice(None if stride else 1) for stride in strides(library, array))]
    return library.broadcast_to(_converted(library, stored, library.float32), array.shape)


def as_int32(name: str, array: AnyArray) -> AnyArray:
    """Key lists in the type that kernels read. `topk` gives int64."""
    if array is None:
        return None
    library = library_of(name, array)
    if array.dtype == library.int64:
        # An entry that names no key must not wrap round to one that does.
        array = _converted(library, array.clip(-1, _INT32_MAX), library.int32)
    if array.dtype != library.int32:
        raise TypeError(f"{name} is {array.dtype}, but must be int32 or int64")
    return readable(array)


def _converted(library: ModuleType, array: AnyArray, dtype: AnyArray) -> AnyArray:
    return array.to(dtype) if is_torch(library) else array.astype(dtype)


def _has_spread_rows(tensor: AnyArray) -> bool:
    return bool(tensor.ndim and tensor.shape[-1] > 1 and tensor.stride(-1) != 1)


def _with_contiguous_rows(tensor: AnyArray) -> AnyArray:
    """A copy whose other axes keep their order in memory, so that the tensor is read once."""
    steps, last = tensor.stride(), tensor.ndim - 1
    stored = tensor[tuple(slice(None if step else 1) for step in steps[:last])]
    order = [*sorted(range(last), key=lambda axis: -steps[axis]), last]
    copy = stored.permute(order).contiguous().movedim(list(range(tensor.ndim)), order)
    return copy.expand(tensor.shape)
