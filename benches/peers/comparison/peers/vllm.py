"""vLLM's CPU kernel, on its own paged cache, with the whole batch in one call.

It needs a CPU build of vLLM, which is not installed with the other peers: give its `--python`.
"""

import itertools
import os
from functools import partial

os.environ["VLLM_NO_USAGE_STATS"] = "1"

import torch
import vllm
from vllm import _custom_ops as ops
from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

from ..calls import Form, Kernel
from ..problem import DTYPES, Problem
from ..workload import Workload

_PAGE_SIZE = 128
"""vLLM's default on the CPU."""
_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256)


def version() -> str:
    return str(vllm.__version__)


def offered(workload: Workload) -> list[Form]:
    # Its one window reaches as far each way, unless the mask is causal.
    has_window = workload.causal or workload.window_left == workload.window_right
    if workload.chunk or not has_window or workload.head_dim not in _HEAD_SIZES:
        return []
    return [Form(dtype, packed=True) for dtype in dict.fromkeys(("f32", workload.dtype))]


def prepare(problem: Problem, form: Form, threads: int) -> Kernel:
    workload, dtype = problem.workload, DTYPES[form.dtype]
    tokens, keys = zip(*workload.seqs, strict=True)
    table, slots = problem.pages(_PAGE_SIZE, is_shuffled=False)
    isa = _get_attn_isa(dtype, _PAGE_SIZE, workload.head_dim)
    window = -1 if workload.window_left is None else workload.window_left + 1
    step = {
        "query_start_loc": torch.tensor([0, *itertools.accumulate(tokens)], dtype=torch.int32),
        "seq_lens": torch.tensor(keys, dtype=torch.int32),
        "causal": workload.causal,
    }
    schedule = ops.cpu_attn_get_scheduler_metadata(
        num_reqs=len(keys),
        num_heads=workload.q_heads,
        num_kv_heads=workload.kv_heads,
        head_dim=workload.head_dim,
        dtype=dtype,
        sliding_window_size=window,
        isa=isa,
        enable_kv_split=True,
        **step,
    )
    attend = partial(
        ops.cpu_attention_with_kv_cache,
        scale=workload.head_dim**-0.5,
        alibi_slopes=None,
        sliding_window=window,
        block_table=table,
        softcap=0,
        scheduler_metadata=schedule,
        s_aux=None,
        **step,
    )
    calls, outs = [], []
    for _ in range(workload.layers):
        q, k, v = (x.to(dtype, copy=True) for x in problem.qkv)
        shape = (int(table.max()) + 1, workload.kv_heads, _PAGE_SIZE, workload.head_dim)
        k_cache, v_cache = (torch.zeros(shape, dtype=dtype) for _ in range(2))
        ops.cpu_attn_reshape_and_cache(k, v, k_cache, v_cache, slots, isa)
        outs.append(torch.empty_like(q))
        calls.append(
            partial(attend, query=q, key_cache=k_cache, value_cache=v_cache, output=outs[-1])
        )
    return Kernel.of_calls(calls, lambda index: outs[index].transpose(0, 1))
