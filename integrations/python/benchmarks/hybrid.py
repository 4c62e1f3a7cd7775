"""Times four layers of Qwen3.5-0.8B in transformers, with "sdpa" and with "heedful".

Three of them use the delta rule. The weights are random, which makes subnormals that would double
transformers' own time, so those are flushed. Sides take turns, and each figure is its side's
fastest run.
"""

import argparse
import math
import time
from typing import Any

import torch
from beside_pytorch import DTYPES
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

import heedful

DECODED_TOKENS = 8
SIDES = ("sdpa", "heedful")


def four_layers(dtype: torch.dtype) -> Any:
    """With this vocabulary, the output layer has about its real share of the weights."""
    config = Qwen3_5TextConfig(
        vocab_size=49152,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=4,
        tie_word_embeddings=True,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def seconds(model: Any, prompt: torch.Tensor) -> tuple[float, float]:
    """For the prompt, and for each token after it."""
    started = time.perf_counter()
    step = model(prompt, use_cache=True, logits_to_keep=1)
    prefilled = time.perf_counter()
    for _ in range(DECODED_TOKENS):
        step = model(step.logits.argmax(-1), cache=step.cache, use_cache=True)
    return prefilled - started, (time.perf_counter() - prefilled) / DECODED_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    # Before any other thread starts, since each takes the setting from this one.
    torch.set_flush_denormal(True)
    heedful.transformers.register()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = four_layers(DTYPES[options.dtype])
    prompt = torch.randint(model.config.vocab_size, (1, options.tokens))
    best = {side: [math.inf, math.inf] for side in SIDES}
    for side in SIDES * options.rounds:
        model.set_attn_implementation(side)
        best[side] = list(map(min, best[side], seconds(model, prompt)))

    print(f"PyTorch {torch.__version__}, {options.dtype}, {heedful.cpu_info()}\n")
    print("| Step | sdpa, ms | Heedful, ms | Gain |\n" + "|---" * 4 + "|")
    steps = (f"A prompt of {options.tokens}", "A token after it")
    for step, theirs, ours in zip(steps, *best.values(), strict=True):
        print(f"| {step} | {1e3 * theirs:.1f} | {1e3 * ours:.1f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
