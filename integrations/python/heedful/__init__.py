"""Fast attention for LLM inference, on PyTorch tensors and NumPy arrays."""

import sys as _sys

import _heedful_hook

from . import key_ranges, linear
from . import transformers as transformers
from ._append import append
from ._merge import merge_states
from ._native import VERSION as _VERSION
from ._plan import Plan
from ._sdpa import save_case, scaled_dot_product_attention
from ._switch import disable, enable, stats
from ._threads import cpu_info, set_num_threads

# While PyTorch itself is loading, only the switch is wanted, and the operators would slow its start.
_torch = _sys.modules.get("torch")
if _torch is not None and not getattr(_torch.__spec__, "_initializing", False):
    from . import ops as ops

    _heedful_hook.list_switch()

__version__ = _VERSION

# `transformers` is left out, so that a star import cannot hide the package of that name.
__all__ = [
    "Plan",
    "append",
    "cpu_info",
    "disable",
    "enable",
    "key_ranges",
    "linear",
    "merge_states",
    "save_case",
    "scaled_dot_product_attention",
    "set_num_threads",
    "stats",
]
