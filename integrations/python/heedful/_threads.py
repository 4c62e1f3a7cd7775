"""Which threads a call runs on."""

import functools
import operator
import os
from types import ModuleType

from . import _native
from ._arrays import is_torch

_MAX_THREADS = 1024

_chosen_threads: int | None = None
# A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
_is_forked = False


def set_num_threads(threads: int | None) -> None:
    """Sets how many threads later calls use. Results are the same, bit for bit, for any number.

    `None` restores the default: `torch.get_num_threads()` for tensors, all cores for NumPy arrays.
    """
    global _chosen_threads
    if threads is not None and not 1 <= operator.index(threads) <= _MAX_THREADS:
        raise ValueError(f"threads is {threads}, but must be from 1 to {_MAX_THREADS}")
    if threads != _chosen_threads:
        _chosen_threads = threads
        # A pool's threads end as soon as no call is running on them.
        _runtime_beside.cache_clear()


def runtime_for(library: ModuleType) -> _native.Runtime:
    """Calls on tensors borrow PyTorch's threads, rather than compete with them for the cores."""
    return _runtime_beside(library, library.get_num_threads() if is_torch(library) else None)


# One for NumPy and one for PyTorch, with room for Python threads that have counts of their own.
@functools.lru_cache(maxsize=4)
def _runtime_beside(library: ModuleType, torch_threads: int | None) -> _native.Runtime:
    threads = _chosen_threads or torch_threads
    borrows = torch_threads is not None and threads == torch_threads and not _is_forked
    return _native.Runtime(threads, library._C.__file__ if borrows else None)


def _forget_threads() -> None:
    global _is_forked
    _is_forked = True
    _runtime_beside.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
