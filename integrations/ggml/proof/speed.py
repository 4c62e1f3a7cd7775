"""Times a program with and without Heedful, in turns. Run it through ../check --speed.

A gain is over the faster of ggml's two settings, with flash attention on and off. It is the median
of the rounds, in each of which a side counts its best repetition.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import hosts
import models
from hosts import run, switch, tool

# Whether Heedful is on, and whether flash attention is.
SETTINGS = {"flash": (False, True), "plain": (False, False), "heedful": (True, True)}
MODELS = {"smollm2": models.smollm2, "llama-layer": models.llama_layer, "hybrid": models.hybrid}

# What was timed, and how many tokens, clips or images it does in a second.
Speeds = Iterator[tuple[str, float]]


def checked(log: str, is_on: bool) -> str:
    if ("is computing" in log) != is_on:
        raise SystemExit(f"Heedful {'served nothing' if is_on else 'was on'}:\n{log[-3000:]}")
    return log


def llama_bench(arguments: argparse.Namespace, is_on: bool, is_flash: bool) -> Speeds:
    options = ["-m", str(MODELS[arguments.program]()), "-p", "256", "-n", "32", "-o", "jsonl"]
    options += [
        "-d",
        arguments.depths,
        "-ctk",
        arguments.cache,
        "-r",
        "3",
        "--no-warmup",
        "-t",
        "2",
    ]
    options += ["-fa", "on", "-ctv", arguments.cache] if is_flash else ["-fa", "off"]
    if arguments.program == "llama-layer":
        # Otherwise a model's last layer skips most of its work for all but a prompt's last token.
        options += ["--embeddings", "1"]
    host = "native without OpenMP" if arguments.no_openmp else "native"
    log = checked(run(*switch(is_on), *tool(host, "llama-bench"), *options), is_on)
    for test in map(json.loads, re.findall(r"^\{.*", log, re.MULTILINE)):
        name = f"{'prompt' if test['n_prompt'] else 'generation'} at depth {test['n_depth']}"
        yield name, max(test["samples_ts"])


def ollama(_: argparse.Namespace, is_on: bool, is_flash: bool) -> Speeds:
    flash = {"OLLAMA_FLASH_ATTENTION": str(int(is_flash))}
    with tempfile.TemporaryDirectory() as home:
        with hosts.ollama(models.smollm2(), Path(home), is_on, **flash) as generate:
            reply = generate("red green blue " * 683, 64)
        checked(Path(home, "log").read_text(), is_on)
    for name, phase in [("prompt", "prompt_eval"), ("generation", "eval")]:
        yield name, 1e9 * reply[f"{phase}_count"] / reply[f"{phase}_duration"]


def whisper(_: argparse.Namespace, is_on: bool, is_flash: bool) -> Speeds:
    script = f"""from pywhispercpp.model import Model
settings = dict(n_threads=2, context_params=dict(flash_attn={is_flash}))
model = Model({str(models.whisper("base"))!r}, **settings)
model.transcribe({str(models.speech())!r})
model.print_timings()"""
    log = run(*switch(is_on), sys.executable, "-c", script, PYTHONPATH=str(hosts.pywhispercpp()))
    yield "encoder", 1e3 / float(re.findall(r"encode time.*\( *([\d.]+)", checked(log, is_on))[0])


def tower(_: argparse.Namespace, is_on: bool, is_flash: bool) -> Speeds:
    files = ["-m", models.smollm2(), "--mmproj", models.tower(), "--image", models.image()]
    options = ["-p", "What?", "-n", "1", "-t", "2", "-v", "-fa", "on" if is_flash else "off"]
    log = run(*switch(is_on), *tool("native", "llama-mtmd-cli"), *map(str, files), *options)
    times = re.findall(r"encod(?:ed|ing done) in (\d+) ms", checked(log, is_on))
    yield "tower", 1e3 / min(map(float, times))


def main() -> None:
    programs = dict.fromkeys(MODELS, llama_bench) | {
        f.__name__: f for f in (ollama, whisper, tower)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=[*programs, "nodes"])
    parser.add_argument("--depths", default="0,4096", help="llama-bench's; default: %(default)s")
    parser.add_argument("--cache", default="f16", help="llama-bench's; default: %(default)s")
    parser.add_argument("--no-openmp", action="store_true", help="runs llama-bench without it")
    parser.add_argument("--beside", default="flash,plain", help="ggml's settings; default: both")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.program == "nodes":
        os.environ["OMP_PROC_BIND"] = "true"  # Two threads that spin on one core take turns slowly.
        os.execv(hosts.HEEDFUL, [*switch(), sys.executable, str(hosts.HERE / "node_speed.py")])

    speeds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    settings = [*arguments.beside.split(","), "heedful"]
    for round_ in range(arguments.rounds):
        for setting in settings[:: -1 if round_ % 2 else 1]:
            for name, speed in programs[arguments.program](arguments, *SETTINGS[setting]):
                print(f"{name}, {setting}: {speed:.4g} a second", flush=True)
                speeds[name][setting].append(speed)
    for name, rounds in speeds.items():
        ours = rounds.pop("heedful")
        setting, ggmls = max(rounds.items(), key=lambda each: median(each[1]))
        gains = [a / b for a, b in zip(ours, ggmls, strict=True)]
        print(
            f"{name}: {median(gains):.2f} over {setting}, from {min(gains):.2f} to {max(gains):.2f}"
        )


if __name__ == "__main__":
    main()
