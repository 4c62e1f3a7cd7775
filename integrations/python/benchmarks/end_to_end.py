"""Times whole programs with the switch off and on, and with transformers' own setting.

It needs `pip install sentence-transformers timm diffusers`, and downloads three small models. The
ViT, the diffusion transformer and the hybrid have random weights. Sides take turns, and each figure
is its side's fastest run. The share is that of softmax attention in a profile of PyTorch's side.
"""

import argparse
import contextlib
import copy
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from timing import DTYPES, in_turns, median_seconds, print_heading, print_row

import heedful

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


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

    return prompt(AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype), 2000)


def hybrid_prompt(dtype: torch.dtype) -> Program:
    """Four layers of Qwen3.5-0.8B, of which three use the delta rule."""
    from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

    # With this vocabulary, the output layer has about its real share of the weights.
    sizes = {"vocab_size": 49152, "hidden_size": 1024, "intermediate_size": 3584, "head_dim": 256}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    config = Qwen3_5TextConfig(num_hidden_layers=4, tie_word_embeddings=True, **sizes)
    return prompt(AutoModelForCausalLM.from_config(config, dtype=dtype).eval(), 2048)


def prompt(model: Any, tokens: int) -> Program:
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    return Program(lambda: model(ids, use_cache=True, logits_to_keep=1), model)


def decode(prompted: Callable[[torch.dtype], Program], dtype: torch.dtype) -> Program:
    """Eight tokens after a prompt."""
    prefill, model = prompted(dtype)
    first = prefill()

    def run() -> None:
        logits, cache = first.logits, copy.copy(first.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        for _ in range(8):
            logits = model(logits.argmax(-1), cache=cache, use_cache=True).logits

    return Program(run, model)


PROGRAMS: dict[str, Callable[[torch.dtype], Program]] = {
    **{x.__name__: x for x in (minilm, whisper, vit, diffusion, smollm2_prompt, hybrid_prompt)},
    "smollm2_decode": partial(decode, smollm2_prompt),
    "hybrid_decode": partial(decode, hybrid_prompt),
}


def seconds(program: Program, side: str) -> float:
    if program.model is not None:
        program.model.set_attn_implementation("heedful" if side == "heedful" else "sdpa")
    with heedful.enable() if side == "switch" else contextlib.nullcontext():
        return median_seconds(program.run, least_seconds=0)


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

    # Random weights make subnormals, which would double the time of transformers' delta rule. This
    # comes before any other thread starts, since each takes the setting from this one.
    torch.set_flush_denormal(True)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    heedful.transformers.register()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print_heading("Program", "PyTorch, ms", "Share", "Switch", "attn_implementation")
    for name in options.only or PROGRAMS:
        program = PROGRAMS[name](DTYPES[options.dtype])
        sides = ["pytorch", "switch", *([] if program.model is None else ["heedful"])]
        theirs, *ours = in_turns([partial(seconds, program, x) for x in sides], options.rounds)
        share = f"{share_of_attention(program):.0%}"
        print_row(name, f"{1e3 * theirs:.0f}", share, *(f"{theirs / x:.2f}" for x in ours))


if __name__ == "__main__":
    main()
