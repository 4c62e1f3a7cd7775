"""PyTorch's FlexAttention, compiled by Inductor, with a block mask that is built ahead."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ..calls import Form, Kernel, forms
from ..problem import DTYPES, Problem
from ..workload import Workload
from . import pytorch

_ATTEND = torch.compile(flex_attention, dynamic=False, fullgraph=True)
version = pytorch.version


def offered(workload: Workload) -> list[Form]:
    # Each form costs a compile for each shape, and only a mask says which keys are left out.
    return [form for form in forms(workload, DTYPES, folds=[True]) if not form.sliced]


def prepare(problem: Problem, form: Form, threads: int) -> Kernel:
    torch.compiler.reset()
    masks = [_mask(problem, seq, form) for seq in range(len(problem.workload.seqs))]
    bound: list[Callable[[], torch.Tensor]] = []
    for _ in range(problem.workload.layers):
        for tensors, mask in zip(problem.sequences(), masks, strict=True):
            q, k, v = (x.transpose(0, 1)[None].to(DTYPES[form.dtype], copy=True) for x in tensors)
            q = q.reshape(1, k.shape[1], -1, q.shape[3]) if form.folded else q
            inputs = (x.contiguous() for x in (q, k, v))
            bound.append(partial(_ATTEND, *inputs, block_mask=mask, enable_gqa=not form.folded))
    kernel = Kernel.of_calls(bound, lambda index: bound[index]())
    kernel.run()
    return kernel


def _mask(problem: Problem, seq: int, form: Form) -> object:
    """Whole blocks are skipped or taken, and only those at an edge look at the tensor."""
    workload, visible = problem.workload, problem.visible(seq)
    group = workload.q_heads // workload.kv_heads
    if form.folded:
        visible = visible.repeat(1, group, 1)
    elif len(visible) > 1:
        visible = visible.repeat_interleave(group, 0)
    heads, rows, keys = visible.shape

    def shows(_: object, head: torch.Tensor, row: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return visible[head, row, key] if heads > 1 else visible[0, row, key]

    return create_block_mask(shows, None, heads, rows, keys, device="cpu")
