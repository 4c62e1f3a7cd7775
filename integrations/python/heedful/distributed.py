"""Causal attention over one sequence whose tokens are shared out among ranks: ring attention.

The sequence is cut into two pieces for each rank. Rank 0 holds the first and the last, rank 1 the
second and the last but one, and so on, so that all have the same work under a causal mask. Keys and
values pass round a ring, and each rank attends to one part while it receives the next.
"""

from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from ._arrays import check_array
from ._merge import merge_states
from ._plan import Plan

__all__ = ["causal_attention", "positions", "shard", "unshard"]

Group: TypeAlias = dist.ProcessGroup | None


def positions(tokens: int, group: Group = None) -> torch.Tensor:
    """Which of a sequence's `tokens` this rank holds, in order. Rotary embeddings need them."""
    return _positions(tokens, dist.get_rank(group), dist.get_world_size(group))


def shard(whole: torch.Tensor, group: Group = None) -> torch.Tensor:
    """This rank's part of a tensor whose first axis is the sequence's tokens."""
    return whole[positions(len(whole), group)]


def unshard(part: torch.Tensor, group: Group = None) -> torch.Tensor:
    """The whole tensor on every rank, from each rank's part."""
    ranks, counts = dist.get_world_size(group), _all_gather(len(part), group)
    padded = part.new_zeros(max(counts), *part.shape[1:])
    padded[: len(part)] = part
    parts = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(parts, padded, group)
    whole = part.new_empty(sum(counts), *part.shape[1:])
    for rank, own in enumerate(_shares("part", counts)):
        whole[own] = parts[rank][: len(own)]
    return whole


def causal_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    group: Group = None,
) -> torch.Tensor:
    """This rank's part of the result. All ranks of `group` call it together. It has no gradient.

    `q` is `[tokens, q_heads, dim]` and `k` and `v` are `[keys, kv_heads, dim]`, each as `shard`
    cuts it. If there are fewer queries than keys in all, they are the sequence's last tokens.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_array(name, tensor, "tokens", "heads", "dim")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    # Every rank sees every other's shapes, so that all refuse a bad call and none is left waiting.
    kind = [(x.shape[1:], x.dtype) for x in (q, k, v)]
    calls = _all_gather((len(q), len(k), len(v), kind), group)
    q_counts, k_counts, v_counts, kinds = map(list, zip(*calls, strict=True))
    if k_counts != v_counts or any(other != kind for other in kinds):
        raise ValueError(f"the ranks' q, k and v differ in heads, type or length: {calls}")
    queries = _shares("q", q_counts)[rank] + sum(k_counts) - sum(q_counts)
    keys = _shares("k", k_counts)

    def attend(owner: int, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # A part's keys are in order, so a query sees the first so many of them.
        ends = torch.searchsorted(keys[owner], queries, right=True)
        ranges = torch.stack([torch.zeros_like(ends), ends], -1)[:, None]
        plan = Plan([0, len(q)], [len(k)], key_ranges=ranges)
        out, lse = plan.run_with_lse(q, k, v, scale=scale, softcap=softcap)
        # Rounding to 16 bits after every merge would add up.
        return out.float(), lse

    # A call that will be refused is refused now, before any transfer has begun.
    Plan([0], []).run(q[:0], k[:0], v[:0], scale=scale, softcap=softcap)
    held, state = [k.detach().contiguous(), v.detach().contiguous()], None
    for hop in range(ranks):
        owner, is_last = (rank - hop) % ranks, hop == ranks - 1
        coming = [] if is_last else [x.new_empty(k_counts[owner - 1], *x.shape[1:]) for x in held]
        transfers = [] if is_last else _pass_on(held, coming, group)
        new = attend(owner, *held)
        state = new if state is None else merge_states([state[0], new[0]], [state[1], new[1]])
        for transfer in transfers:
            transfer.wait()
        held = coming
    assert state is not None
    return state[0].to(q.dtype)


def _positions(tokens: int, rank: int, ranks: int) -> torch.Tensor:
    bounds = [tokens * piece // (2 * ranks) for piece in range(2 * ranks + 1)]
    pieces = rank, 2 * ranks - 1 - rank
    return torch.cat([torch.arange(bounds[x], bounds[x + 1], device="cpu") for x in pieces])


def _shares(name: str, counts: list[int]) -> list[torch.Tensor]:
    """Each rank's positions, given how many it holds."""
    shares = [_positions(sum(counts), rank, len(counts)) for rank in range(len(counts))]
    if (wanted := [len(share) for share in shares]) != counts:
        raise ValueError(f"the ranks have {counts} tokens of {name}, but shard gives them {wanted}")
    return shares


def _all_gather(value: Any, group: Group) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _pass_on(held: list[torch.Tensor], coming: list[torch.Tensor], group: Group) -> Any:
    """Starts to send to the next rank, and to receive from the one before."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    ways = (dist.isend, held, (rank + 1) % ranks), (dist.irecv, coming, (rank - 1) % ranks)
    transfers = [
        dist.P2POp(start, tensor, group=group, group_peer=peer, tag=tag)
        for start, tensors, peer in ways
        for tag, tensor in enumerate(tensors)
        if tensor.numel()
    ]
    return dist.batch_isend_irecv(transfers) if transfers else []
