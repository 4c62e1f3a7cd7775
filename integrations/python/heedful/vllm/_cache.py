"""A layer's cache in vLLM: `[blocks, kv_heads, block_size, content]`, read in place.

The content is K then V. Where each token and head has scales, a float32 follows each of the two.
"""

from typing import Any

import torch

from .. import append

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
        """K, V, and the options with which `Plan.run` reads them."""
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

    def write(
        self, layer: Any, k: torch.Tensor, v: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
    ) -> None:
        if not self._has_token_scales:
            k_cache, v_cache, options = self.views(layer, cache)
            return append(k, v, k_cache, v_cache, slots, kv_layout="HND", **options)

        # `append` writes no scales that lie among their cache's bytes. So the new tokens are
        # quantized in pages of one token each, and then moved.
        tokens, heads, _ = k.shape
        new_k, new_v = (cache.new_empty(tokens, heads, 1, x.shape[2]) for x in (k, v))
        k_scales, v_scales = torch.empty(2, tokens, heads, 1, 1, dtype=torch.float32)
        options = self._formats | {"k_scales": k_scales, "v_scales": v_scales}
        append(k, v, new_k, new_v, torch.arange(tokens), kv_layout="HND", **options)
        parts = [part.view(cache.dtype) for part in (new_k, k_scales, new_v, v_scales)]
        kept, block_size = slots >= 0, cache.shape[2]
        slots = slots[kept]
        cache[slots // block_size, :, slots % block_size] = torch.cat(parts, 3)[kept, :, 0]
