"""One switch that gives all of PyTorch's attention on the CPU to Heedful."""

import warnings
from contextlib import AbstractContextManager, ExitStack
from types import SimpleNamespace
from typing import Any, TypedDict

from _heedful_hook import NAME, list_switch

from . import _native

# While the switch is on, what stands in for PyTorch's kernels.
_overrides: list[Any] = []


class Stats(TypedDict):
    """How many calls Heedful has served, and how many it has passed back to PyTorch, and why."""

    served: int
    passed_back: int
    reasons: dict[str, int]


def enable() -> AbstractContextManager[object]:
    """Makes Heedful compute PyTorch's attention on the CPU, in every thread and library.

    It reaches `scaled_dot_product_attention`, eager or compiled, and `nn.MultiheadAttention` and
    the transformer layers. Gradients are PyTorch's own. A call that Heedful cannot serve goes back
    to PyTorch: see `stats`. It needs PyTorch 2.13 or later.

    As a context manager, the result leaves the switch as this call found it.
    """
    from torch.nn import attention

    on_exit = ExitStack()
    on_exit.callback(enable if _overrides else disable)
    activate()
    list_switch()
    # PyTorch has one active implementation, and a GPU's must not be displaced.
    if attention.current_flash_attention_impl() is None:
        attention.activate_flash_attention_impl(NAME)
    return on_exit


def disable() -> None:
    """Gives attention back to PyTorch."""
    if _overrides:
        from torch.nn import attention

        if attention.current_flash_attention_impl() == NAME:
            attention.restore_flash_attention_impl()
        _overrides.clear()


def stats() -> Stats:
    """Counts the calls that have reached the switch in this process."""
    served, reasons = _native.counts()
    return {"served": served, "passed_back": sum(reasons.values()), "reasons": reasons}


def activate() -> object:
    """Gives the handle that `torch.nn.attention` keeps."""
    if not _overrides:
        from . import _multi_head

        # A bad HEEDFUL_SIMD is an error now, rather than a reason to pass back every call.
        _native.cpu_info(True)
        # PyTorch warns of the first override only, and this is one whose warning can be caught.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _overrides.extend([_multi_head.override(), _native.Override()])
    return SimpleNamespace(remove=_overrides.clear)
