"""PyTorch's `scaled_dot_product_attention`."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from ..calls import DenseCall, Form, Kernel, forms, step_calls
from ..problem import DTYPES, Problem
from ..workload import Workload

Sdpa = Callable[..., torch.Tensor]


def version() -> str:
    return str(torch.__version__).split("+")[0]


def offered(workload: Workload) -> list[Form]:
    return forms(workload, DTYPES, folds=[True])


def prepare(problem: Problem, form: Form, threads: int) -> Kernel:
    return calls_of(scaled_dot_product_attention, problem, form)


def calls_of(sdpa: Sdpa, problem: Problem, form: Form) -> Kernel:
    bound = [_bind(sdpa, call) for call in step_calls(problem, form)]
    return Kernel.of_calls(bound, lambda index: bound[index]())


def _bind(sdpa: Sdpa, call: DenseCall) -> Callable[[], torch.Tensor]:
    attend = partial(sdpa, call.q, call.k, call.v, enable_gqa=True)
    if call.is_full:
        return attend
    if call.is_square_causal:
        return partial(attend, is_causal=True)
    return partial(attend, attn_mask=call.bias(call.q.dtype))
