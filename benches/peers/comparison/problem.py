"""One layer's random inputs, which Heedful and every peer are given alike."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file

from .workload import Workload

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Problem:
    """Q, K and V are `[tokens, heads, dim]`, sequence after sequence."""

    workload: Workload
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    @classmethod
    def random(cls, workload: Workload) -> Self:
        generator = torch.Generator().manual_seed(0)
        tokens, keys = map(sum, zip(*workload.seqs, strict=True))
        shapes = [(tokens, workload.q_heads), (keys, workload.kv_heads), (keys, workload.kv_heads)]
        tensors = (torch.randn(*shape, workload.head_dim, generator=generator) for shape in shapes)
        return cls(workload, *(tensor.to(DTYPES[workload.dtype]) for tensor in tensors))

    @classmethod
    def load(cls, workload: Workload, case: Path) -> Self:
        tensors = load_file(case)
        return cls(workload, tensors["q"], tensors["k"], tensors["v"])

    def save(self, case: Path) -> None:
        """Writes a case file for `heedful run`."""
        tokens, keys = zip(*self.workload.seqs, strict=True)
        starts = [0, *itertools.accumulate(tokens)]
        indices = {"query_start_loc": torch.tensor(starts), "seq_lens": torch.tensor(keys)}
        rules = ("causal", "window_left", "window_right", "chunk")
        values = {rule: getattr(self.workload, rule) for rule in rules}
        metadata = {rule: str(value) for rule, value in values.items() if value is not None}
        save_file({"q": self.q, "k": self.k, "v": self.v} | indices, case, metadata)

    def miniature(self) -> Self:
        workload = self.workload.miniature()
        tokens, keys = map(sum, zip(*workload.seqs, strict=True))
        return type(self)(workload, self.q[:tokens], self.k[:keys], self.v[:keys])
