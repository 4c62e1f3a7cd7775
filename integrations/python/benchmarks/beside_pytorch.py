"""Times Heedful's Python calls beside PyTorch's attention, on a workloads file.

PyTorch gets its best form: contiguous K and V, the workload's type or float32, a decode step's
grouped heads as rows, and windows and chunks whole or sliced by hand. "drop-in" is the very same
calls in the workload's type with only the function changed. "plan" is one `Plan.run` a layer, on a
shuffled paged cache if the workload has pages, with the planning included.

Sides take turns, and each figure is its side's fastest round, in milliseconds a layer.
"""

import argparse
import functools
import itertools
import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import heedful

Workload = dict[str, Any]
Qkv = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
# Runs every layer, and gives the last token's result as [q_heads, head_dim].
Form = Callable[[], torch.Tensor]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
RULES = ("causal", "window_left", "window_right", "chunk")


def random_layers(w: Workload) -> list[list[Qkv]]:
    """Each layer's and sequence's `[heads, tokens, dim]`. Layers have their own memory."""

    def random(heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(heads, tokens, w["head_dim"]).to(DTYPES[w["dtype"]])

    q_heads, kv_heads = w["q_heads"], w["kv_heads"]
    layer = [(random(q_heads, m), random(kv_heads, n), random(kv_heads, n)) for m, n in w["seqs"]]
    return [[(q.clone(), k.clone(), v.clone()) for q, k, v in layer] for _ in range(w["layers"])]


def visible(w: Workload, tokens: int, keys: int) -> torch.Tensor:
    query, key = torch.arange(keys - tokens, keys)[:, None], torch.arange(keys)
    right = 0 if w["causal"] else w.get("window_right", keys)
    seen = (key >= query - w.get("window_left", keys)) & (key <= query + right)
    return seen & (key // w["chunk"] == query // w["chunk"]) if "chunk" in w else seen


def sdpa_calls(
    w: Workload, qkv: Qkv, dtype: torch.dtype, sliced: bool
) -> Iterator[tuple[Any, ...]]:
    """The positional arguments of one sequence's calls."""
    q, k, v = qkv
    seen = visible(w, q.shape[1], k.shape[1])
    step = w.get("chunk", max(64, w.get("window_left", 0) // 4)) if sliced else len(seen)
    for queries, rows in zip(q.split(step, 1), seen.split(step), strict=True):
        used = rows.any(0).nonzero()
        keys = slice(int(used[0]), int(used[-1]) + 1)
        rows, mask = rows[:, keys], None
        is_causal = not rows.all() and torch.equal(rows, torch.ones_like(rows).tril())
        if not rows.all() and not is_causal:
            mask = torch.zeros(rows.shape, dtype=dtype).masked_fill(~rows, -math.inf)
        elif q.shape[1] == 1:
            queries = queries.reshape(len(k), -1, w["head_dim"])
        tensors = (x[None].to(dtype).contiguous() for x in (queries, k[:, keys], v[:, keys]))
        yield (*tensors, mask, 0.0, is_causal)


def sdpa_form(sdpa: Callable[..., torch.Tensor], w: Workload, calls: list[tuple[Any, ...]]) -> Form:
    def run() -> torch.Tensor:
        for arguments in calls:
            out = sdpa(*arguments, enable_gqa=True)
        return out.reshape(w["q_heads"], -1, w["head_dim"])[:, -1]

    return run


def plan_form(w: Workload, layers: list[list[Qkv]]) -> Form:
    starts = [0, *itertools.accumulate(tokens for tokens, _ in w["seqs"])]
    seq_lens, page_size = [keys for _, keys in w["seqs"]], w.get("page_size")
    table = None
    if page_size:
        counts = [-(-keys // page_size) for keys in seq_lens]
        order = torch.randperm(sum(counts))
        table = torch.nn.utils.rnn.pad_sequence(order.split(counts), batch_first=True)

    def packed(parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return torch.cat([part.transpose(0, 1) for part in parts])

    def stored(parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
        if not page_size:
            return packed(parts)
        whole = (torch.nn.functional.pad(x, (0, 0, 0, -x.shape[1] % page_size)) for x in parts)
        return packed(tuple(whole)).unflatten(0, (-1, page_size))[order.argsort()]

    columns = (zip(*layer, strict=True) for layer in layers)
    inputs = [(packed(q), stored(k), stored(v)) for q, k, v in columns]
    rules = {name: w[name] for name in RULES if name in w}

    def run() -> torch.Tensor:
        plan = heedful.Plan(starts, seq_lens, table, **rules)
        for q, k, v in inputs:
            out = plan.run(q, k, v)
        return out[-1]

    return run


def forms(w: Workload) -> dict[str, list[Form]]:
    layers, own = random_layers(w), DTYPES[w["dtype"]]
    sides: dict[str, list[Form]] = {"pytorch": [], "drop-in": [], "plan": [plan_form(w, layers)]}
    slicings = [False, True] if w.keys() & {"window_left", "chunk"} else [False]
    for dtype, sliced in itertools.product({own, torch.float32}, slicings):
        sequences = itertools.chain.from_iterable(layers)
        calls = [call for qkv in sequences for call in sdpa_calls(w, qkv, dtype, sliced)]
        sides["pytorch"].append(sdpa_form(torch_sdpa, w, calls))
        if dtype == own:
            sides["drop-in"].append(sdpa_form(heedful.scaled_dot_product_attention, w, calls))
    return sides


def median_seconds(run: Callable[[], object], least_seconds: float = 0.1) -> float:
    times: list[float] = []
    while sum(times) < least_seconds:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return sorted(times)[len(times) // 2]


def checked_seconds(name: str, form: Form, expected: torch.Tensor) -> float:
    started = time.perf_counter()
    out = form()
    seconds = time.perf_counter() - started
    if not (out.float() - expected).norm() < 0.03 * expected.norm():
        raise SystemExit(f"{name}: the results differ, so nothing was timed")
    return seconds


def measure(w: Workload, rounds: int) -> dict[str, float]:
    sides = forms(w)
    expected = sides["pytorch"][0]().float()
    first_run = functools.partial(checked_seconds, w["name"], expected=expected)
    for side, candidates in sides.items():
        # A form whose first run takes half a second more than another's cannot be the best.
        seconds = [first_run(form) for form in candidates]
        sides[side] = [
            f for f, s in zip(candidates, seconds, strict=True) if s < min(seconds) + 0.5
        ]
    best = dict.fromkeys(sides, math.inf)
    for _, (side, candidates) in itertools.product(range(rounds), sides.items()):
        best[side] = min(best[side], *map(median_seconds, candidates))
    return {side: 1e3 * seconds / w["layers"] for side, seconds in best.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", action="append", metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Workload | PyTorch | Drop-in | Speed-up | Plan | Speed-up |\n" + "|---" * 6 + "|")
    for w in json.loads(options.workloads.read_text()):
        if options.only is None or w["name"] in options.only:
            theirs, *ours = measure(w, options.rounds).values()
            cells = " | ".join(f"{ms:.4g} | {theirs / ms:.2f}" for ms in ours)
            print(f"| {w['name']} | {theirs:.4g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
