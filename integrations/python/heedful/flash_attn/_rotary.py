"""Rotary position embeddings, which `flash_attn_with_kvcache` can apply."""

import torch

from .._arrays import check_array
from .._checks import check_shape
from ._limits import within


def rotated(
    x: torch.Tensor,
    positions: torch.Tensor,
    rotary_cos: torch.Tensor,
    rotary_sin: torch.Tensor,
    interleaved: bool,
) -> torch.Tensor:
    """Rotates neighbouring pairs of a head's first elements, or else pairs from the two halves."""
    check_array("rotary_cos", rotary_cos, "positions", "rotary_dim / 2")
    check_shape("rotary_sin", rotary_sin, tuple(rotary_cos.shape))
    width = 2 * rotary_cos.shape[1]
    if width > x.shape[3]:
        raise ValueError(f"rotary_cos rotates {width} elements, but a head has {x.shape[3]}")
    beyond = "a token is at position {value}, but rotary_cos ends at {limit}"
    positions = within(positions, 0, len(rotary_cos) - 1, beyond).to(x.device)
    cos, sin = (table[positions][:, :, None].float() for table in (rotary_cos, rotary_sin))
    axis, split = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = x[..., :width].float().unflatten(-1, split).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., width:]], -1)
