"""One of vLLM's attention layers."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from .. import append
from .._native import MAX_HEAD_DIM
from ._cache import CACHE_FORMATS, Storage
from ._step import Sight, StepMetadata


class HeedfulImpl(AttentionImpl[StepMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        # The CPU platform asks a back end about nothing but the cache's type.
        unserved = [name for name, value in others.items() if value is not None]
        unserved += _unserved_settings(get_current_vllm_config_or_none())
        if kv_cache_dtype not in CACHE_FORMATS:
            unserved.append(f"--kv-cache-dtype {kv_cache_dtype}")
        if head_size > MAX_HEAD_DIM:
            unserved.append(f"a head size of {head_size}, whose limit is {MAX_HEAD_DIM}")
        if attn_type not in tuple(AttentionType):
            unserved.append(f"the attention type {attn_type}")
        if unserved:
            raise NotImplementedError(
                f"Heedful does not serve {', '.join(unserved)}: unset HEEDFUL_VLLM"
            )

        # vLLM reads these.
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.sliding_window, self.kv_cache_dtype = sliding_window, kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.attn_type, self.logits_soft_cap = attn_type, logits_soft_cap or None
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )
        # Their values are loaded later, so they must not be copied now.
        self.sinks = sinks

        self._is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._storage = Storage(kv_cache_dtype, head_size)

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self._is_encoder:
            # Either may be padded.
            tokens = min(len(key), len(slot_mapping))
            k, v, slots = key[:tokens], value[:tokens], slot_mapping[:tokens]
            k_cache, v_cache, options = self._storage.views(layer, kv_cache)
            append(k, v, k_cache, v_cache, slots, kv_layout="HND", **options)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: StepMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Heedful does not serve output_scale or output_block_scale")
        if getattr(layer, "doc_range_segments", False):
            raise NotImplementedError(
                "Heedful does not serve doc_range_segments: unset HEEDFUL_VLLM"
            )
        # vLLM's profiling run has no step.
        if attn_metadata is None:
            return output.zero_()
        options: dict[str, Any] = {}
        if not self._is_encoder:
            key, value, options = self._storage.views(layer, kv_cache)
        cuts_spans = getattr(layer, "mm_prefix_clamp_sliding_window", False)
        has_spans = getattr(layer, "use_mm_prefix", True)
        sight = Sight(self.sliding_window, self._is_encoder, has_spans, cuts_spans)
        return attn_metadata.plan(sight).run(
            query,
            key,
            value,
            out=output,
            scale=self.scale,
            softcap=self.logits_soft_cap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            **options,
        )


def _unserved_settings(config: Any) -> list[str]:
    if config is None:
        return []
    parallel, connector = config.parallel_config, config.kv_transfer_config
    settings = {
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        # Connectors take a CPU_ATTN cache to be in the packed layout of vLLM's own kernels.
        "--kv-transfer-config": connector is not None and connector.kv_connector is not None,
        "rswa_window": getattr(config.model_config, "rswa_window", None) is not None,
    }
    return [name for name, is_set in settings.items() if is_set]
