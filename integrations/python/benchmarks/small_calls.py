"""Times the drop-in beside PyTorch on calls where overheads and layouts count, in float32.

The two take turns. Each figure is its side's lowest median over the rounds, in microseconds.
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import torch
from timing import in_turns, median_seconds, print_heading, print_row
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import heedful


def calls() -> Iterator[tuple[str, tuple[Any, ...]]]:
    def qkv(q_heads: int, kv_heads: int, tokens: int, keys: int) -> tuple[torch.Tensor, ...]:
        k, v = (torch.randn(1, kv_heads, keys, 64) for _ in "kv")
        return torch.randn(1, q_heads, tokens, 64), k, v

    yield "Decode, 9 heads over 3 of 64, 32 keys", qkv(9, 3, 1, 32)
    real = torch.arange(32).view(1, 1, 1, 32) >= 5
    yield "The same with a padding mask", (*qkv(9, 3, 1, 32), real)
    yield "Decode, 12 heads of 64, head-major, 1,024 keys", qkv(12, 12, 1, 1024)
    bias = torch.randn(768, 768, 8).permute(2, 0, 1)[None]
    yield "T5's permuted bias, 8 heads of 64, 768 tokens", (*qkv(8, 8, 768, 768), bias)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds

    print_heading("Call", "PyTorch", "Drop-in", "Speed-up")
    for name, arguments in calls():
        functions: list[Any] = [torch_sdpa, heedful.scaled_dot_product_attention]
        sides = [functools.partial(sdpa, *arguments, enable_gqa=True) for sdpa in functions]
        torch.testing.assert_close(sides[0](), sides[1](), rtol=1e-4, atol=1e-4)
        theirs, ours = in_turns([functools.partial(median_seconds, x) for x in sides], rounds)
        print_row(name, f"{1e6 * theirs:.1f}", f"{1e6 * ours:.1f}", f"{theirs / ours:.2f}")


if __name__ == "__main__":
    main()
