"""The arguments that all three functions share, and the one call that they all come down to."""

from typing import Any, NamedTuple

import torch

from .._checks import check_shape
from .._plan import Plan

# `out`, and `lse` with its heads last.
State = tuple[torch.Tensor, torch.Tensor]


class Scores(NamedTuple):
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: torch.Tensor | None

    def check(self, batch: int, heads: int) -> None:
        if (slopes := self.alibi_slopes) is not None:
            check_shape("alibi_slopes", slopes, (heads,) if slopes.ndim == 1 else (batch, heads))

    def has_slopes_for_each(self) -> bool:
        """Kernels take one slope for each head, so such sequences run one at a time."""
        return self.alibi_slopes is not None and self.alibi_slopes.ndim == 2

    def of_sequence(self, seq: int) -> "Scores":
        if self.alibi_slopes is None or self.alibi_slopes.ndim == 1:
            return self
        return self._replace(alibi_slopes=self.alibi_slopes[seq])

    def sides(self) -> tuple[int | None, int | None]:
        """How many keys a query sees before its own, and after it."""
        left, right = (None if side < 0 else side for side in self.window_size)
        return left, right

    def plan(self, starts: Any, seq_lens: Any, table: Any = None, ranges: Any = None) -> Plan:
        left, right = self.sides()
        rules: Any = {"causal": bool(self.causal), "window_left": left, "window_right": right}
        return Plan(starts, seq_lens, table, key_ranges=ranges, **rules)

    def run(
        self, plan: Plan, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
    ) -> State:
        if q.is_cuda:
            plan._share()
        options |= {"softcap": self.softcap or None, "alibi_slopes": self.alibi_slopes}
        return plan.run_with_lse(q, k, v, scale=self.softmax_scale, **options)


def joined(states: list[State]) -> State:
    if len(states) == 1:
        return states[0]
    return torch.cat([out for out, _ in states]), torch.cat([lse for _, lse in states])
