"""Real models in vLLM, with Heedful and with vLLM's own attention."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch

PATIENCE_SECONDS = 1800


@pytest.fixture
def engine(tmp_path):
    def run(switch, *task):
        command = [sys.executable, Path(__file__).with_name("engine.py"), tmp_path / "out", *task]
        # With one process, the layers can be looked at.
        settings = {"HEEDFUL_VLLM": switch, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        subprocess.run(command, env=os.environ | settings, check=True, timeout=PATIENCE_SECONDS)
        results = json.loads((tmp_path / "out").read_text())
        assert results["classes"] == ["HeedfulImpl" if switch == "1" else "CPUAttentionBackendImpl"]
        return results

    return run


def test_smollm2_gives_vllms_own_tokens(engine):
    ours, theirs = engine("1", "generate"), engine("0", "generate")
    assert ours["tokens"] == theirs["tokens"]
    assert ours["cached"] >= 128


def test_minilm_gives_eagers_embeddings(engine):
    results = engine("1", "embed")
    torch.testing.assert_close(results["embeddings"], results["expected"], rtol=0, atol=1e-4)


def test_an_8_bit_cache_with_scales_for_each_token_still_answers(engine):
    assert "Paris" in engine("1", "generate", "int8_per_token_head")["texts"][0]


TINY_MODELS = {
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 2.0, "intermediate_size": 64}
    | {"num_key_value_heads": 2, "head_dim": 40, "tie_word_embeddings": True},
    "bloom": {},
}


@pytest.mark.parametrize("name", TINY_MODELS)
def test_windows_softcap_and_alibi_give_eagers_tokens(engine, tmp_path, name):
    results = engine("1", "tiny", name, json.dumps(TINY_MODELS[name]), tmp_path / "model")
    assert results["tokens"] == results["expected"]


def test_latent_attention_is_refused_at_start_up(engine, tmp_path, capfd):
    settings = {"first_k_dense_replace": 2, "intermediate_size": 64, "num_key_value_heads": 4}
    with pytest.raises(subprocess.CalledProcessError):
        engine("1", "tiny", "deepseek_v3", json.dumps(settings), tmp_path / "model")
    assert "Heedful does not serve vLLM's latent attention" in capfd.readouterr().err


def test_the_server_answers_from_an_fp8_cache(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        Path(sys.executable).with_name("vllm"),
        "serve",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ]
    command += f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager".split()
    command += ["--max-model-len", "256", "--max-num-seqs", "4", "--kv-cache-dtype", "fp8"]
    command += ["--max-num-batched-tokens", "256"]
    body = {"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    log, settings = tmp_path / "log", os.environ | {"HEEDFUL_VLLM": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(command, env=settings, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as response:
            assert "Paris" in json.load(response)["choices"][0]["text"]
        assert "Heedful serves attention" in log.read_text()
    finally:
        server.send_signal(signal.SIGINT)
        server.wait(PATIENCE_SECONDS)
