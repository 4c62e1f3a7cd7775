"""One ragged batch that several tests share, and its attention written out in float64."""

import math

import numpy as np
import torch

STARTS, SEQ_LENS = [0, 6, 7, 7, 12], [6, 19, 3, 14]
TABLE = [[9, 2, -1, -1, -1], [0, 11, 4, 7, 5], [1, -1, -1, -1, -1], [10, 3, 8, 6, -1]]
SLOTS = [row[j // 4] * 4 + j % 4 for row, n in zip(TABLE, SEQ_LENS, strict=True) for j in range(n)]


def packed():
    return torch.randn(12, 4, 16), torch.randn(42, 2, 16), torch.randn(42, 2, 8)


def reference(all_q, all_k, all_v, sees=lambda p, j: j <= p, adjust=lambda s, p, j: s, sinks=None):
    outs, lses = [], []
    parts = all_q.split(np.diff(STARTS).tolist()), all_k.split(SEQ_LENS), all_v.split(SEQ_LENS)
    for q, k, v in zip(*parts, strict=True):
        k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
        p, j = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
        scores = adjust(torch.einsum("thd,jhd->htj", q.double(), k) / 4, p, j)
        scores = scores.masked_fill(~sees(p, j), -math.inf)
        lse = (
            scores.logsumexp(-1)
            if sinks is None
            else scores.logsumexp(-1).logaddexp(sinks[:, None])
        )
        outs.append(torch.einsum("htj,jhd->thd", (scores - lse[..., None]).exp(), v))
        lses.append(lse.T)
    return torch.cat(outs).float(), torch.cat(lses).float()


def caches(dtype=torch.float32, kv_layout="NHD"):
    shape = (12, 4, 2) if kv_layout == "NHD" else (12, 2, 4)
    return [torch.full((*shape, dim), math.nan).to(dtype) for dim in (16, 8)]


def visible_reference(q, k, v, visible):
    """For one sequence. `visible` broadcasts to `[heads, tokens, keys]`."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return out.transpose(0, 1).float()
