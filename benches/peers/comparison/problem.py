"""The case file that `heedful bench --save-cases` writes, which every peer is given."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .workload import Workload

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def use_default_scale(case: Path) -> None:
    """Peers are given no other, so the answer that they are held to must not have one."""
    with safe_open(case, "pt") as file:
        options = file.metadata()
    if options.pop("scale", None):
        save_file({name: x.clone() for name, x in load_file(case).items()}, case, options)


@dataclass(frozen=True)
class Problem:
    """Q, K and V are `[tokens, heads, dim]`, sequence after sequence. Blocks are held as bytes."""

    workload: Workload
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    others: dict[str, torch.Tensor]
    index_block: int

    @classmethod
    def load(cls, workload: Workload, case: Path) -> Self:
        """Leaves out the sequences that have no new token."""
        tensors = load_file(case)
        tokens, keys = torch.tensor(workload.seqs).T
        q, k, v = (tensors.pop(name) for name in "qkv")
        if not tokens.all():
            k, v = (x[tokens.repeat_interleave(keys) > 0] for x in (k, v))
        busy = workload.changed(seqs=[seq for seq in workload.seqs if seq[0]])
        return cls(busy, q, k, v, tensors, (workload.key_lists or {}).get("index_block", 1))

    def sequences(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each sequence's Q, K and V."""
        tokens, keys = zip(*self.workload.seqs, strict=True)
        return zip(self.q.split(tokens), self.k.split(keys), self.v.split(keys), strict=True)

    def visible(self, seq: int) -> torch.Tensor:
        """Which keys a sequence's tokens see: `[kv_heads or 1, tokens, keys]`."""
        workload = self.workload
        tokens, keys = workload.seqs[seq]
        first = sum(earlier for earlier, _ in workload.seqs[:seq])
        own, columns = slice(first, first + tokens), torch.arange(keys)
        spans = (workload.visible_keys(position, keys) for position in range(keys - tokens, keys))

        def within(ranges: torch.Tensor) -> torch.Tensor:
            return ((ranges[..., :1] <= columns) & (columns < ranges[..., 1:])).any(1)

        visible = within(torch.tensor([[(span.start, span.stop)] for span in spans]))[None]
        if (ranges := self.others.get("key_ranges")) is not None:
            visible &= within(ranges[own])
        if (mask := self.others.get("mask")) is not None:
            visible &= mask[own, 0, :keys]
        if (lists := self.others.get("key_indices")) is not None:
            blocks = columns // self.index_block
            listed = [torch.isin(blocks, entries) for entries in lists[own].flatten(0, 1)]
            visible = visible & torch.stack(listed).view(tokens, -1, keys).transpose(0, 1)
        return visible

    def miniature(self) -> Self:
        workload = self.workload.miniature()
        tokens, keys = map(sum, zip(*workload.seqs, strict=True))
        return replace(self, workload=workload, q=self.q[:tokens], k=self.k[:keys], v=self.v[:keys])
