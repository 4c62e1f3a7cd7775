"""The few names of vLLM that the back end imports, as vLLM 0.36 has them."""

import dataclasses
import enum
import sys
from types import ModuleType, SimpleNamespace
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class AttentionType(str, enum.Enum):
    DECODER = "decoder"
    ENCODER = "encoder"
    ENCODER_ONLY = "encoder_only"
    ENCODER_DECODER = "encoder_decoder"


class Base(Generic[T]):
    def __init__(self, *arguments):
        pass


@dataclasses.dataclass
class CommonAttentionMetadata:
    query_start_loc: Any
    query_start_loc_cpu: Any
    seq_lens: Any
    num_reqs: int
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    block_table_tensor: Any
    slot_mapping: Any
    causal: Any = True
    mm_req_doc_ranges: Any = None
    rswa_prefix_lens: Any = None


MODULES = {
    "vllm": {"__version__": "0.36.0", "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False)},
    "vllm.config": {"get_current_vllm_config_or_none": lambda: None},
    "vllm.v1.kv_cache_interface": dict.fromkeys(("AttentionSpec", "KVCacheLayout"), object),
    "vllm.v1.attention.backend": {
        **dict.fromkeys(("AttentionBackend", "AttentionImpl", "AttentionMetadataBuilder"), Base),
        "AttentionType": AttentionType,
        "CommonAttentionMetadata": CommonAttentionMetadata,
    },
}


def install():
    for name, values in MODULES.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(values)
