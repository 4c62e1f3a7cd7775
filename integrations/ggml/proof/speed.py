"""Times llama-bench with and without the plug-in, in turn. Run it through ../check --speed."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

import engine
import one_layer
import plot

# Tokens a second in each repetition, by cache, phase, depth and whether the plug-in was on.
Samples = dict[tuple[str, str, int, bool], list[float]]


def measure(model: list[str], arguments: argparse.Namespace) -> Samples:
    samples: Samples = defaultdict(list)
    for round_ in range(arguments.rounds):
        for cache in arguments.caches.split(","):
            options = ["-fa", "on", "-p", "256", "-n", "32", "-d", arguments.depths, "-o", "json"]
            options += ["-ctk", cache, "-ctv", cache, "-r", str(arguments.repetitions)]
            for is_on in (False, True) if round_ % 2 == 0 else (True, False):
                loader = "GGML_BACKEND_PATH" if is_on else None
                result = engine.run("llama-bench", *model, *options, loader=loader)
                if engine.has_served(result.stderr) != is_on:
                    raise SystemExit(f"the plug-in does not serve a {cache} cache")
                for test in json.loads(result.stdout):
                    phase = "prompt" if test["n_prompt"] else "generation"
                    samples[cache, phase, test["n_depth"], is_on] += test["samples_ts"]
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", type=Path, default=engine.MODEL, help="default: SmolLM2-135M")
    model.add_argument("--large", action="store_true", help="one random layer of Llama 3 8B")
    parser.add_argument("--caches", default="f16,q8_0", help="default: %(default)s")
    parser.add_argument("--depths", default="0,4096", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=2, help="runs with, and without")
    parser.add_argument("--repetitions", type=int, default=3, help="of each test in a run")
    parser.add_argument("--plot", type=Path, help="draws the speeds in this SVG or PNG file")
    arguments = parser.parse_args()

    options = one_layer.options() if arguments.large else ["-m", str(arguments.model)]
    speeds = {key: statistics.median(runs) for key, runs in measure(options, arguments).items()}
    print("| Cache | Phase | Depth | ggml | Heedful | Gain |\n|---|---|---:|---:|---:|---:|")
    for cache, phase, depth, _ in sorted(key for key in speeds if key[-1]):
        ggml, ours = speeds[cache, phase, depth, False], speeds[cache, phase, depth, True]
        print(f"| {cache} | {phase} | {depth:,} | {ggml:.1f} | {ours:.1f} | {ours / ggml:.2f} |")
    if arguments.plot:
        name = "One layer of Llama 3 8B" if arguments.large else arguments.model.stem
        plot.draw(speeds, name, arguments.plot)


if __name__ == "__main__":
    main()
