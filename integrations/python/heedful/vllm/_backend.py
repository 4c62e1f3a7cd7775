"""What Heedful tells vLLM that it can do."""

import dataclasses
from typing import Any, ClassVar, NoReturn

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionType
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from .._native import MAX_HEAD_DIM
from ._cache import CACHE_FORMATS, SCALE_BYTES
from ._layer import HeedfulImpl
from ._step import StepBuilder


class HeedfulBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = list(CACHE_FORMATS)

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type[HeedfulImpl]:
        return HeedfulImpl

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Makes room for the scales that each token and head has."""
        if spec.state_content_bytes is not None or not spec.kv_quant_mode.is_per_token_head:
            return spec
        size = spec.head_size + spec.head_size_v + 2 * SCALE_BYTES
        return dataclasses.replace(spec, state_content_bytes=size)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= MAX_HEAD_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def _yes(cls) -> bool:
        return True

    supports_batch_invariance = supports_mm_prefix = supports_non_causal = _yes
    supports_per_head_quant_scales = supports_sink = supports_sliding_window = _yes


class NoLatentBackend(AttentionBackend):
    """Stands where vLLM looks for latent attention, which would otherwise run without Heedful."""

    @staticmethod
    def _refuse(*arguments: Any) -> NoReturn:
        raise NotImplementedError(
            "Heedful does not serve vLLM's latent attention (MLA): unset HEEDFUL_VLLM, or set "
            "VLLM_MLA_DISABLE=1 to cache whole keys and values"
        )

    get_name = get_impl_cls = get_builder_cls = _refuse
