"""A context too long for one machine: each rank holds a part of it. On one machine:

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 long_context.py --check
"""

import argparse
import sys

import torch
import torch.distributed as dist

import heedful
from heedful.distributed import causal_attention, shard, unshard

Q_HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64


def main() -> None:
    parser = argparse.ArgumentParser(description="Attends over a context that ranks share.")
    parser.add_argument("--context", type=int, default=8192, help="keys, over all ranks")
    parser.add_argument("--tokens", type=int, help="new tokens, at the end (default: all)")
    parser.add_argument("--check", action="store_true", help="compare with one process on rank 0")
    options = parser.parse_args()
    context, tokens = options.context, options.tokens or options.context

    dist.init_process_group("gloo")
    # A model would compute only its own rank's tokens.
    torch.manual_seed(0)
    q, (k, v) = torch.randn(tokens, Q_HEADS, HEAD_DIM), torch.randn(2, context, KV_HEADS, HEAD_DIM)
    out = unshard(causal_attention(shard(q), shard(k), shard(v)))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()

    if rank == 0:
        print(f"{ranks} ranks attended to {context} keys: out is {list(out.shape)}")
    if rank == 0 and options.check:
        expected = heedful.Plan([0, tokens], [context], causal=True).run(q, k, v)
        difference = float((out - expected).abs().max())
        print(f"largest difference from one process: {difference:.1e}")
        sys.exit(0 if difference < 1e-5 else 1)


if __name__ == "__main__":
    main()
