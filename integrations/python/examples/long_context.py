"""A context too long for one machine: each rank holds a part of the keys.

Every rank attends to its own part, and `merge_states` joins the results. Only each rank's `out` and
`lse` cross the network, however long the context is. On one machine:

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 long_context.py --check
"""

import argparse
import sys

import torch
import torch.distributed as dist

import heedful

Q_HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64


def part(rank: int, ranks: int, context: int) -> tuple[int, torch.Tensor, torch.Tensor]:
    """The position of a rank's first key, then its keys and values. A model would cache these."""
    start, end = context * rank // ranks, context * (rank + 1) // ranks
    generator = torch.Generator().manual_seed(1 + rank)
    k, v = torch.randn(2, end - start, KV_HEADS, HEAD_DIM, generator=generator)
    return start, k, v


def all_gather(tensor: torch.Tensor) -> list[torch.Tensor]:
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor)
    return gathered


def attend_across_ranks(q: torch.Tensor, context: int) -> torch.Tensor:
    """Causal attention for the context's last tokens. Every rank gets the whole result."""
    start, k, v = part(dist.get_rank(), dist.get_world_size(), context)
    # Positions in the whole context keep the mask right, wherever the parts are cut.
    plan = heedful.Plan(
        [0, len(q)], [len(k)], causal=True, q_offsets=[context - len(q)], k_offsets=[start]
    )
    out, lse = plan.run_with_lse(q, k, v)
    return heedful.merge_states(all_gather(out), all_gather(lse))[0]


def attend_in_one_process(q: torch.Tensor, context: int, ranks: int) -> torch.Tensor:
    _, keys, values = zip(*(part(rank, ranks, context) for rank in range(ranks)), strict=True)
    plan = heedful.Plan([0, len(q)], [context], causal=True)
    return plan.run(q, torch.cat(keys), torch.cat(values))


def main() -> None:
    parser = argparse.ArgumentParser(description="Attends to keys that are spread over ranks.")
    parser.add_argument("--context", type=int, default=65536, help="keys, over all ranks")
    parser.add_argument("--tokens", type=int, default=4, help="new tokens, at the context's end")
    parser.add_argument("--check", action="store_true", help="compare with one process on rank 0")
    options = parser.parse_args()
    if not 1 <= options.tokens <= options.context:
        parser.error(f"--tokens is {options.tokens}, but must be from 1 to --context")

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    q = torch.randn(options.tokens, Q_HEADS, HEAD_DIM, generator=torch.Generator().manual_seed(0))
    out = attend_across_ranks(q, options.context)
    dist.destroy_process_group()

    if rank == 0:
        print(f"{ranks} ranks attended to {options.context} keys: out is {list(out.shape)}")
    if rank == 0 and options.check:
        difference = float((out - attend_in_one_process(q, options.context, ranks)).abs().max())
        print(f"largest difference from one process: {difference:.1e}")
        sys.exit(0 if difference < 1e-5 else 1)


if __name__ == "__main__":
    main()
