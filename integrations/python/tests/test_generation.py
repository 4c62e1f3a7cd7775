"""Greedy tokens through transformers and from the candle example, against eager attention's."""

import json
import subprocess

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import heedful

heedful.transformers.register()

NEW_TOKENS = 24
QUESTIONS = [
    "What is the capital of France?",
    "Hi",
    "Sum this up in one sentence: " + "The river rose all night, and the town moved uphill. " * 6,
    "Write a haiku about autumn.",
]


def greedy(model, prompts):
    """Each prompt's answer, up to its first end token, from one left-padded batch."""
    width, end = max(map(len, prompts)), model.config.eos_token_id
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    real = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    rows = model.generate(ids, attention_mask=real, max_new_tokens=NEW_TOKENS, do_sample=False)
    return [row[: row.index(end) + 1] if end in row else row for row in rows[:, width:].tolist()]


@pytest.fixture
def example(request):
    path = request.config.getoption("--smollm2-example")
    if path is None:
        pytest.skip("needs --smollm2-example")

    def run(folder, *arguments):
        command = [path, "--model", folder, "--max-tokens", str(NEW_TOKENS), *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        assert "of which 0 after warm-up" in result.stderr
        return json.loads(result.stdout)["tokens"] if "--json" in arguments else result.stdout

    return run


@pytest.fixture(scope="module")
def smollm2():
    """The model's folder, the questions' tokens, and eager attention's answers."""
    files = ["*.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return folder, prompts, greedy(load(folder, "eager"), prompts)


def load(folder, name):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=name
    )


@pytest.mark.models
def test_smollm2_through_transformers_gives_eagers_tokens(smollm2):
    folder, prompts, expected = smollm2
    assert greedy(load(folder, "heedful"), prompts) == expected


@pytest.mark.models
def test_smollm2_in_the_candle_example_gives_eagers_tokens(example, smollm2):
    folder, _, expected = smollm2
    assert example(folder, "--json", "--max-batch", "3", *QUESTIONS) == expected


def test_a_tiny_llama_in_the_candle_example_gives_eagers_tokens(example, tmp_path):
    config = LlamaConfig(
        vocab_size=40,
        hidden_size=48,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        initializer_range=0.3,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(40)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    # Some wait for others to end, some span several passes, and one leaves a chunk of one token.
    prompts = [torch.randint(40, (length,)).tolist() for length in (5, 700, 1, 513, 40, 17, 3)]
    expected, texts = greedy(model, prompts), [tokenizer.decode(prompt) for prompt in prompts]
    assert example(tmp_path, "--raw", "--json", "--max-batch", "3", *texts) == expected
    answers = zip(texts, map(tokenizer.decode, expected), strict=True)
    assert example(tmp_path, "--raw", *texts) == "".join(f"> {a}\n{b}\n\n" for a, b in answers)
    forks = example(tmp_path, "--raw", "--samples", "2", "--temperature", "0", *texts[::4])
    assert forks == "".join(
        2 * f"> {texts[i]}\n{tokenizer.decode(expected[i])}\n\n" for i in (0, 4)
    )
