"""Times a transformers model on a long prompt, with each attention implementation in turn.

Each figure is the fastest round's, in tokens a second, for the whole model in float32.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import heedful

IMPLEMENTATIONS = ("eager", "sdpa", "heedful")


def generate(
    model: PreTrainedModel, prompt: torch.Tensor, steps: int
) -> tuple[list[int], float, float]:
    """The greedy tokens, and the seconds for the prompt and for the decode steps."""
    times, tokens, cache = [time.perf_counter()], [], None
    for _ in range(1 + steps):
        result = model(prompt, cache=cache, use_cache=True, logits_to_keep=1)
        prompt, cache = result.logits.argmax(-1), result.cache
        tokens.append(int(prompt))
        times.append(time.perf_counter())
    return tokens, times[1] - times[0], times[-1] - times[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--decode-steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    heedful.transformers.register()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompt = torch.randint(model.config.vocab_size, (1, options.prompt_tokens))
    rounds: dict[str, list[tuple[list[int], float, float]]] = {name: [] for name in IMPLEMENTATIONS}
    for name in IMPLEMENTATIONS * options.rounds:
        model.set_attn_implementation(name)
        with torch.inference_mode():
            rounds[name].append(generate(model, prompt, options.decode_steps))

    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| attn_implementation | Prefill | Decode | Same tokens as eager |\n" + "|---" * 4 + "|")
    for name, results in rounds.items():
        tokens, prefills, decodes = zip(*results, strict=True)
        prefill, decode = options.prompt_tokens / min(prefills), options.decode_steps / min(decodes)
        same = "yes" if tokens[0] == rounds["eager"][0][0] else "no"
        print(f"| {name} | {prefill:.0f} | {decode:.1f} | {same} |")


if __name__ == "__main__":
    main()
