"""Arrays in the form that the native module borrows. Each function passes `None` through."""

from ._arrays import AnyArray, is_torch, library_of, strides

_INT32_MAX = 2**31 - 1


def readable(array: AnyArray) -> AnyArray:
    """The same values, without the flags of PyTorch's that DLPack refuses or drops."""
    if not hasattr(array, "is_neg"):
        return array
    if array.requires_grad:
        array = array.detach()
    return array.resolve_neg() if array.is_neg() else array


def writable(name: str, array: AnyArray) -> AnyArray:
    """The same memory, of which autograd is told that it changes."""
    if not hasattr(array, "is_neg"):
        return array
    if array.is_neg():
        raise ValueError(f"{name} is lazily negated, so it cannot be written in place")
    library_of(name, array).autograd.graph.increment_version(array)
    return readable(array)


def as_float32(name: str, array: AnyArray) -> AnyArray:
    """Sinks, slopes, biases and scales in the type that kernels read. Others are copied."""
    if array is None:
        return None
    library, array = library_of(name, array), readable(array)
    steps = strides(library, array)
    is_permuted = is_torch(library) and array.ndim > 1 and steps[-1] > 1 and array.shape[-1] > 1
    if array.dtype == library.float32 and not is_permuted:
        return array
    if not (array.is_floating_point() if is_torch(library) else array.dtype.kind == "f"):
        raise TypeError(f"{name} is {array.dtype}, but must be a floating-point type")
    # Axes that are broadcast stay so, or the copy could be far larger than the array.
    stored = array[tuple(slice(None if stride else 1) for stride in steps)]
    if is_permuted:
        # T5's bias has its heads innermost. In this order it is read once, on all of the threads.
        order = [*sorted(range(array.ndim - 1), key=lambda axis: -steps[axis]), array.ndim - 1]
        stored = stored.permute(order).contiguous().movedim(list(range(array.ndim)), order)
    return library.broadcast_to(library.asarray(stored, dtype=library.float32), array.shape)


def as_int32(name: str, array: AnyArray) -> AnyArray:
    """Key lists in the type that kernels read. `topk` gives int64."""
    if array is None:
        return None
    library = library_of(name, array)
    if array.dtype == library.int64:
        # An entry that names no key must not wrap round to one that does.
        return library.asarray(array.clip(-1, _INT32_MAX), dtype=library.int32)
    if array.dtype != library.int32:
        raise TypeError(f"{name} is {array.dtype}, but must be int32 or int64")
    return array
