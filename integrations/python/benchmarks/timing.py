"""How the benchmarks beside this file take their times, and print them."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

import heedful

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def median_seconds(run: Callable[[], object], least_seconds: float = 0.1) -> float:
    """It runs at least once."""
    times: list[float] = []
    deadline = time.perf_counter() + least_seconds
    while not times or time.perf_counter() < deadline:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def in_turns(sides: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """The least that each side gives, over rounds in which they take turns."""
    times = [[side() for side in sides] for _ in range(rounds)]
    return [min(own) for own in zip(*times, strict=True)]


def print_heading(*columns: str) -> None:
    print(f"PyTorch {torch.__version__}, {heedful.cpu_info()}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
