"""MiniMax-M3, whose sparse layers give a back end their chosen blocks but keep their padding."""

import functools
import importlib
import importlib.util
from typing import Any

import torch

from ._pattern import Grid, as_key_ranges

_MODEL = "transformers.models.minimax_m3_vl"


@functools.cache
def pass_padding_on() -> None:
    """Makes the layers pass the mask that their indexer reads to Heedful too, as `key_counts`."""
    if importlib.util.find_spec(_MODEL) is None:
        return
    layer = importlib.import_module(f"{_MODEL}.modeling_minimax_m3_vl").MiniMaxM3VLAttention
    original = layer.forward

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.indexer is not None and self.config._attn_implementation == "heedful":
            kwargs["key_counts"] = args[2] if len(args) > 2 else kwargs["attention_mask"]
        return original(self, *args, **kwargs)

    layer.forward = forward


def causal_keys(
    key_counts: torch.Tensor, tokens: int, keys: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The real keys up to each query's own, as `as_key_ranges` gives them.

    A row of `key_counts` ends with the number of real keys up to each of the new tokens. Before
    the count at the first key, it counts up to zero through a static cache's unused slots.
    """
    if not key_counts.is_cpu:
        raise NotImplementedError("Heedful serves MiniMax-M3's sparse layers only on the CPU")
    unused, width = -key_counts[:, :1], key_counts.shape[1] - 1
    queries = torch.arange(width - tokens, width) - unused
    real = (key_counts.diff() > 0).gather(1, (torch.arange(keys) + unused).clamp(max=width - 1))
    return as_key_ranges([(None, queries + 1)], Grid(queries, 0, keys, real))
