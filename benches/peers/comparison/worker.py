"""What runs in a peer's own process: finding its best forms, and timing them."""

import os
import statistics
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from . import peers
from .calls import Form, Kernel
from .problem import Problem
from .workload import Kind, Workload

CONTENDS_WITHIN = 1.4
"""A form that is this near the fastest in the survey might be the fastest, given the noise."""

_HOPELESS_RATIO, _HOPELESS_SECONDS = 3.0, 0.02
"""A form that is this much slower than another, and this slow, in miniature is tried no further."""
_SURVEY_SECONDS = 0.15
_SLOW_SECONDS = 1.0
"""From here on, warming up changes too little to be worth a second run."""
_LEAST_SAMPLES = 3
_F32_TOLERANCE, _TOLERANCE = 1e-3, 3e-2
"""On the norm of the difference from Heedful's output. Some peers accumulate in f16, and ggml
quantizes Q."""


class Worker:
    """One peer, and its forms that still contend on the current workload."""

    def __init__(self, name: str, threads: int) -> None:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        # Setting a count, even the same one, can slow PyTorch's short calls.
        torch_threads = threads if name in peers.ON_PYTORCH else 1
        if torch.get_num_threads() != torch_threads:
            torch.set_num_threads(torch_threads)
        self._name, self._threads, self._peer = name, threads, peers.load(name)
        self._kernels: dict[str, Kernel] = {}

    def version(self) -> str:
        return self._peer.version()

    def survey(self, workload: Workload, case: Path, answer: Path) -> dict[str, float]:
        """Milliseconds a layer for each form that gives Heedful's answer, from a short timing."""
        problem, expected = Problem.load(workload, case), load_file(answer)["out"].float()
        times: dict[str, float] = {}
        for form in self._promising(problem):
            kernel = self._peer.prepare(problem, form, self._threads)
            seconds = _median_seconds(kernel, 0, 1)
            out = kernel.first_layer(workload.layers, expected)
            error = float((out - expected).norm() / expected.norm())
            is_f32 = getattr(workload, "kv_dtype", workload.dtype) == "f32"
            if not error < (_F32_TOLERANCE if is_f32 else _TOLERANCE):
                where = f"{workload.name}: {self._name} {form}"
                print(
                    f"warning: {where} is off by {error:.1e}, so it is not timed", file=sys.stderr
                )
                continue
            if seconds < _SLOW_SECONDS:
                seconds = _median_seconds(kernel, _SURVEY_SECONDS, 1)
            self._kernels[str(form)], times[str(form)] = kernel, 1e3 * seconds / workload.layers
            self.keep(
                [name for name, ms in times.items() if ms <= CONTENDS_WITHIN * min(times.values())]
            )
        return times

    def keep(self, forms: list[str]) -> None:
        """Frees the memory of all other forms."""
        self._kernels = {form: self._kernels[form] for form in forms}

    def time(self, form: str, layers: int, seconds: float) -> float:
        """Milliseconds a layer, by the rules of `heedful bench`."""
        return 1e3 * _median_seconds(self._kernels[form], seconds, _LEAST_SAMPLES) / layers

    def _promising(self, problem: Problem) -> list[Form]:
        forms = self._peer.offered(problem.workload)
        # These have no miniature. Sparse forms cost more to compile than to run.
        if len(forms) <= 1 or problem.workload.kind in (Kind.SPARSE, Kind.LINEAR):
            return forms
        trials = {}
        for form in forms:
            kernel = self._peer.prepare(problem.miniature(), form, self._threads)
            trials[form] = min(_median_seconds(kernel, 0, 1) for _ in range(2))
        limit = max(_HOPELESS_SECONDS, _HOPELESS_RATIO * min(trials.values()))
        return [form for form in forms if trials[form] <= limit]


def _median_seconds(kernel: Kernel, budget: float, least_samples: int) -> float:
    samples: list[float] = []
    deadline = time.perf_counter() + budget
    while len(samples) < least_samples or time.perf_counter() < deadline:
        start = time.perf_counter()
        kernel.run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
