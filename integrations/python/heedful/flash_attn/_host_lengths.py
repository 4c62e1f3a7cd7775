"""Batches whose lengths are known on the host, and so are planned exactly."""

import math

import torch

from ._scores import Scores, State, joined


def attend_whole_rows(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> State:
    """Each row of `q` sees the whole of its row of `k`. The result's tokens are packed."""
    (batch, tokens, _, _), keys = q.shape, k.shape[1]
    if not q.is_cuda:
        seq_lens, table = torch.full((batch,), keys, device="cpu"), _count(batch)[:, None]
        return attend_rows(q, k, v, seq_lens, table, None, scores)

    # As pages, rows of every new length would need kernels of their own.
    def attend(rows: slice, scores: Scores) -> State:
        count = q[rows].shape[0]
        plan = scores.plan(_count(count + 1) * tokens, torch.full((count,), keys, device="cpu"))
        return scores.run(plan, *(x[rows].flatten(0, 1) for x in (q, k, v)))

    return joined([attend(*group) for group in _groups(batch, scores)])


def attend_rows(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor,
    table: torch.Tensor,
    first_keys: torch.Tensor | None,
    scores: Scores,
) -> State:
    """A padded row of keys is read in place as one long page. The result's tokens are packed."""
    batch, tokens, _, _ = q.shape
    if k.shape[1] == 0:
        k, v = (x.new_empty(x.shape[0], 1, *x.shape[2:]) for x in (k, v))

    def attend(rows: slice, scores: Scores) -> State:
        starts, ranges = _count(q[rows].shape[0] + 1) * tokens, None
        if first_keys is not None:
            ranges = torch.stack([first_keys[rows].long(), seq_lens[rows]], -1)
            ranges = ranges.repeat_interleave(tokens, 0)[:, None]
        plan = scores.plan(starts, seq_lens[rows], table[rows], ranges)
        return scores.run(plan, q[rows].flatten(0, 1), k, v)

    return joined([attend(*group) for group in _groups(batch, scores)])


def attend_packed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: torch.Tensor,
    key_starts: torch.Tensor,
    table: torch.Tensor | None,
    scores: Scores,
) -> State:
    if table is None and not torch.compiler.is_compiling() and key_starts[0] != 0:
        raise ValueError(f"cu_seqlens_k[0] is {int(key_starts[0])}, but must be 0")
    seq_lens = key_starts.diff()
    if not scores.has_slopes_for_each():
        return scores.run(scores.plan(starts, seq_lens, table), q, k, v)

    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
    bounds, key_bounds = starts.tolist(), key_starts.tolist()
    for seq in range(len(seq_lens)):
        own, tokens = slice(seq, seq + 1), slice(bounds[seq], bounds[seq + 1])
        keys = slice(key_bounds[seq] if table is None else 0, None)
        pages = None if table is None else table[own]
        plan = scores.plan([0, tokens.stop - tokens.start], seq_lens[own], pages)
        out[tokens], lse[tokens] = scores.of_sequence(seq).run(plan, q[tokens], k[keys], v[keys])
    return out, lse


def _groups(batch: int, scores: Scores) -> list[tuple[slice, Scores]]:
    """The rows that can run in one call."""
    if not scores.has_slopes_for_each() or batch == 0:
        return [(slice(None), scores._replace(alibi_slopes=None) if batch == 0 else scores)]
    return [(slice(row, row + 1), scores.of_sequence(row)) for row in range(batch)]


def _count(size: int) -> torch.Tensor:
    return torch.arange(size, device="cpu")
