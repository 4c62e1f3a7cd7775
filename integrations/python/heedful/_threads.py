"""Which threads a call runs on."""

import operator
import os
from types import ModuleType

from . import _native
from ._arrays import is_torch

_MAX_THREADS = 1024

_chosen_threads: int | None = None
# A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
_forks = 0
_runtimes: dict[tuple[int, int | None, bool], _native.Runtime] = {}


def set_num_threads(threads: int | None) -> None:
    """Sets how many threads later calls use. Results are the same, bit for bit, for any number.

    `None` restores the default: `torch.get_num_threads()` for tensors, all cores for NumPy arrays.
    """
    global _chosen_threads
    if threads is not None and not 1 <= operator.index(threads) <= _MAX_THREADS:
        raise ValueError(f"threads is {threads}, but must be from 1 to {_MAX_THREADS}")
    _chosen_threads = threads


def runtime_for(library: ModuleType) -> _native.Runtime:
    """Calls on tensors borrow PyTorch's threads, rather than compete with them for the cores."""
    torch_threads = library.get_num_threads() if is_torch(library) else None
    threads = _chosen_threads or torch_threads
    borrows = torch_threads is not None and threads == torch_threads and not _forks
    key = (_forks, threads, borrows)
    if key not in _runtimes:
        _runtimes[key] = _native.Runtime(threads, library._C.__file__ if borrows else None)
    return _runtimes[key]


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)
