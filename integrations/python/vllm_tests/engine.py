"""Runs one task in a vLLM of its own, and writes the results and the layers' classes as JSON."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "The river rose all night, and the town moved uphill. " * 14
QUESTIONS = ["What is the capital of France?", STORY + "Sum this up.", STORY + "What rose?"]
SETTINGS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256}


def generate(kv_cache_dtype="auto"):
    # The long prompts take several chunks, and the last finds most of its keys cached.
    chunks = {"max_num_batched_tokens": 64, "max_num_seqs": 4, "block_size": 32}
    llm = LLM(CHAT_MODEL, kv_cache_dtype=kv_cache_dtype, **SETTINGS, **chunks)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    greedy = SamplingParams(temperature=0, max_tokens=16)
    answers = llm.chat(chats[:2], greedy) + llm.chat(chats[2:], greedy)
    return llm, {
        "tokens": [list(answer.outputs[0].token_ids) for answer in answers],
        "texts": [answer.outputs[0].text for answer in answers],
        "cached": answers[2].num_cached_tokens,
    }


def embed():
    llm = LLM("sentence-transformers/all-MiniLM-L6-v2", runner="pooling", **SETTINGS)
    return llm, {"embeddings": [answer.outputs.embedding for answer in llm.embed(QUESTIONS)]}


def attention_classes(model):
    return sorted({type(x.impl).__name__ for x in model.modules() if hasattr(x, "impl")})


if __name__ == "__main__":
    path, task, *arguments = sys.argv[1:]
    llm, results = {"generate": generate, "embed": embed}[task](*arguments)
    results["classes"] = llm.apply_model(attention_classes)[0]
    Path(path).write_text(json.dumps(results))
