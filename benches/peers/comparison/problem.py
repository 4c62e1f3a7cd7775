"""The case file that `heedful bench --save-cases` writes, which every peer is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .workload import Kind, Workload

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
    tensors: dict[str, torch.Tensor]

    @classmethod
    def load(cls, workload: Workload, case: Path) -> Self:
        """Leaves out the sequences that have no new token."""
        tensors = load_file(case)
        tokens, keys = torch.tensor(workload.seqs).T
        if workload.kind is Kind.LINEAR:
            tensors["state"] = tensors["state"][tokens > 0]
        elif not tokens.all():
            tensors |= {name: tensors[name][tokens.repeat_interleave(keys) > 0] for name in "kv"}
        return cls(workload.changed(seqs=[seq for seq in workload.seqs if seq[0]]), tensors)

    @property
    def qkv(self) -> list[torch.Tensor]:
        return [self.tensors[name] for name in "qkv"]

    def sequences(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each sequence's Q, K and V."""
        tokens, keys = zip(*self.workload.seqs, strict=True)
        q, k, v = self.qkv
        return zip(q.split(tokens), k.split(keys), v.split(keys), strict=True)

    def pages(self, size: int, is_shuffled: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """A block table that names each page once, and each key's slot."""
        lengths = [keys for _, keys in self.workload.seqs]
        counts = [-(-length // size) for length in lengths]
        rows = (torch.randperm if is_shuffled else torch.arange)(sum(counts)).split(counts)
        slots = [(row[:, None] * size + torch.arange(size)).flatten() for row in rows]
        used = [own[:length] for own, length in zip(slots, lengths, strict=True)]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).int(), torch.cat(used)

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
        if (ranges := self.tensors.get("key_ranges")) is not None:
            visible &= within(ranges[own])
        if (mask := self.tensors.get("mask")) is not None:
            visible &= mask[own, 0, :keys]
        if (lists := self.tensors.get("key_indices")) is not None:
            blocks = columns // workload.key_lists["index_block"]
            listed = [torch.isin(blocks, entries) for entries in lists[own].flatten(0, 1)]
            visible = visible & torch.stack(listed).view(tokens, -1, keys).transpose(0, 1)
        return visible

    def miniature(self) -> Self:
        workload = self.workload.miniature()
        tokens, keys = map(sum, zip(*workload.seqs, strict=True))
        q, k, v = self.qkv
        return type(self)(workload, {"q": q[:tokens], "k": k[:keys], "v": v[:keys]})
