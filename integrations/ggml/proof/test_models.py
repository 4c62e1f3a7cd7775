"""SmolLM2 in llama.cpp's own tools gives the same answers with the plug-in as without."""

import json
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import engine
import pytest

QUESTION = ["-p", "What is the capital of France?", "-n", "12", "--temp", "0", "--single-turn"]

# Each goes on in only one way, and would go wrong if it saw another's keys.
CONTINUATIONS = {
    "1, 2, 3, 4, 5, 6, 7, 8,": " 9, 10, 11, 12",
    "a b c d e f g h i j k": " l m n o p q r s",
    "red green blue " * 30 + "red": " green blue red green blue red",
    "January, February, March, April, May,": " June, July, August, September",
}


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        ("LD_PRELOAD", []),
        ("LD_PRELOAD", ["-fa", "on"]),
        ("GGML_BACKEND_PATH", ["-ot", "nothing=CPU"]),
    ],
)
def test_the_cli_is_served_whatever_the_flag(loader: str, options: list[str]) -> None:
    result = engine.run("llama-cli", "-m", engine.MODEL, *QUESTION, *options, loader=loader)
    assert engine.has_served(result.stderr)
    assert "Paris" in result.stdout


def test_preloading_leaves_other_programs_alone() -> None:
    subprocess.run(["sh", "-c", "true"], env=engine.environment("LD_PRELOAD"), check=True)


def perplexity(cache: str, loader: str | None) -> float:
    # The least change flips roundings in later layers, so a short text gives mostly noise.
    text = engine.FOLDER / "source" / "docs" / "build.md"
    options = ["-c", "512", "--chunks", "16", "-fa", "on", "-ctk", cache, "-ctv", cache]
    result = engine.run("llama-perplexity", "-m", engine.MODEL, "-f", text, *options, loader=loader)
    assert engine.has_served(result.stderr) == (loader is not None)
    return float(re.findall(r"PPL = ([\d.]+)", result.stdout + result.stderr)[-1])


@pytest.mark.parametrize("cache", ["f16", "q8_0", "q4_0"])
def test_perplexity_is_within_a_hundredth_of_ggmls(cache: str) -> None:
    ours, ggmls = perplexity(cache, "LD_PRELOAD"), perplexity(cache, None)
    print(f"{cache}: {ours} with the plug-in, {ggmls} without")
    assert ours == pytest.approx(ggmls, rel=0.01)


def request(url: str, body: object = None) -> dict[str, str]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, None if body is None else json.dumps(body).encode()) as response:
        return dict(json.load(response))


@contextmanager
def server(options: list[str], log: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [engine.tool("llama-server"), "-m", str(engine.MODEL), "-c", "2048", *options]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = engine.environment("LD_PRELOAD")
    with log.open("w") as file, subprocess.Popen(command, env=environment, stderr=file) as process:
        try:
            while not is_ready(url):
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def is_ready(url: str) -> bool:
    try:
        return request(f"{url}/health")["status"] == "ok"
    except OSError:
        return False


@pytest.mark.parametrize(
    "options",
    [[], ["-np", "4", "--no-kv-unified"], ["-np", "4", "-kvu", "-ctk", "q8_0", "-ctv", "q8_0"]],
    ids=["defaults", "streams", "one q8_0 cache"],
)
def test_parallel_sequences_each_go_their_own_way(options: list[str], tmp_path: Path) -> None:
    with server(options, tmp_path / "log") as url, ThreadPoolExecutor(4) as pool:
        bodies = [{"prompt": p, "n_predict": 16, "temperature": 0} for p in CONTINUATIONS]
        replies = list(pool.map(lambda body: request(f"{url}/completion", body), bodies))
    for reply, expected in zip(replies, CONTINUATIONS.values(), strict=True):
        assert reply["content"].startswith(expected)
    log = (tmp_path / "log").read_text()
    assert engine.has_served(log)
    assert "set to disabled" not in log
