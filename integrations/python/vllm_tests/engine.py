"""Runs one task in a vLLM of its own, and writes the results and the layers' classes as JSON."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from vllm import LLM, SamplingParams

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STORY = "The river rose all night, and the town moved uphill. " * 14
QUESTIONS = ["What is the capital of France?", STORY + "Sum this up.", STORY + "What rose?"]
SETTINGS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256}
CHUNKS = {"max_num_batched_tokens": 64, "max_num_seqs": 4, "block_size": 32}
TINY = {"vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY |= {"initializer_range": 0.3, "eos_token_id": None}


def generate(kv_cache_dtype="auto"):
    # The long prompts take several chunks, and the last finds most of its keys cached.
    llm = LLM(CHAT_MODEL, kv_cache_dtype=kv_cache_dtype, **SETTINGS, **CHUNKS)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    greedy = SamplingParams(temperature=0, max_tokens=16)
    answers = llm.chat(chats[:2], greedy) + llm.chat(chats[2:], greedy)
    return llm, {
        "tokens": [list(answer.outputs[0].token_ids) for answer in answers],
        "texts": [answer.outputs[0].text for answer in answers],
        "cached": answers[2].num_cached_tokens,
    }


def embed():
    """Beside eager attention, since a build of vLLM need not have kernels for heads of 32."""
    llm = LLM(EMBEDDING_MODEL, runner="pooling", **SETTINGS, max_num_batched_tokens=512)
    eager = AutoModel.from_pretrained(EMBEDDING_MODEL, attn_implementation="eager")
    answers = llm.embed(QUESTIONS)
    means = [eager(torch.tensor([x.prompt_token_ids]))[0].mean(1) for x in answers]
    return llm, {
        "embeddings": [answer.outputs.embedding for answer in answers],
        "expected": torch.nn.functional.normalize(torch.cat(means)).tolist(),
    }


def tiny(model_type, settings, folder):
    """A random model, whose large weights make one wrong key show, beside eager attention."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY | json.loads(settings))
    eager = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    eager.save_pretrained(folder)
    prompts = [torch.randint(3, 128, (1, length)) for length in (150, 3, 41)]
    expected = [eager.generate(x, max_new_tokens=12, do_sample=False)[0, -12:] for x in prompts]

    llm = LLM(folder, skip_tokenizer_init=True, **SETTINGS, **CHUNKS)
    greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, detokenize=False)
    answers = llm.generate([x[0].tolist() for x in prompts], greedy)
    return llm, {
        "tokens": [list(answer.outputs[0].token_ids) for answer in answers],
        "expected": [x.tolist() for x in expected],
    }


def attention_classes(model):
    return sorted({type(x.impl).__name__ for x in model.modules() if hasattr(x, "impl")})


if __name__ == "__main__":
    path, task, *arguments = sys.argv[1:]
    llm, results = {"generate": generate, "embed": embed, "tiny": tiny}[task](*arguments)
    results["classes"] = llm.apply_model(attention_classes)[0]
    Path(path).write_text(json.dumps(results))
