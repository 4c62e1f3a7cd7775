"""The docs' commands, in programs as people install them."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hosts
import models
import pytest
from hosts import free_port, prebuilt, request, run, serving, switch, tool

NODES = Path(__file__).with_name("nodes.py")
IS_ALL = bool(os.environ.get("HEEDFUL_GGML_ALL"))
on_request = pytest.mark.skipif(not IS_ALL, reason="needs --all")
NATIVE = [pytest.param(host, marks=on_request) for host in ["native", "native without OpenMP"]]
SERVED, OFF = "is computing flash attention", "flash attention is off"
QUESTION = "What is the capital of France?"

# Each goes on in only one way, and would go wrong if it saw another's keys.
CONTINUATIONS = {
    "1, 2, 3, 4, 5, 6, 7, 8,": " 9, 10, 11",
    "a b c d e f g h i j k": " l m n o p q r s",
    "red green blue " * 20 + "red": " green blue red green blue red",
    "January, February, March, April, May,": " June, July, August, September",
}


def test_nodes_agree_with_ggml():
    run(*switch(), sys.executable, "-m", "pytest", "-p", "no:cacheprovider", NODES)


def test_ggmls_own_tests_pass():
    """In CI, those with few keys. All kinds of option and cache are among them."""
    few = r"kv=113,nb=(1|3|75),|nb=\d,n_slices=|n_seq_tokens=\d\d?,|ne_a="
    operators = ["-o", "FLASH_ATTN_EXT,GATED_DELTA_NET,SSM_CONV", "-p", "." if IS_ALL else few]
    command = [hosts.operator_tests(), "-b", "CPU", *operators, "-j", str(os.cpu_count())]
    log = run(*switch(), *command, HEEDFUL_GGML_TEST="1")
    # They would pass too if ggml computed every node.
    tallies = re.findall(r"served (\d+) nodes of (.*), and declined (\d+)", log)
    print(
        re.findall(r"\d+/\d+ tests passed", log), tallies, set(re.findall("Heedful leaves.*", log))
    )
    assert len(tallies) == 3
    assert all(int(served) > max(20, 50 * int(declined)) for served, _, declined in tallies)


@pytest.mark.parametrize("host", ["llama-9222", *NATIVE])
@pytest.mark.parametrize(
    "options",
    [[], pytest.param(["-np", "4", "-ctk", "q8_0", "-ctv", "q5_1"], marks=on_request)],
    ids=["one cache", "quantized streams"],
)
def test_llama_servers_parallel_requests_stay_apart(host, options, tmp_path):
    port, log = free_port(), tmp_path / "log"
    url = f"http://127.0.0.1:{port}"
    command = [*switch(), *tool(host, "llama-server"), "-m", models.smollm2(), "-c", "2048"]
    command += ["--host", "127.0.0.1", "--port", str(port), *options]
    with serving(command, f"{url}/health", log), ThreadPoolExecutor(4) as pool:
        bodies = [{"prompt": each, "n_predict": 10, "temperature": 0} for each in CONTINUATIONS]
        replies = list(pool.map(lambda body: request(f"{url}/completion", body), bodies))
    for reply, expected in zip(replies, CONTINUATIONS.values(), strict=True):
        assert reply["content"].startswith(expected)
    assert log.read_text().count(SERVED) == 1


@on_request
@pytest.mark.parametrize("cache", ["f16", "q8_0", "q4_1"])
def test_perplexity_is_within_a_hundredth_of_ggmls(cache):
    # The least change flips roundings in later layers, so a short text gives mostly noise.
    command = [*tool("native", "llama-perplexity"), "-m", models.smollm2(), "-fa", "on"]
    command += ["-f", hosts.source() / "docs/build.md", "-c", "512", "--chunks", "16"]
    logs = [run(*switch(is_on), *command, "-ctk", cache, "-ctv", cache) for is_on in (True, False)]
    ours, ggmls = (float(re.findall(r"PPL = ([\d.]+)", log)[-1]) for log in logs)
    print(f"{cache}: {ours} with Heedful, {ggmls} without")
    assert SERVED in logs[0] and ours == pytest.approx(ggmls, rel=0.01)


@pytest.mark.parametrize("host", ["llama-9222", *NATIVE])
def test_a_hybrids_layers_are_all_served(host):
    options = ["-m", models.hybrid(), "-fa", "1", "-p", "32", "-n", "2", "-r", "1", "--no-warmup"]
    log = run(*switch(), *tool(host, "llama-bench"), *options)
    assert log.count(" is computing ") == 3 and "Heedful leaves" not in log


@on_request
def test_an_image_tower_is_served():
    options = ["-m", models.smollm2(), "--mmproj", models.tower(), "--image", models.image()]
    command = [*switch(), *tool("native", "llama-mtmd-cli"), *options, "-p", "What?", "-n", "1"]
    log = run(*command, HEEDFUL_GGML_TEST="1")
    served = int(re.findall(r"served (\d+) nodes of flash attention, and declined 0", log)[0])
    assert served % 30 != 0, "only the language model's 30 layers were served"


@on_request
def test_an_old_ggml_is_left_alone_with_the_reason():
    options = ["-m", models.smollm2(), "-fa", "-p", QUESTION, "-n", "12", "--temp", "0", "-st"]
    log = run(*switch(), *tool("llama-5649", "llama-cli"), *options)
    assert "takes other arguments" in log and SERVED not in log and "Paris" in log


@pytest.mark.parametrize(
    ("variables", "line"),
    [
        ({"OLLAMA_FLASH_ATTENTION": "1"}, SERVED),
        ({"OLLAMA_FLASH_ATTENTION": "1", "OLLAMA_NEW_ENGINE": "1"}, SERVED),
        ({"OLLAMA_FLASH_ATTENTION": "0"}, OFF),
    ],
    ids=["llama.cpp's engine", "its own engine", "flash attention off"],
)
def test_ollama(variables, line, tmp_path):
    prompt, expected = max(CONTINUATIONS.items(), key=lambda each: len(each[0]))
    with hosts.ollama(models.smollm2(), tmp_path, True, **variables) as generate:
        assert generate(prompt, 8)["response"].startswith(expected)
    (said,) = re.findall("Heedful .*", (tmp_path / "log").read_text())
    assert line in said


@on_request
@pytest.mark.parametrize(("is_flash", "line"), [(True, SERVED), (False, OFF)])
def test_llama_cpp_python(is_flash, line):
    script = f"""import llama_cpp
