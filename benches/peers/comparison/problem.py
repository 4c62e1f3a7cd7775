"""One layer's random inputs, which Heedful and every peer are given alike."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file

from .workload import Workload

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

_BLOCK_LEN = 32
_BLOCKS = {"q8_0": (32, 1 / 74), "q4_0": (16, 1 / 4.6)}
"""A block's bytes after its scale, and the scale at which random ones have variance 1."""


@dataclass(frozen=True)
class Problem:
    """Q, K and V are `[tokens, heads, dim]`, sequence after sequence. Blocks are held as bytes."""

    workload: Workload
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    key_indices: torch.Tensor | None = None

    @classmethod
    def random(cls, workload: Workload) -> Self:
        torch.manual_seed(0)
        tokens, keys = map(sum, zip(*workload.seqs, strict=True))
        q = torch.randn(tokens, workload.q_heads, workload.head_dim).to(DTYPES[workload.dtype])
        k, v = (_random_keys(workload, keys) for _ in range(2))
        return cls(workload, q, k, v, _random_lists(workload))

    @classmethod
    def load(cls, workload: Workload, case: Path) -> Self:
        tensors = load_file(case)
        return cls(workload, tensors["q"], tensors["k"], tensors["v"], tensors.get("key_indices"))

    def save(self, case: Path) -> None:
        """Writes a case file for `heedful run`."""
        workload = self.workload
        tokens, keys = zip(*workload.seqs, strict=True)
        starts = [0, *itertools.accumulate(tokens)]
        tensors = {"q": self.q, "k": self.k, "v": self.v}
        tensors |= {"query_start_loc": torch.tensor(starts), "seq_lens": torch.tensor(keys)}
        rules = ("causal", "window_left", "window_right", "chunk")
        values = {rule: getattr(workload, rule) for rule in rules}
        values |= {"k_format": workload.blocks, "v_format": workload.blocks}
        if workload.lists:
            tensors["key_indices"], values["index_block"] = self.key_indices, workload.lists.block
        if workload.first_and_window or workload.mask_block:
            ranges = [workload.ranges(p, n) for m, n in workload.seqs for p in range(n - m, n)]
            bounds = [[(each.start, each.stop) for each in of_token] for of_token in ranges]
            tensors["key_ranges"] = torch.tensor(bounds)
        metadata = {rule: str(value) for rule, value in values.items() if value is not None}
        save_file(tensors, case, metadata)

    def sequences(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each sequence's Q, K and V."""
        tokens, keys = zip(*self.workload.seqs, strict=True)
        return zip(self.q.split(tokens), self.k.split(keys), self.v.split(keys), strict=True)

    def visible(self, seq: int) -> torch.Tensor:
        """Which keys a sequence's tokens see: `[kv_heads or 1, tokens, keys]`."""
        workload = self.workload
        tokens, keys = workload.seqs[seq]
        visible = torch.zeros(1, tokens, keys, dtype=torch.bool)
        for row, position in zip(visible[0], range(keys - tokens, keys), strict=True):
            for each in workload.ranges(position, keys):
                row[each.start : each.stop] = True
        if self.key_indices is None or workload.lists is None:
            return visible
        blocks = torch.arange(keys) // workload.lists.block
        return (
            visible & torch.stack([torch.isin(blocks, x) for x in self.key_indices[seq]])[:, None]
        )

    def miniature(self) -> Self:
        workload = self.workload.miniature()
        tokens, keys = map(sum, zip(*workload.seqs, strict=True))
        return replace(self, workload=workload, q=self.q[:tokens], k=self.k[:keys], v=self.v[:keys])


def _random_keys(workload: Workload, keys: int) -> torch.Tensor:
    if workload.blocks is None:
        return torch.randn(keys, workload.kv_heads, workload.head_dim).to(DTYPES[workload.dtype])
    shape = (keys, workload.kv_heads, workload.head_dim // _BLOCK_LEN)
    length, scale = _BLOCKS[workload.blocks]
    scales = (scale * (0.5 + torch.rand(*shape, 1))).half().view(torch.uint8)
    quants = torch.randint(256, (*shape, length), dtype=torch.uint8)
    # ggml never stores -128 in q8_0, and its products rely on that.
    quants[quants == 128] = 0
    return torch.cat([scales, quants], dim=-1).flatten(2)


def _random_lists(workload: Workload) -> torch.Tensor | None:
    """`[sequences, kv_heads or 1, count]`, since each sequence has one new token."""
    if (lists := workload.lists) is None:
        return None
    heads = workload.kv_heads if lists.per_kv_head else 1
    draws = (torch.rand(heads, keys // lists.block) for _, keys in workload.seqs)
    return torch.stack([draw.topk(lists.count).indices for draw in draws])
