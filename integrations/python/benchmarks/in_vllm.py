"""Times one long prompt end to end in vLLM. Run it with and without HEEDFUL_VLLM=1."""

import argparse
import os
import random
import time

from vllm import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=4000)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    llm = LLM(
        options.model,
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=options.prompt_tokens + options.new_tokens,
    )
    prompt = random.Random(0).choices(range(100, 10_000), k=options.prompt_tokens)
    greedy = SamplingParams(temperature=0, max_tokens=options.new_tokens, ignore_eos=True)
    llm.generate([prompt[:64]], greedy, use_tqdm=False)
    for _ in range(options.rounds):
        started = time.perf_counter()
        llm.generate([prompt], greedy, use_tqdm=False)
        seconds = time.perf_counter() - started
        print(f"HEEDFUL_VLLM={os.environ.get('HEEDFUL_VLLM', '0')}: {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    main()
