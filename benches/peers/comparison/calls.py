"""Cuts a step into the dense calls that an expert would make by hand to a peer's kernel."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from .problem import DTYPES, Problem
from .workload import FEW_TOKENS, Workload

_LEAST_SLICE = 64


@dataclass(frozen=True)
class Form:
    """One way to use a peer."""

    dtype: str
    sliced: bool = False
    """Queries are cut into slices, each given only the keys that it can see."""
    folded: bool = False
    """With few new tokens, a group's heads become rows, so that K and V are read once."""
    packed: bool = False
    """The whole batch is one call."""
    in_place: bool = False
    """A state is updated where it lies."""
    channel_major: bool = False
    """A convolution's tensors have the tokens last."""

    def __str__(self) -> str:
        return " ".join(
            [self.dtype, *(name for name, value in vars(self).items() if value is True)]
        )


def forms(workload: Workload, dtypes: Iterable[str], folds: Iterable[bool]) -> list[Form]:
    """Every combination worth trying, in f32 and in the workload's type where the peer has it."""
    return [
        Form(*choice)
        for choice in itertools.product(
            [dtype for dtype in dtypes if dtype in ("f32", workload.dtype)],
            [True, False] if workload.is_sliceable() else [False],
            folds if workload.is_foldable() else [False],
        )
    ]


@dataclass(frozen=True)
class DenseCall:
    """Q, K and V are `[1, heads, rows, dim]`, and `visible` is `[query rows, keys]`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    visible: torch.Tensor

    @cached_property
    def is_full(self) -> bool:
        return bool(self.visible.all())

    @cached_property
    def is_causal(self) -> bool:
        """Whether the mask is the triangle in which the last query sees every key."""
        rows, keys = self.visible.shape
        return bool(torch.equal(self.visible, torch.ones_like(self.visible).tril(keys - rows)))

    @property
    def is_square_causal(self) -> bool:
        return bool(self.q.shape[2] == self.k.shape[2]) and self.is_causal

    @property
    def scale(self) -> float:
        return float(self.q.shape[3] ** -0.5)

    def bias(self, dtype: torch.dtype, hidden: float = -torch.inf) -> torch.Tensor:
        return torch.zeros(self.visible.shape, dtype=dtype).masked_fill_(~self.visible, hidden)

    def repeated_kv(self) -> list[torch.Tensor]:
        """K and V with a head for each query head, for kernels that know no groups."""
        group = self.q.shape[1] // self.k.shape[1]
        return [x if group == 1 else x.repeat_interleave(group, 1) for x in (self.k, self.v)]

    def folded(self) -> Self:
        _, q_heads, tokens, dim = self.q.shape
        _, kv_heads, keys, _ = self.k.shape
        if tokens > FEW_TOKENS or tokens == keys:
            return self
        q = self.q.reshape(1, kv_heads, -1, dim)
        return replace(self, q=q, visible=self.visible.repeat(q_heads // kv_heads, 1))


@dataclass(frozen=True)
class Kernel:
    """A peer that is ready to run a whole step."""

    run: Callable[[], object]
    calls: int
    result: Callable[[int], torch.Tensor]
    """After a run, one call's output as `[heads, rows, dim]`, with or without a leading 1."""

    @classmethod
    def of_calls(
        cls, calls: Sequence[Callable[[], object]], result: Callable[[int], torch.Tensor]
    ) -> Self:
        """For a peer that has no graph to hold the calls."""

        def run() -> None:
            for call in calls:
                call()

        return cls(run, len(calls), result)

    def first_layer(self, layers: int, like: torch.Tensor) -> torch.Tensor:
        """The output in the shape of Heedful's, which starts with tokens and heads."""
        shape = (like.shape[1], -1, like[0, 0].numel())
        pieces = [self.result(i).reshape(shape) for i in range(self.calls // layers)]
        return torch.cat(pieces, dim=1).transpose(0, 1).reshape(like.shape)


def step_calls(problem: Problem, form: Form) -> Iterator[DenseCall]:
    """Every layer's calls. Each has contiguous tensors of its own, in the form's type."""

    def copy(x: torch.Tensor) -> torch.Tensor:
        dtype = DTYPES[form.dtype] if x.is_floating_point() else x.dtype
        return torch.empty(x.shape, dtype=dtype).copy_(x)

    for call in list(_layer_calls(problem, form)) * problem.workload.layers:
        yield DenseCall(copy(call.q), copy(call.k), copy(call.v), call.visible)


def _layer_calls(problem: Problem, form: Form) -> Iterator[DenseCall]:
    workload = problem.workload
    for q, k, v in problem.sequences():
        first = len(k) - len(q)
        for positions in _slices(workload, range(first, len(k)), form.sliced):
            spans = [workload.visible_keys(position, len(k)) for position in positions]
            starts, stops = torch.tensor([(span.start, span.stop) for span in spans]).T[..., None]
            used = slice(spans[0].start, spans[-1].stop)
            columns = torch.arange(used.start, used.stop)
            rows = (q[positions.start - first : positions.stop - first], k[used], v[used])
            q_heads, k_heads, v_heads = (x.transpose(0, 1)[None] for x in rows)
            call = DenseCall(q_heads, k_heads, v_heads, (starts <= columns) & (columns < stops))
            yield call.folded() if form.folded else call


def _slices(workload: Workload, positions: range, sliced: bool) -> list[range]:
    if not sliced:
        return [positions]
    size = workload.chunk or max(_LEAST_SLICE, (workload.window_left or 0) // 4)
    cuts = [positions.start, *(p for p in positions[1:] if p % size == 0), positions.stop]
    return [range(*ends) for ends in itertools.pairwise(cuts)]
