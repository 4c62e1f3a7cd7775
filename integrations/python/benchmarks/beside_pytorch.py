"""Times Heedful's Python calls beside PyTorch's attention, on a workloads file.

PyTorch gets the best of the forms that `benches/peers` gives it. "drop-in" is the very same calls
in the workload's type with only the function changed. "plan" is one `Plan.run` a layer, on a
shuffled paged cache if the workload has pages, with the planning included.

Sides take turns, and each figure is its side's fastest round, in milliseconds a layer.
"""

import argparse
import functools
import itertools
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from timing import in_turns, median_seconds, print_heading, print_row
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import heedful

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "benches" / "peers"))
from comparison.calls import Kernel
from comparison.heedful import Heedful
from comparison.peers import pytorch
from comparison.problem import Problem
from comparison.workload import RULES, Kind


def planned(problem: Problem) -> Kernel:
    workload, (q, *kv), table = problem.workload, problem.qkv, None
    tokens, keys = zip(*workload.seqs, strict=True)
    if size := workload.page_size:
        table, slots = problem.pages(size, is_shuffled=True)
        caches = [x.new_zeros(int(table.max()) + 1, size, *x.shape[1:]) for x in kv]
        heedful.append(kv[0], kv[1], caches[0], caches[1], slots)
        kv = caches
    layers = [[x.clone() for x in (q, *kv)] for _ in range(workload.layers)]
    starts = [0, *itertools.accumulate(tokens)]
    rules = {rule: getattr(workload, rule) for rule in RULES}

    def run() -> torch.Tensor:
        plan = heedful.Plan(starts, keys, table, **rules)
        for q, k, v in layers:
            out = plan.run(q, k, v)
        return out

    return Kernel(run, workload.layers, lambda _: run().transpose(0, 1))


def measure(problem: Problem, rounds: int) -> list[float]:
    # PyTorch keeps its default threads: after any `set_num_threads`, its short decodes are slower.
    workload, drop_in = problem.workload, heedful.scaled_dot_product_attention
    forms = pytorch.offered(workload)
    theirs = [pytorch.calls_of(torch_sdpa, problem, form) for form in forms]
    ours = [pytorch.calls_of(drop_in, problem, x) for x in forms if x.dtype == workload.dtype]
    sides = [theirs, ours, [planned(problem)]]

    kernels = itertools.chain(*sides)
    expected, *others = (x.first_layer(workload.layers, problem.qkv[0]).float() for x in kernels)
    if not all((out - expected).norm() < 0.03 * expected.norm() for out in others):
        raise SystemExit(f"{workload.name}: the results differ, so nothing was timed")

    def best(side: list[Kernel]) -> float:
        return min(median_seconds(kernel.run) for kernel in side)

    seconds = in_turns([functools.partial(best, side) for side in sides], rounds)
    return [1e3 * each / workload.layers for each in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", action="append", metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    command = Heedful(Path(sysconfig.get_path("scripts"), "heedful"), torch.get_num_threads())
    print_heading("Workload", "PyTorch", "Drop-in", "Speed-up", "Plan", "Speed-up")
    for workload in command.describe(options.workloads):
        if options.only and workload.name not in options.only:
            continue
        if workload.kind is not Kind.DENSE or workload.obstacle():
            print(f"{workload.name}: left out, since PyTorch has no call for it", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory() as folder:
            problem = Problem.load(workload, command.save_case(workload, Path(folder)))
            theirs, *ours = measure(problem, options.rounds)
        print_row(workload.name, f"{theirs:.4g}", *(f"{x:.4g} | {theirs / x:.2f}" for x in ours))


if __name__ == "__main__":
    main()
