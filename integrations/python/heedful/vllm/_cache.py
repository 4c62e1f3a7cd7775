"""A layer's cache in vLLM: `[blocks, kv_heads, block_size, content]`, read in place.

The content is K then V. Where each token and head has scales, a float32 follows each of the two.
"""

from typing import Any

import torch

SCALE_BYTES = 4

# For each --kv-cache-dtype, what its bytes hold if their type does not say.
CACHE_FORMATS = {
    "auto": None,
    "float16": None,
    "bfloat16": None,
    "fp8": "fp8_e4m3",
    "fp8_e4m3": "fp8_e4m3",
    "fp8_e5m2": "fp8_e5m2",
    "fp8_per_token_head": "fp8_e4m3",
    "int8_per_token_head": None,
}


class Storage:
    """One way of storing keys and values."""

    def __init__(self, kv_cache_dtype: str, head_size: int) -> None:
        self._head_size = head_size
        self._has_token_scales = kv_cache_dtype.endswith("per_token_head")
        self._has_layer_scales = kv_cache_dtype.startswith("fp8") and not self._has_token_scales
        self._formats = dict.fromkeys(("k_format", "v_format"), CACHE_FORMATS[kv_cache_dtype])
        if self._has_token_scales and head_size % SCALE_BYTES:
            raise NotImplementedError(
                f"the head size is {head_size}, but {kv_cache_dtype} needs a multiple of 4"
            )

    def views(self, layer: Any, cache: torch.Tensor) -> tuple[Any, Any, dict[str, Any]]:
        """K, V, and the options with which `append` writes them and `Plan.run` reads them."""
        size, options = self._head_size, dict[str, Any](self._formats)
        if self._has_token_scales:
            v_size = cache.shape[3] - size - 2 * SCALE_BYTES
            k, k_scales, v, v_scales = cache.split([size, SCALE_BYTES, v_size, SCALE_BYTES], 3)
            options["k_scales"] = k_scales.view(torch.float32)
            options["v_scales"] = v_scales.view(torch.float32)
            return k, v, options
        if self._has_layer_scales and layer._k_scale.numel() > 1:
            options["k_scales"] = layer._k_scale.float().view(1, -1, 1, 1)
            options["v_scales"] = layer._v_scale.float().view(1, -1, 1, 1)
        elif self._has_layer_scales:
            options["k_scale"], options["v_scale"] = layer._k_scale_float, layer._v_scale_float
        return cache[..., :size], cache[..., size:], options
