"""What calls on the CPU run on."""

import operator
import os
import sys

from . import _native

_MAX_THREADS = 1024


def set_num_threads(threads: int | None) -> None:
    """Sets how many threads later calls use. Results are the same, bit for bit, for any number.

    `None` restores the default: `torch.get_num_threads()` for tensors, all cores for NumPy arrays.
    """
    if threads is not None and not 1 <= operator.index(threads) <= _MAX_THREADS:
        raise ValueError(f"threads is {threads}, but must be from 1 to {_MAX_THREADS}")
    _native.set_num_threads(threads or 0)


def cpu_info() -> dict[str, str]:
    """The `threads`, the `simd` level and the `products` that calls on the CPU get.

    `HEEDFUL_SIMD` and `HEEDFUL_PRODUCTS` choose the last two, before the first call.
    """
    return _native.cpu_info(sys.modules.get("torch") is not None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.forget_threads)
