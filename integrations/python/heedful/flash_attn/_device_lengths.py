"""Batches whose lengths and pages are on a GPU, where the host cannot read them without waiting.

Plans are made from shapes alone, and the GPU turns the lengths into key lists or masks. So a
captured graph follows the lengths that it finds when it is replayed, and checks them too.
"""

import math
from typing import NamedTuple

import torch

from .._arrays import is_on_gpu
from .._call import Layout
from ._limits import within
from ._scores import Scores, State, joined

# A token with a list reads its keys by itself, which is wasteful for more than a few drafts.
_MOST_LISTED_TOKENS = 8
# A listed cache is planned as one sequence, which can have this many keys.
_MOST_LISTED_SLOTS = 2**24
_MOST_MASK_BYTES = 2**26


class Batch(NamedTuple):
    """Its tensors are int64, on the device of Q."""

    # [batch + 1]
    starts: torch.Tensor
    # [batch]: the first key that is not padding, and the one past the last.
    first_keys: torch.Tensor
    seq_lens: torch.Tensor
    # [batch, pages]; or for packed keys, where each sequence's begin.
    places: torch.Tensor
    most_tokens: int
    most_keys: int

    def slots(
        self, seqs: torch.Tensor, positions: torch.Tensor, is_used: torch.Tensor, k: torch.Tensor
    ) -> torch.Tensor:
        """Where keys lie among all those of `k`. Those that are not used give any key's place."""
        if k.ndim == 3:
            slots = (self.places[seqs] + positions).where(is_used, 0)
            return within(
                slots, 0, len(k) - 1, "cu_seqlens_k reaches key {value}, but k ends at {limit}"
            )
        columns = (positions // k.shape[1]).clamp(0, self.places.shape[1] - 1)
        pages = self.places[seqs, columns].where(is_used, 0)
        beyond = "block_table or cache_batch_idx has {value}, but the cache ends at {limit}"
        return within(pages, 0, len(k) - 1, beyond) * k.shape[1] + positions % k.shape[1]


def stay_on_gpu(q: torch.Tensor, *lengths_and_tables: object) -> bool:
    return is_on_gpu(q) and any(is_on_gpu(x) for x in lengths_and_tables)


def packed_batch(
    q: torch.Tensor,
    k: torch.Tensor,
    lengths: list[torch.Tensor],
    most_tokens: int,
    most_keys: int,
) -> Batch:
    """`lengths` is `cu_seqlens_q`, each sequence's keys, and a block table or `cu_seqlens_k`."""
    starts, keys, places = (x.to(q.device, torch.int64, non_blocking=q.is_cuda) for x in lengths)
    first = within(starts[:1], 0, 0, "cu_seqlens_q[0] is {value}, but must be {limit}")
    too_many = "a sequence has {value} new tokens, but max_seqlen_q is {limit}"
    counts = within(starts.diff(), 0, most_tokens, too_many)
    starts = torch.cat([first, counts]).cumsum(0)
    starts = within(starts, 0, len(q), "cu_seqlens_q reaches {value}, but q has {limit} tokens")
    keys = within(keys, 0, most_keys, "a sequence has {value} keys, but max_seqlen_k is {limit}")
    if places.ndim == 2:
        room = places.shape[1] * k.shape[1]
        keys = within(keys, 0, room, "a sequence has {value} keys, but block_table holds {limit}")
    else:
        excess = (keys - places.diff()).clamp(min=0)
        overrun = "seqused_k has {value} more keys than cu_seqlens_k gives a sequence"
        keys = keys - excess + within(excess, 0, 0, overrun)
    return Batch(starts, torch.zeros_like(keys), keys, places, most_tokens, most_keys)


def owners(starts: torch.Tensor, q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's sequence, and how far it stands before that sequence's end."""
    tokens = _count(q.shape[0], q)
    seqs = torch.searchsorted(starts[1:-1], tokens, right=True)
    return seqs, starts[seqs + 1] - tokens


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: Batch, scores: Scores
) -> State:
    """`q` is packed. `k` and `v` are packed too, or paged."""
    sizes = (*q.shape[:1], *k.shape[:-2], *batch.places.shape, batch.most_tokens, batch.most_keys)
    if 0 in sizes:
        lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
        return q.new_zeros(*q.shape[:2], v.shape[-1]), lse
    seqs, before_end = owners(batch.starts, q)
    is_short = batch.most_tokens <= _MOST_LISTED_TOKENS
    if is_short and scores.alibi_slopes is None and k.shape[:-2].numel() <= _MOST_LISTED_SLOTS:
        return _attend_listed(q, k, v, batch, scores, seqs[:, None], before_end[:, None])

    out, lse = _attend_padded(q, k, v, batch, scores)
    rows = ((seqs + 1) * batch.most_tokens - before_end).clamp(0, len(out) - 1)
    is_padding = (before_end <= 0)[:, None]
    return out[rows].masked_fill(is_padding[..., None], 0), lse[rows].masked_fill(
        is_padding, -math.inf
    )


def _attend_listed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: Batch,
    scores: Scores,
    seqs: torch.Tensor,
    before_end: torch.Tensor,
) -> State:
    """The whole cache is one sequence, read in place, in which each token lists its own keys."""
    first, end, width = batch.first_keys[seqs], batch.seq_lens[seqs], batch.most_keys
    own, left, right = end - before_end, scores.left, 0 if scores.causal else scores.right
    if right is not None:
        end = end.minimum(own + right + 1)
    if left is not None:
        first, width = first.maximum(own - left), min(width, left + batch.most_tokens)
    # A list's length is compiled in, so steps must share a few.
    positions = first + _count(1 << (int(width) - 1).bit_length(), q)
    is_seen = (positions < end) & (before_end > 0)
    lists = batch.slots(seqs, positions, is_seen, k).where(is_seen, -1).int()[:, None]
    table = torch.arange(k.shape[0], device="cpu")[None] if k.ndim == 4 else None
    layout = Layout([0, q.shape[0]], [k.shape[:-2].numel()], table)
    seeing_all = scores._replace(causal=False, left=None, right=None)
    return seeing_all.layer(layout, q, k, v, key_indices=lists).run()


def _attend_padded(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: Batch, scores: Scores
) -> State:
    """Copies each sequence to the end of a padded row, where distances are what they were."""
    tokens, keys, size = batch.most_tokens, batch.most_keys, len(batch.seq_lens)
    at_once = 1 if scores.has_slopes_for_each() else max(1, _MOST_MASK_BYTES // (tokens * keys))
    states = []
    for first in range(0, size, at_once):
        count = min(at_once, size - first)
        seqs = first + _count(count, q)[:, None]
        rows = (batch.starts[seqs + 1] - tokens + _count(tokens, q)).clamp(0, len(q) - 1)
        positions = batch.seq_lens[seqs] - keys + _count(keys, q)
        is_real = positions >= batch.first_keys[seqs]
        slots = batch.slots(seqs, positions, is_real, k).flatten()
        at = (slots,) if k.ndim == 3 else (slots // k.shape[1], slots % k.shape[1])
        mask = is_real[:, None].expand(count, tokens, keys).reshape(count * tokens, 1, keys)
        layout = Layout([row * tokens for row in range(count + 1)], [keys] * count)
        qkv = q[rows.flatten()], k[at], v[at]
        states.append(scores.of_sequence(first).layer(layout, *qkv, mask=mask).run())
    return joined(states)


def _count(size: int, beside: torch.Tensor) -> torch.Tensor:
    return torch.arange(size, device=beside.device)
