"""Models with attn_implementation="heedful" against the same models with eager attention."""

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, masking_utils

import heedful

heedful.transformers.register()

# Large weights make attention sharp, so that one wrong key shows in the logits.
TINY = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
DECODERS = {
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "llama4_text": EXPERTS
    | {"attention_chunk_size": 5, "no_rope_layers": [1, 0], "intermediate_size_mlp": 48},
    "gpt_oss": EXPERTS | {"sliding_window": 5},
}


def decoder(name):
    config = AutoConfig.for_model(name, **TINY, **GROUPED, **DECODERS[name])
    return AutoModelForCausalLM.from_config(config, attn_implementation="heedful").eval()


def padded(lens=(13, 4, 10), side="left"):
    real = torch.arange(max(lens)) < torch.tensor(lens)[:, None]
    real = real.flip(1) if side == "left" else real
    return {"input_ids": torch.randint(3, 99, real.shape) * real, "attention_mask": real.long()}


def both(model, run):
    """What `run` gives with Heedful, then with eager attention."""
    results = []
    for name in ("heedful", "eager"):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        results.append(run())
    return results


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.fixture
def no_dense_mask(monkeypatch):
    sdpa_mask = masking_utils.sdpa_mask

    def guarded(**arguments):
        assert arguments["config"]._attn_implementation == "eager", "a dense mask was built"
        return sdpa_mask(**arguments)

    monkeypatch.setattr(masking_utils, "sdpa_mask", guarded)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("side, cache", [("left", None), ("left", "static"), ("right", None)])
def test_cached_generation_past_the_window_matches_eager(name, side, cache, no_dense_mask):
    model, inputs = decoder(name), padded(side=side)
    if side == "right":
        # New tokens then follow a gap. The last prompt token stays real, as its logits are used.
        inputs["attention_mask"][:, -1] = 1
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = both(
        model,
        lambda: model.generate(**inputs, **options, do_sample=False, cache_implementation=cache),
    )
    assert torch.equal(ours.sequences, eager.sequences)
    assert_close(ours.logits, eager.logits)


@pytest.mark.parametrize("name", DECODERS)
def test_a_prompt_in_two_pieces_matches_eager(name, no_dense_mask):
    model, (ids, real) = decoder(name), padded((20, 3, 15)).values()

    def run():
        first = model(ids[:, :12], real[:, :12], use_cache=True)
        second = model(ids[:, 12:], real, cache=first.cache)
        return torch.cat([first.logits, second.logits], 1)[real.bool()]

    assert_close(*both(model, run))


@pytest.mark.parametrize("name", DECODERS)
def test_packed_sequences_do_not_see_each_other(name, no_dense_mask):
    model, ids = decoder(name), torch.randint(3, 99, (2, 16))
    positions = torch.tensor([[*range(7), *range(9)], [*range(3, 15), *range(4)]])
    assert_close(*both(model, lambda: model(ids, position_ids=positions, use_cache=False).logits))


@pytest.mark.parametrize("side", ["left", "right"])
def test_modernbert_matches_eager(side, no_dense_mask):
    special = {"cls_token_id": 1, "sep_token_id": 2}
    config = AutoConfig.for_model("modernbert", **TINY, **special, local_attention=4)
    model, inputs = AutoModel.from_config(config).eval(), padded(side=side)
    assert set(config.layer_types) == {"full_attention", "sliding_attention"}
    real = inputs["attention_mask"].bool()
    assert_close(*both(model, lambda: model(**inputs).last_hidden_state[real]))


def test_position_bias_and_cross_attention_match_eager():
    config = {
        "vocab_size": 99,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
    }
    inputs, results = padded() | {"decoder_input_ids": torch.randint(3, 99, (3, 6))}, []
    for name in ("heedful", "eager"):
        torch.manual_seed(0)
        model = AutoModel.from_config(transformers.T5Config(**config), attn_implementation=name)
        results.append(model.eval()(**inputs).last_hidden_state)
    assert_close(*results)


def test_patterns_that_are_not_ranges_match_eager():
    model, ids = decoder("mistral"), torch.randint(3, 99, (2, 12))

    def run():
        embeddings = model.model.embed_tokens(ids)
        mask = masking_utils.create_causal_mask(
            model.config, embeddings, None, None, or_mask_function=lambda b, h, q, k: k < 4
        )
        return model(ids, mask).logits

    assert_close(*both(model, run))
    own_mask = torch.randn(2, 1, 12, 12)
    assert_close(*both(model, lambda: model(ids, own_mask).logits))


def test_a_model_that_computes_with_the_mask_gets_eagers():
    model, (ids, real) = decoder("mistral"), padded().values()

    def run():
        mask = masking_utils.create_causal_mask(
            model.config, model.model.embed_tokens(ids), real, None
        )
        mask[..., -1] = 0
        return mask + 0, model(ids, mask).logits

    assert_close(*both(model, run))


def test_training_is_refused():
    model, inputs = decoder("mistral"), padded()
    with torch.enable_grad(), pytest.raises(RuntimeError, match="torch.no_grad"):
        model(**inputs)
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match="dropout is 0.1"):
        model.train()(**inputs)


@pytest.mark.models
def test_minilm_embeddings_match_eager(no_dense_mask):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name, attn_implementation="heedful")
    sentences = [
        "Hello.",
        "A kernel counts once it runs inside a model. " * 9,
        "Two cores will do.",
    ]
    inputs = AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    ours, eager = both(model, lambda: model(**inputs).last_hidden_state)
    torch.testing.assert_close(ours, eager, rtol=0, atol=1e-4)
