"""Times whole programs with the switch off and on, and with transformers' own setting.

It needs `pip install sentence-transformers timm diffusers`, and downloads three small models. The
ViT and the diffusion transformer have random weights. Sides take turns, and each figure is its
side's fastest run. The share is that of PyTorch's attention in a profile of the unchanged program.
"""

import argparse
import contextlib
import copy
import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from beside_pytorch import DTYPES

import heedful

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 2000


class Program(NamedTuple):
    run: Callable[[], Any]
    # The transformers model in it, if there is one.
    model: Any = None


def minilm(dtype: torch.dtype) -> Program:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").to(dtype)
    passages = ["Attention compares every token with every other. " * n for n in range(12, 28)]
    return Program(lambda: model.encode(passages, convert_to_tensor=True), model[0].auto_model)


def whisper(dtype: torch.dtype) -> Program:
    from transformers import WhisperForConditionalGeneration as Whisper

    model = Whisper.from_pretrained("openai/whisper-base", dtype=dtype)
    half_a_minute = torch.randn(1, 80, 3000, dtype=dtype)
    options = {"language": "en", "min_new_tokens": 24, "max_new_tokens": 24}
    return Program(lambda: model.generate(half_a_minute, **options), model)


def vit(dtype: torch.dtype) -> Program:
    import timm

    model = timm.create_model("vit_small_patch14_dinov2").to(dtype).eval()
    image = torch.randn(1, 3, 518, 518, dtype=dtype)
    return Program(lambda: model(image))


def diffusion(dtype: torch.dtype) -> Program:
    """One step on a latent of 1,024 tokens, by 4 of DiT-XL's 28 layers."""
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_layers=4, sample_size=64).to(dtype).eval()
    latent, one = torch.randn(1, 4, 64, 64, dtype=dtype), torch.tensor([1])
    return Program(lambda: model(latent, timestep=one, class_labels=one))


def smollm2_prompt(dtype: torch.dtype) -> Program:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))
    return Program(lambda: model(prompt, use_cache=True, logits_to_keep=1), model)


def smollm2_decode(dtype: torch.dtype) -> Program:
    """Eight tokens after that prompt."""
    prefill, model = smollm2_prompt(dtype)
    first = prefill()

    def run() -> None:
        logits, cache = first.logits, copy.copy(first.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        for _ in range(8):
            logits = model(logits.argmax(-1), cache=cache, use_cache=True).logits

    return Program(run, model)


PROGRAMS = {
    x.__name__: x for x in (minilm, whisper, vit, diffusion, smollm2_prompt, smollm2_decode)
}


def seconds(program: Program, side: str) -> float:
    if program.model is not None:
        program.model.set_attn_implementation("heedful" if side == "heedful" else "sdpa")
    with heedful.enable() if side == "switch" else contextlib.nullcontext():
        started = time.perf_counter()
        program.run()
        return time.perf_counter() - started


def share_of_attention(program: Program) -> float:
    with torch.profiler.profile() as profile:
        whole = seconds(program, "pytorch")
    calls = (x for x in profile.events() if x.name == "aten::scaled_dot_product_attention")
    return float(sum(call.cpu_time_total for call in calls)) / 1e6 / whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PROGRAMS)
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    heedful.transformers.register()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(f"PyTorch {torch.__version__}, {options.dtype}, {heedful.cpu_info()}\n")
    print("| Program | PyTorch, ms | Share | Switch | attn_implementation |\n" + "|---" * 5 + "|")
    for name in options.only or PROGRAMS:
        program = PROGRAMS[name](DTYPES[options.dtype])
        sides = ["pytorch", "switch", *([] if program.model is None else ["heedful"])]
        best = dict.fromkeys(sides, math.inf)
        for side in sides * options.rounds:
            best[side] = min(best[side], seconds(program, side))
        gains = " | ".join(f"{best['pytorch'] / best[side]:.2f}" for side in sides[1:])
        share = share_of_attention(program)
        print(f"| {name} | {1e3 * best['pytorch']:.0f} | {share:.0%} | {gains} |", flush=True)


if __name__ == "__main__":
    main()
