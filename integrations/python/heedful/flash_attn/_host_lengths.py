"""Batches whose lengths are known on the host, and so are planned exactly."""

import math

import torch

from .._call import Layout
from ._scores import Prepared, Scores, State


def layers_of_rows(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor,
    table: torch.Tensor,
    first_keys: torch.Tensor | None,
    scores: Scores,
) -> list[Prepared]:
    """A padded row of keys is read in place as one long page. The results' tokens are packed."""
    batch, tokens, _, _ = q.shape
    if k.shape[1] == 0:
        k, v = (x.new_empty(x.shape[0], 1, *x.shape[2:]) for x in (k, v))

    def layer(rows: slice, scores: Scores) -> Prepared:
        starts, ranges = [row * tokens for row in range(len(q[rows]) + 1)], None
        if first_keys is not None:
            ranges = torch.stack([first_keys[rows], seq_lens[rows]], -1)
            ranges = ranges.repeat_interleave(tokens, 0)[:, None]
        layout = Layout(starts, seq_lens[rows], table[rows], key_ranges=ranges)
        return scores.layer(layout, q[rows].flatten(0, 1), k, v)

    return [layer(*group) for group in scores.groups(batch)]


def attend_packed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: torch.Tensor,
    seq_lens: torch.Tensor,
    places: torch.Tensor,
    scores: Scores,
) -> State:
    """`places` is a block table, or for packed keys `cu_seqlens_k`."""
    table, key_starts = (places, None) if places.ndim == 2 else (None, places)
    whole = scores.layer(Layout(starts, seq_lens, table, cu_seqlens_k=key_starts), q, k, v)
    if not scores.has_slopes_for_each():
        return whole.run()

    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
    bounds = starts.tolist()
    for seq in range(len(seq_lens)):
        own, tokens = slice(seq, seq + 1), slice(bounds[seq], bounds[seq + 1])
        keys = slice(int(places[seq]) if table is None else 0, None)
        pages = None if table is None else table[own]
        layout = Layout([0, tokens.stop - tokens.start], seq_lens[own], pages)
        layer = scores.of_sequence(seq).layer(layout, q[tokens], k[keys], v[keys])
        out[tokens], lse[tokens] = layer.run()
    return out, lse
