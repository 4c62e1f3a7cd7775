"""Times llama-bench with and without the plug-in, in turn. Run it through ../check --speed."""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import engine
import one_layer
import plot


def measure(model: list[str], arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """llama-bench's record of each test, with `heedful` to say whether the plug-in was on."""
    for round_ in range(arguments.rounds):
        for cache in arguments.caches.split(","):
            options = ["-fa", "on", "-p", "256", "-n", "32", "-d", arguments.depths, "-o", "json"]
            options += ["-ctk", cache, "-ctv", cache, "-r", str(arguments.repetitions)]
            for is_on in (False, True) if round_ % 2 == 0 else (True, False):
                loader = "GGML_BACKEND_PATH" if is_on else None
                result = engine.run("llama-bench", *model, *options, loader=loader)
                if engine.has_served(result.stderr) != is_on:
                    raise SystemExit(f"the plug-in does not serve a {cache} cache")
                yield from (test | {"heedful": is_on} for test in json.loads(result.stdout))


def medians(tests: list[dict[str, Any]]) -> plot.Speeds:
    samples: dict[tuple[str, str, int, bool], list[float]] = defaultdict(list)
    for test in tests:
        phase = "prompt" if test["n_prompt"] else "generation"
        samples[test["type_k"], phase, test["n_depth"], test["heedful"]] += test["samples_ts"]
    return {key: statistics.median(runs) for key, runs in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", type=Path, default=engine.MODEL, help="default: SmolLM2-135M")
    model.add_argument("--large", action="store_true", help="one random layer of Llama 3 8B")
    parser.add_argument("--caches", default="f16,q8_0", help="default: %(default)s")
    parser.add_argument("--depths", default="0,4096", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=2, help="runs with, and without")
    parser.add_argument("--repetitions", type=int, default=3, help="of each test in a run")
    parser.add_argument("--log", type=Path, help="a JSON Lines file of one model's runs, to add to")
    parser.add_argument("--plot", type=Path, help="draws the speeds in this SVG or PNG file")
    parser.add_argument("--title", help="of the plot; default: the model's name")
    arguments = parser.parse_args()

    options = one_layer.options() if arguments.large else ["-m", str(arguments.model)]
    tests = list(measure(options, arguments))
    if arguments.log:
        with arguments.log.open("a") as log:
            log.writelines(json.dumps(test) + "\n" for test in tests)
        tests = [json.loads(line) for line in arguments.log.read_text().splitlines()]
    speeds = medians(tests)
    print("| Cache | Phase | Depth | ggml | Heedful | Gain |\n|---|---|---:|---:|---:|---:|")
    for cache, phase, depth, _ in sorted(key for key in speeds if key[-1]):
        ggml, ours = speeds[cache, phase, depth, False], speeds[cache, phase, depth, True]
        print(f"| {cache} | {phase} | {depth:,} | {ggml:.1f} | {ours:.1f} | {ours / ggml:.2f} |")
    if arguments.plot:
        name = "One layer of Llama 3 8B" if arguments.large else arguments.model.stem
        plot.draw(speeds, arguments.title or name, arguments.plot)


if __name__ == "__main__":
    main()
