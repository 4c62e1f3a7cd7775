"""Documents that are packed into one row, as `DataCollatorWithFlattening` packs them.

transformers' mask keeps them apart only in some models, and only without a cache.
"""

import torch

from .._arrays import check_array


def from_bounds(
    starts: torch.Tensor, key_starts: torch.Tensor, shape: tuple[int, int, int], causal: bool
) -> torch.Tensor:
    """Each token's own document as `[batch, tokens, 1, 2]`. The bounds count through all rows."""
    check_array("cu_seq_lens_q", starts, "documents + 1")
    check_array("cu_seq_lens_k", key_starts, "documents + 1")
    (batch, tokens, keys), starts, key_starts = shape, starts.long(), key_starts.long()
    token = torch.arange(batch * tokens, device=starts.device)
    # Tokens after the last document are padding, and have the empty one that follows it.
    document = torch.searchsorted(starts[1:].contiguous(), token, right=True)
    after = (document + 1).clamp(max=len(starts) - 1)
    first, end = key_starts[document], key_starts[after]
    if causal:
        end = end - (starts[after] - token - 1).clamp(min=0)
    row_start = torch.arange(batch, device=starts.device)[:, None, None, None] * keys
    return (torch.stack([first, end], -1).view(batch, tokens, 1, 2) - row_start).clamp(min=0)


def from_ids(seq_idx: torch.Tensor, causal: bool) -> torch.Tensor:
    """The same from `[batch, tokens]`, in which each run of one number is a document."""
    check_array("seq_idx", seq_idx, "batch", "tokens")
    document = (seq_idx.diff(prepend=seq_idx[:, :1]) != 0).cumsum(1)
    first, end = (torch.searchsorted(document, document, right=right) for right in (False, True))
    if causal:
        end = torch.arange(1, seq_idx.shape[1] + 1, device=seq_idx.device).expand_as(first)
    return torch.stack([first, end], -1)[:, :, None]


def inside(ranges: torch.Tensor | None, document: torch.Tensor | None) -> torch.Tensor | None:
    if ranges is None or document is None:
        return document if ranges is None else ranges
    return ranges.clamp(document[..., :1], document[..., 1:])
