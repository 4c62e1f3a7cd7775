"""Times PyTorch's attention with the switch off and on, from short decodes to a VAE's wide head.

The two take turns. Each figure is its side's lowest median over the rounds, in microseconds. The
exit status is 1 if any call runs under 0.95 of PyTorch's speed.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from timing import DTYPES, in_turns, median_seconds, print_heading, print_row
from torch.nn.functional import scaled_dot_product_attention as sdpa

import heedful

LEAST_SPEED = 0.95


class Shape(NamedTuple):
    batch: int
    q_heads: int
    kv_heads: int
    tokens: int
    keys: int
    dim: int
    # causal, padding, bias, growing (every call has another number of keys) or layer (the whole of
    # an nn.MultiheadAttention).
    kind: str = ""


SHAPES = {
    "Decode on 32 keys": Shape(1, 9, 3, 1, 32, 64),
    "The same, with a padding mask": Shape(1, 9, 3, 1, 32, 64, "padding"),
    "The same, with a new length in each call": Shape(1, 9, 3, 1, 64, 64, "growing"),
    "Decode of one head": Shape(1, 1, 1, 1, 32, 64),
    "Decode, 12 heads on 1,024 keys": Shape(1, 12, 12, 1, 1024, 64),
    "Decode, a batch of 16": Shape(16, 8, 8, 1, 64, 64),
    "Decode, 32 heads over 8": Shape(1, 32, 8, 1, 4096, 128),
    "8 drafts on 1,024 keys": Shape(1, 12, 12, 8, 1024, 64),
    "Prompt of 12": Shape(1, 12, 12, 12, 12, 64, "causal"),
    "Prompt of 1,024": Shape(1, 8, 2, 1024, 1024, 128, "causal"),
    "Sentences, heads of 32": Shape(8, 12, 12, 24, 24, 32, "padding"),
    "Encoder of 512": Shape(1, 12, 12, 512, 512, 64),
    "Windows of 49, with a bias": Shape(64, 3, 3, 49, 49, 32, "bias"),
    "A bias for 512": Shape(1, 8, 8, 512, 512, 64, "bias"),
    "Heads of 40": Shape(1, 8, 8, 1024, 1024, 40),
    "Heads of 72": Shape(1, 4, 4, 1024, 1024, 72),
    "Image on 77 keys": Shape(1, 8, 8, 1024, 77, 80),
    "Image on 4 keys": Shape(1, 8, 8, 4096, 4, 64),
    "Image on 1 key": Shape(1, 8, 8, 4096, 1, 64),
    "VAE, one head of 512": Shape(1, 1, 1, 1024, 1024, 512),
    "VAE, one head of 1,024": Shape(1, 1, 1, 1024, 1024, 1024),
    "MultiheadAttention on 8 tokens": Shape(1, 4, 4, 8, 8, 16, "layer"),
    "MultiheadAttention on 512 tokens": Shape(2, 8, 8, 512, 512, 32, "layer"),
}


def prepared(shape: Shape, dtype: torch.dtype) -> Callable[[], Any]:
    batch, q_heads, kv_heads, tokens, keys, dim, kind = shape
    if kind == "layer":
        layer = torch.nn.MultiheadAttention(q_heads * dim, q_heads, batch_first=True, dtype=dtype)
        x = torch.randn(batch, tokens, q_heads * dim, dtype=dtype)
        layer.eval()
        return lambda: layer(x, x, x, need_weights=False)

    q = torch.randn(batch, tokens, q_heads, dim, dtype=dtype).transpose(1, 2)
    k, v = torch.randn(2, batch, kv_heads, keys, dim, dtype=dtype)
    mask = None
    if kind == "padding":
        mask = torch.arange(keys).expand(batch, 1, 1, keys) < keys - 5
    if kind == "bias":
        mask = torch.randn(1, q_heads, tokens, keys, dtype=dtype)
    lengths = range(1, keys) if kind == "growing" else [keys]
    caches = itertools.cycle([(k[:, :, :length], v[:, :, :length]) for length in lengths])
    return lambda: sdpa(q, *next(caches), mask, 0.0, kind == "causal", enable_gqa=True)


def measure(run: Callable[[], Any], rounds: int, seconds: float) -> tuple[float, float, bool]:
    """Seconds with the switch off and on, and whether Heedful served any call."""

    def switched() -> float:
        with heedful.enable():
            return median_seconds(run, seconds)

    before = heedful.stats()["served"]
    off, on = in_turns([lambda: median_seconds(run, seconds), switched], rounds)
    return off, on, heedful.stats()["served"] > before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="default: f32 and bf16")
    parser.add_argument("--only", default="", metavar="TEXT", help="calls whose name has this")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.02, help="for each side of a round")
    options = parser.parse_args()

    torch.set_grad_enabled(False)
    print_heading("Call", "Type", "PyTorch", "Switch", "Speed-up", "Served")
    speeds = []
    for dtype, name in itertools.product(options.dtype or ["f32", "bf16"], SHAPES):
        if options.only in name:
            run = prepared(SHAPES[name], DTYPES[dtype])
            off, on, is_served = measure(run, options.rounds, options.seconds)
            speeds.append(off / on)
            cells = f"{1e6 * off:.1f}", f"{1e6 * on:.1f}", f"{off / on:.2f}"
            print_row(name, dtype, *cells, "yes" if is_served else "no")
    if not speeds:
        parser.error(f"no call has {options.only!r} in its name")
    return int(min(speeds) < LEAST_SPEED)


if __name__ == "__main__":
    sys.exit(main())
