"""Fast attention for LLM inference, on PyTorch tensors and NumPy arrays."""

import sys as _sys

from . import key_ranges
from . import transformers as transformers
from ._append import append
from ._merge import merge_states
from ._native import VERSION as _VERSION
from ._plan import Plan
from ._sdpa import save_case, scaled_dot_product_attention
from ._threads import set_num_threads

if _sys.modules.get("torch") is not None:
    from . import ops as ops

__version__ = _VERSION

# `transformers` is left out, so that a star import cannot hide the package of that name.
__all__ = [
    "Plan",
    "append",
    "key_ranges",
    "merge_states",
    "save_case",
    "scaled_dot_product_attention",
    "set_num_threads",
]
