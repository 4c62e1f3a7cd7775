"""The arguments that all the functions share, and the one call that they all come down to."""

import math
from typing import Any, NamedTuple

import torch

from .. import _native
from .._arrays import Number
from .._call import Keywords, Layout, Rules
from .._checks import check_shape
from .._plan import Plan

Window = tuple[int | None, int | None] | None
# `out`, and `lse` with its heads last.
State = tuple[torch.Tensor, torch.Tensor]


class Scores(NamedTuple):
    scale: Number | None
    causal: bool
    # How many keys a query sees before its own, and after it.
    left: int | None
    right: int | None
    softcap: float | None
    alibi_slopes: torch.Tensor | None

    def check(self, batch: int, heads: int) -> None:
        is_shared = getattr(self.alibi_slopes, "ndim", 1) == 1
        check_shape("alibi_slopes", self.alibi_slopes, (heads,) if is_shared else (batch, heads))

    def has_slopes_for_each(self) -> bool:
        """Kernels take one slope for each head, so such sequences run one at a time."""
        return self.alibi_slopes is not None and self.alibi_slopes.ndim == 2

    def of_sequence(self, seq: int) -> "Scores":
        if self.alibi_slopes is None or self.alibi_slopes.ndim == 1:
            return self
        return self._replace(alibi_slopes=self.alibi_slopes[seq])

    def groups(self, batch: int) -> list[tuple[slice, "Scores"]]:
        """The rows that can run in one call."""
        if not self.has_slopes_for_each() or batch == 0:
            return [(slice(None), self._replace(alibi_slopes=None) if batch == 0 else self)]
        return [(slice(row, row + 1), self.of_sequence(row)) for row in range(batch)]

    def options(self) -> Keywords:
        return {"scale": self.scale, "softcap": self.softcap, "alibi_slopes": self.alibi_slopes}

    def layer(self, layout: Layout, *qkv: torch.Tensor, **options: Any) -> "Prepared":
        plan = Plan._fixed(Rules(self.causal, self.left, self.right), layout)
        return Prepared(plan, qkv, self.options() | options)

    def softmax_lse(
        self, lse: torch.Tensor, seqs: torch.Tensor, positions: torch.Tensor, most_keys: int
    ) -> torch.Tensor:
        """FlashAttention 2's, from `[..., heads]` and each token's sequence and position.

        Its causal kernel adds `slope * key`, which is more than ALiBi's bias by `slope * query`.
        """
        is_local = self.left is not None and self.left < most_keys
        if self.alibi_slopes is not None and (self.causal or self.right == 0) and not is_local:
            slopes = self.alibi_slopes[seqs] if self.has_slopes_for_each() else self.alibi_slopes
            lse = lse + slopes.float() * positions[..., None]
        return lse.masked_fill(lse == -math.inf, math.inf)


def scores_of(
    scale: Number | None, causal: bool, window: Window, softcap: float | None, slopes: Any
) -> Scores:
    left, right = (None if side is None or side < 0 else side for side in window or (None, None))
    return Scores(scale, bool(causal), left, right, softcap or None, slopes)


class Prepared(NamedTuple):
    """A call that is ready to run."""

    plan: Plan
    qkv: tuple[torch.Tensor, ...]
    options: Keywords

    def check(self) -> None:
        """Refuses what `run` would, and computes nothing."""
        q, k, v = self.qkv
        _native.attend(self.plan._plan(), q, k, v, self.options | {"only_check": True})

    def run(self) -> State:
        q, k, v = self.qkv
        return self.plan.run_with_lse(q, k, v, **self.options)


def joined(states: list[State]) -> State:
    if len(states) == 1:
        return states[0]
    return torch.cat([out for out, _ in states]), torch.cat([lse for _, lse in states])
