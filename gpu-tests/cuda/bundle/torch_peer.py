"""Times PyTorch's flash and cuDNN attention, and a copy: torch_peer.py WORKLOADS.json DEVICE."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
# Heedful's side has the same two.
SAMPLES, REPLAYS_IN_A_SAMPLE = 7, 3


def median_ms(calls: Sequence[Callable[[], object]], device: str) -> float:
    """The time of one call. On a GPU all of them are replayed as one graph."""

    def call_all() -> None:
        for call in calls:
            call()

    # Kernels are chosen and compiled by their first call, which a capture must not hold.
    call_all()
    replay = call_all
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call_all()
        replay = graph.replay

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(REPLAYS_IN_A_SAMPLE):
            replay()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / (REPLAYS_IN_A_SAMPLE * len(calls))

    sample()
    return statistics.median(sample() for _ in range(SAMPLES))


def layer(workload: dict[str, Any], device: str) -> Callable[[], object]:
    """PyTorch reads contiguous keys even where Heedful's are paged."""
    (new, keys), seqs = workload["seqs"][0], len(workload["seqs"])
    random = partial(torch.randn, dtype=torch.float16, device=device)
    q = random(seqs, new, workload["q_heads"], workload["head_dim"]).transpose(1, 2)
    k, v = random(2, seqs, keys, workload["kv_heads"], workload["head_dim"]).transpose(2, 3)
    if new < keys:
        # A group's heads become the queries of its KV head, so that K and V are read once. That
        # spares PyTorch the mask among a few drafts.
        q = q.reshape(seqs, workload["kv_heads"], -1, workload["head_dim"])
    return partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=new == keys)


def time_workload(workload: dict[str, Any], device: str) -> dict[str, Any]:
    layers = [layer(workload, device) for _ in range(workload["layers"])]
    line = {"name": workload["name"]}
    for name, backend in BACKENDS.items():
        try:
            with sdpa_kernel(backend):
                line[f"{name}_ms"] = median_ms(layers, device)
        except RuntimeError as error:
            line[f"{name}_error"] = str(error)
    return line


def main() -> None:
    path, device = sys.argv[1:]
    size = 1 << (30 if device == "cuda" else 20)
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    speed = 2e-6 * size / median_ms([lambda: target.copy_(source)], device)
    print(json.dumps({"name": "copy", "gbytes_per_s": speed, "torch": torch.__version__}))
    for workload in json.loads(Path(path).read_text()):
        print(json.dumps(time_workload(workload, device)), flush=True)


if __name__ == "__main__":
    main()
