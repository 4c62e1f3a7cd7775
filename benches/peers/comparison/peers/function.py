"""A Python function of the user's, with the signature that `heedful.testing` checks."""

import inspect
import itertools
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from .. import ComparisonError
from ..calls import Form, Kernel
from ..problem import Problem
from ..workload import RULES, Workload
from . import FUNCTION_VARIABLE


def version() -> str:
    _function()
    return Path(os.environ[FUNCTION_VARIABLE]).name


def offered(workload: Workload) -> list[Form]:
    """No form, if the function could not be told one of the workload's rules."""
    rules = {rule: getattr(workload, rule) for rule in RULES}
    if all(_takes(rule) or value is None or value is False for rule, value in rules.items()):
        return [Form(workload.dtype, packed=_takes("query_start_loc"))]
    return []


def prepare(problem: Problem, form: Form, threads: int) -> Kernel:
    workload, function = problem.workload, _function()
    batches = [workload.seqs] if form.packed else [(sequence,) for sequence in workload.seqs]
    tokens, keys = ([sum(seq[side] for seq in batch) for batch in batches] for side in (0, 1))
    parts = map(torch.split, problem.qkv, (tokens, keys, keys))
    layer = list(zip(batches, *parts, strict=True))
    calls = [partial(function, **_arguments(workload, *x)) for x in layer * workload.layers]

    def result(index: int) -> torch.Tensor:
        out = calls[index]()
        return (out[0] if isinstance(out, tuple) else out).transpose(0, 1)

    return Kernel.of_calls(calls, result)


def _arguments(
    workload: Workload, seqs: Sequence[Sequence[int]], *qkv: torch.Tensor
) -> dict[str, Any]:
    tokens, keys = zip(*seqs, strict=True)
    given = {name: x.clone() for name, x in zip("qkv", qkv, strict=True)}
    given["query_start_loc"] = torch.tensor([0, *itertools.accumulate(tokens)])
    given["seq_lens"], given["scale"] = torch.tensor(keys), workload.head_dim**-0.5
    given |= {rule: getattr(workload, rule) for rule in RULES}
    # Features that the function has, and that no workload here uses, are off.
    unused = {"kv_layout": "NHD", "index_block": 1, "k_scale": 1, "v_scale": 1}
    needed = (x.name for x in _parameters() if x.default is x.empty and x.kind != x.VAR_KEYWORD)
    off = {name: unused.get(name) for name in needed}
    return off | {name: value for name, value in given.items() if _takes(name)}


def _takes(name: str) -> bool:
    return any(x.name == name or x.kind == x.VAR_KEYWORD for x in _parameters())


def _parameters() -> list[inspect.Parameter]:
    return list(inspect.signature(_function()).parameters.values())


@cache
def _function() -> Callable[..., Any]:
    file, _, name = os.environ[FUNCTION_VARIABLE].rpartition(":")
    sys.path.insert(0, str(Path(file).parent))
    function: Callable[..., Any] | None = runpy.run_path(file).get(name)
    if not callable(function):
        raise ComparisonError(f"{file} has no function {name}")
    return function
