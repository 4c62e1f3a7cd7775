"""Times a transformers model on a long prompt, with each attention implementation in turn.

Figures are in tokens a second, for the whole model in float32: the fastest of the prefills, and the
median decode step. Implementations take turns at every step, so that they share the machine's noise.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import heedful

IMPLEMENTATIONS = ("eager", "sdpa", "heedful")


class Generation:
    """Greedy decoding with one implementation, a timed step at a time."""

    def __init__(self, model: PreTrainedModel, name: str, prompt: torch.Tensor) -> None:
        self._model, self._name, self._next, self._cache = model, name, prompt, None
        self.tokens: list[int] = []
        self.seconds: list[float] = []

    def step(self) -> None:
        self._model.set_attn_implementation(self._name)
        started = time.perf_counter()
        with torch.inference_mode():
            result = self._model(self._next, cache=self._cache, use_cache=True, logits_to_keep=1)
        self._next, self._cache = result.logits.argmax(-1), result.cache
        self.seconds.append(time.perf_counter() - started)
        self.tokens.append(int(self._next))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--decode-steps", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    heedful.transformers.register()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompt = torch.randint(model.config.vocab_size, (1, options.prompt_tokens))
    prefills = dict.fromkeys(IMPLEMENTATIONS, float("inf"))
    runs: dict[str, Generation] = {}
    for name in IMPLEMENTATIONS * options.rounds:
        runs[name] = Generation(model, name, prompt)
        runs[name].step()
        prefills[name] = min(prefills[name], runs[name].seconds[0])
    for name in IMPLEMENTATIONS * options.decode_steps:
        runs[name].step()

    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| attn_implementation | Prefill | Decode | Same tokens as eager |\n" + "|---" * 4 + "|")
    for name, run in runs.items():
        prefill = options.prompt_tokens / prefills[name]
        decode = 1 / statistics.median(run.seconds[1:])
        same = "yes" if run.tokens == runs["eager"].tokens else "no"
        print(f"| {name} | {prefill:.0f} | {decode:.1f} | {same} |")


if __name__ == "__main__":
    main()
