"""transformers' models that have the delta rule, against their own code."""

import itertools
import pickle

import pytest
import torch
from compilers import compile_whole
from tiny_models import (
    GROUPED,
    TINY,
    assert_close,
    both,
    check_documents_stay_apart,
    flattened,
    padded,
)
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from heedful import _native

LAYERS = {"layer_types": ["linear_attention", "full_attention"], "initializer_range": 0.15}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 1}
DELTA = GROUPED | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
DELTA_MOE = DELTA | EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 16}
QWEN4 = {"hc_lowrank": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
QWEN4 |= {"indexer_budget": 64, "indexer_compress_ratio": 1}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 50, "eos_token_id": 2}
KDA = EXPERTS | {"num_key_value_heads": 4, "num_local_experts": 2, "n_group": 1, "topk_group": 1}
KDA |= {"kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
KIMI = KDA | {"linear_head_dim": 8, "linear_num_heads": 2}
FAMILIES = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA_MOE,
    "qwen3_next": DELTA_MOE,
    "qwen4_text": DELTA | QWEN4,
    "qwen4_moe_text": DELTA_MOE | QWEN4 | NGRAMS,
    "qwen4_exp_text": DELTA_MOE | QWEN4,
    "lara_mini": DELTA_MOE,
    "olmo_hybrid": DELTA | {"head_dim": 8},
    "kimi_linear": KIMI,
    "bailing_hybrid": KDA | {"head_dim": 8},
    "glm5_next_text": KIMI | {"qk_rope_head_dim": 0, "q_lora_rank": 8, "index_kpool": 1},
}
ONE_OF_EACH_RULE = ["qwen3_5_text", "kimi_linear"]
GREEDY = {"max_new_tokens": 4, "do_sample": False}


def hybrid(name, kind=AutoModelForCausalLM, implementation="heedful", **changes):
    config = AutoConfig.for_model(name, **TINY | LAYERS | FAMILIES[name] | changes)
    model = kind.from_config(config, attn_implementation=implementation).eval()
    for conv in (x for x in model.modules() if isinstance(x, torch.nn.Conv1d)):
        conv.weight.normal_(std=0.5)
    return model


@pytest.fixture
def served(monkeypatch):
    """The names of the native functions that have run."""
    names = []
    for name in ("causal_conv", "delta_rule"):
        entry = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda n=name, f=entry, **x: names.append(n) or f(**x))
    return names


@pytest.mark.parametrize("name", FAMILIES)
def test_a_padded_prompt_and_the_steps_after_it_match_eager(name, served):
    model, (ids, real) = hybrid(name, AutoModel), padded().values()

    def run():
        cache, outs = None, []
        for start, end in itertools.pairwise([0, 2, 11, 12, 13]):
            step = model(ids[:, start:end], real[:, :end], cache=cache, use_cache=True)
            cache, outs = step.cache, [*outs, step.last_hidden_state]
        return torch.cat(outs, 1)[real.bool()]

    assert_close(*both(model, run))
    assert served.count("delta_rule") == 4 and served.count("causal_conv") in (4, 8)


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_documents_are_kept_apart(name):
    check_documents_stay_apart(hybrid(name, AutoModel))


@pytest.mark.parametrize("name", ONE_OF_EACH_RULE)
def test_beams_match_eager(name):
    model, inputs = hybrid(name), padded()
    assert torch.equal(*both(model, lambda: model.generate(**inputs, **GREEDY, num_beams=3)))


def test_rejected_drafts_are_rolled_back():
    model, ids = hybrid("qwen3_5_text"), torch.tensor([[5, 6, 7, 8, 5, 6, 9, 5, 6]])
    drafted = model.generate(ids, **GREEDY, prompt_lookup_num_tokens=3)
    assert torch.equal(drafted, both(model, lambda: model.generate(ids, **GREEDY))[1])


def test_only_the_model_that_asks_is_served(served):
    ours, theirs = hybrid("qwen3_5_text"), hybrid("qwen3_5_text", implementation="sdpa")
    twin, inputs = pickle.loads(pickle.dumps(ours)), padded()
    ours.set_attn_implementation("sdpa")
    for model, calls in ((theirs, 0), (ours, 0), (twin, 2)):
        model(**inputs)
        assert len(served) == calls
    theirs.set_attn_implementation("heedful")
    theirs(**inputs)
    assert len(served) == 4


def test_another_activation_and_half_precision_match_eager():
    model, ids = hybrid("qwen3_5_text", hidden_act="gelu"), padded((9, 9))["input_ids"]
    ours, eager = both(model, lambda: model(ids).logits)
    assert_close(ours, eager)
    model.bfloat16()
    ours, theirs = ((x - eager).abs().mean() for x in both(model, lambda: model(ids).logits))
    assert ours < 1.5 * theirs


def test_gradients_match_eager():
    model, ids = hybrid("qwen3_5_text"), padded((9, 9))["input_ids"]
    weights = list(model.parameters())
    with torch.enable_grad():
        assert_close(
            *both(model, lambda: torch.autograd.grad(model(ids, labels=ids).loss, weights))
        )


def test_generation_compiles_whole(served):
    model, inputs = hybrid("qwen3_5_text"), padded()
    expected, calls = model.generate(**inputs, **GREEDY), len(served)
    model.forward = compile_whole(model.forward, "eager")
    assert torch.equal(model.generate(**inputs, **GREEDY, cache_implementation="static"), expected)
    assert len(served) == 2 * calls > 0


def test_packed_documents_compile_whole():
    model, (inputs, _) = hybrid("kimi_linear"), flattened("return_flash_attn_kwargs")
    del inputs["labels"]
    compiled = compile_whole(model)
    assert_close(compiled(**inputs).logits, model(**inputs).logits)
