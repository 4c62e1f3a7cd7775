"""One ragged batch that several tests share, and its attention written out in float64."""

import math

import numpy as np
import torch

STARTS, SEQ_LENS = [0, 6, 7, 7, 12], [6, 19, 3, 14]
TABLE = [[9, 2, -1, -1, -1], [0, 11, 4, 7, 5], [1, -1, -1, -1, -1], [10, 3, 8, 6, -1]]
SLOTS = [row[j // 4] * 4 + j % 4 for row, n in zip(TABLE, SEQ_LENS, strict=True) for j in range(n)]


def packed():
    return torch.randn(12, 4, 16), torch.randn(42, 2, 16), torch.randn(42, 2, 8)


def attention(q, k, v, sees, adjust=lambda s, p, j: s, sinks=None, scale=0.25):
    """One sequence's `out` and `lse`. `p` is each query's position, and `j` each key's."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    p, j = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
    scores = adjust(torch.einsum("thd,jhd->htj", q.double(), k) * scale, p, j)
    scores = scores.masked_fill(~sees(p, j), -math.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else lse.logaddexp(sinks[:, None].double())
    weights = (scores - lse[..., None]).exp().nan_to_num()
    return torch.einsum("htj,jhd->thd", weights, v).float(), lse.T.float()


def reference(q, k, v, sees=lambda p, j: j <= p, **options):
    """That of the whole batch."""
    parts = q.split(np.diff(STARTS).tolist()), k.split(SEQ_LENS), v.split(SEQ_LENS)
    states = [attention(*qkv, sees, **options) for qkv in zip(*parts, strict=True)]
    return tuple(map(torch.cat, zip(*states, strict=True)))


def caches(dtype=torch.float32, kv_layout="NHD"):
    shape = (12, 4, 2) if kv_layout == "NHD" else (12, 2, 4)
    return [torch.full((*shape, dim), math.nan).to(dtype) for dim in (16, 8)]


def visible_reference(q, k, v, visible):
    """For one sequence. `visible` broadcasts to `[heads, tokens, keys]`."""
    return attention(q, k, v, lambda p, j: visible, scale=q.shape[2] ** -0.5)[0]