model = llama_cpp.Llama({str(models.smollm2())!r}, flash_attn={is_flash}, verbose=False)
print(model.create_chat_completion([dict(role="user", content={QUESTION!r})], temperature=0))"""
    log = run(*switch(), prebuilt("llama-cpp-python") / "bin/python", "-c", script)
    assert line in log and "Paris" in log


@on_request
def test_whisper_cli():
    program = prebuilt("whisper") / "bin/whisper-cli"
    log = run(*switch(), program, "-m", models.whisper("tiny"), "-f", models.speech(), "-t", "2")
    assert SERVED in log and "in the evening" in log


@on_request
def test_pywhispercpp():
    script = f"""from pywhispercpp.model import Model
print(Model({str(models.whisper("tiny"))!r}, n_threads=2).transcribe({str(models.speech())!r}))"""
    log = run(*switch(), sys.executable, "-c", script, PYTHONPATH=str(hosts.pywhispercpp()))
    assert SERVED in log and "in the evening" in log


def test_a_bad_setting_is_named_and_ggml_carries_on():
    command = [hosts.operator_tests(), "-b", "CPU", "-o", "SSM_CONV"]
    log = run(*switch(), "env", "HEEDFUL_SIMD=mmx", *command)
    assert "HEEDFUL_SIMD" in log and "is computing" not in log


def test_a_static_build_is_told_why_it_gains_nothing(tmp_path):
    build, code = hosts.native("ggml").parent, tmp_path / "main.cpp"
    objects = [*build.glob("ggml/src/CMakeFiles/ggml-base.dir/**/*.o")]
    code.write_text("int main() {}")
    run("c++", code, *objects, "-fopenmp", "-o", tmp_path / "static")
    assert "BUILD_SHARED_LIBS=ON" in run(*switch(), tmp_path / "static")


def test_a_ggml_that_attends_to_nothing_is_told_so():
    assert "served nothing" in run(*switch(), hosts.operator_tests(), "-b", "CPU", "-o", "ARANGE")


def test_programs_with_no_ggml_hear_nothing():
    assert run(*switch(), "sh", "-c", f"ls / >/dev/null; {sys.executable} -c pass") == ""
