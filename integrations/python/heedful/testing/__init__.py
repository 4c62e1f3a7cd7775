"""Checks your own attention function, such as a Triton kernel, against Heedful's case files.

The function takes PyTorch tensors by the names of `Plan` and `Plan.run`, and returns `out` or
`(out, lse)`. Its signature says what it can do:

- It gets only the arguments that it names. A case that needs another is declined, as is one for
  which it raises `NotImplementedError`.
- Unless it names `block_table`, it gets K and V as `[keys, kv_heads, dim]`.
- Unless it names `query_start_loc`, it is called once for each sequence.

This module needs PyTorch and safetensors. `python -m heedful.testing` is its command.
"""

from ._check import Report, check

__all__ = ["Report", "check"]
