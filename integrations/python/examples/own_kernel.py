"""A stand-in for a kernel of your own, to check with `heedful.testing` and to time with the peers.

It names no `query_start_loc` and no `block_table`, so it gets one sequence at a time.
"""

import torch


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float
) -> torch.Tensor:
    """`q` is `[tokens, q_heads, dim]`, and `k` and `v` are `[keys, kv_heads, dim]`."""
    tokens, keys = len(q), len(k)
    visible = torch.ones(tokens, keys, dtype=torch.bool).tril(keys - tokens) if causal else None
    rows = (x.float().transpose(0, 1)[None] for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        *rows, attn_mask=visible, scale=scale, enable_gqa=True
    )
    return out[0].transpose(0, 1).to(q.dtype)
