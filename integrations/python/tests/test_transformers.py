"""Models with attn_implementation="heedful" against the same models with eager attention."""

import pytest
import torch
import transformers
from tiny_models import (
    DECODERS,
    EXPERTS,
    TINY,
    assert_close,
    both,
    causal_mask,
    check_documents_stay_apart,
    decoder,
    padded,
)
from transformers import AutoConfig, AutoModel, AutoTokenizer, masking_utils

from heedful import _native

MODERNBERT = TINY | {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 4}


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
    config = AutoConfig.for_model("modernbert", **MODERNBERT)
    model, inputs = AutoModel.from_config(config).eval(), padded(side=side)
    assert set(config.layer_types) == {"full_attention", "sliding_attention"}
    real = inputs["attention_mask"].bool()
    assert_close(*both(model, lambda: model(**inputs).last_hidden_state[real]))


def test_position_bias_and_cross_attention_match_eager():
    config = {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2} | TINY
    inputs, results = padded() | {"decoder_input_ids": torch.randint(3, 99, (3, 6))}, []
    for name in ("heedful", "eager"):
        torch.manual_seed(0)
        model = AutoModel.from_config(transformers.T5Config(**config), attn_implementation=name)
        results.append(model.eval()(**inputs).last_hidden_state)
    assert_close(*results)


def test_patterns_that_are_not_ranges_match_eager():
    model, ids = decoder("mistral"), torch.randint(3, 99, (2, 12))
    overlay = {"or_mask_function": lambda b, h, q, k: k < 4}
    assert_close(*both(model, lambda: model(ids, causal_mask(model, ids, None, **overlay)).logits))
    own_mask = torch.randn(2, 1, 12, 12)
    assert_close(*both(model, lambda: model(ids, own_mask).logits))


def test_a_model_that_computes_with_the_mask_gets_eagers():
    model, (ids, real) = decoder("mistral"), padded().values()

    def run():
        mask = causal_mask(model, ids, real)
        mask[..., -1] = 0
        return mask + 0, model(ids, mask).logits

    assert_close(*both(model, run))


@pytest.mark.parametrize("function", [lambda b, h, q, k: (q + k) % 2 == 0, None])
def test_arithmetic_on_a_mask_with_an_overlay_gives_eagers(function):
    model, (ids, real) = decoder("mistral"), padded().values()
    arguments = model.config, model.model.embed_tokens(ids), real
    create = masking_utils.create_bidirectional_mask
    assert_close(*both(model, lambda: create(*arguments, and_mask_function=function) + 0))


@pytest.mark.parametrize("window_cuts_spans", [False, True])
@pytest.mark.parametrize("scattered", [False, True])
def test_image_spans_match_eager(window_cuts_spans, scattered, request):
    if not scattered:
        request.getfixturevalue("no_dense_mask")
    model, (ids, real) = decoder("mistral"), padded().values()
    spans = torch.tensor([-1, 0, 0, 0, 0, 0, 0, 0, -1, 1, 1, -1, 0 if scattered else 2]).expand(
        3, -1
    )
    if window_cuts_spans:
        options = {"or_mask_function": masking_utils.blockwise_overlay(spans)}
        options["and_mask_function"] = masking_utils.sliding_window_overlay(5)
    else:
        options = {"create": masking_utils.create_sliding_window_causal_mask}
        options["block_sequence_ids"] = spans

    def run():
        mask = causal_mask(model, ids, real, **options)
        return model(ids, mask).logits[real.bool()], mask + 0

    assert_close(*both(model, run))


SPARSE = {
    "minimax_m3_vl_text": EXPERTS
    | {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 4, "index_topk_blocks": 2}
    | {"layer_types": ["indexed_attention"] * 2, "rotary_dim": 8}
    | {"dense_intermediate_size": 48, "shared_intermediate_size": 48},
    "deepseek_v32": {"num_key_value_heads": 4, "head_dim": 8, "first_k_dense_replace": 2}
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    | {"v_head_dim": 8, "index_n_heads": 8, "index_head_dim": 16, "index_topk": 5},
}


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("cache", [None, "static"])
def test_chosen_keys_are_lists_and_padding_stays_hidden(name, cache, calls):
    model, inputs = decoder(name, **SPARSE[name]), padded((22, 7, 17))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"do_sample": False, "cache_implementation": cache}
    assert_close(*both(model, lambda: model.generate(**inputs, **options).logits))
    assert calls and all("key_indices" in call for call in calls)


def test_a_wrong_is_causal_in_a_model_for_eager_only_is_not_believed():
    from transformers.models.bridgetower import modeling_bridgetower

    config, states, results = transformers.BridgeTowerTextConfig(**TINY), torch.randn(2, 7, 32), []
    layer = modeling_bridgetower.BridgeTowerBertCrossLayer(config).eval()
    assert layer.attention.self.is_causal
    for config._attn_implementation in ("heedful", "eager"):
        results.append(layer(states, states)[0])
    assert_close(*results)


def test_an_unknown_keyword_is_refused_by_name():
    model, inputs = decoder("mistral"), padded()
    model(**inputs, token_type_ids=inputs["input_ids"], output_hidden_states=True, unused=None)
    model(**inputs, offset_mapping=torch.zeros(3, 13, 2), length=torch.tensor([13, 4, 10]))
    with pytest.raises(NotImplementedError, match="MistralAttention passes temperature"):
        model(**inputs, temperature=2.0)


@pytest.mark.parametrize("name, sizes", [("llama", TINY), ("modernbert", MODERNBERT)])
def test_documents_that_a_collator_packs_stay_apart(name, sizes):
    check_documents_stay_apart(AutoModel.from_config(AutoConfig.for_model(name, **sizes)).eval())


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generate_batch_reads_its_pages_in_place(name, monkeypatch):
    model, shapes, attend = decoder(name), set(), _native.attend
    monkeypatch.setattr(_native, "attend", lambda *x: shapes.add(x[2].shape[1:]) or attend(*x))
    prompts = [torch.randint(3, 99, (length,)).tolist() for length in (21, 2, 9)]
    greedy = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    # The longest prompt takes two steps.
    room = transformers.ContinuousBatchingConfig(page_size=8, num_blocks=64, max_batch_tokens=16)
    results = model.generate_batch(
        prompts, greedy, continuous_batching_config=room, progress_bar=False
    )
    assert (8, 2, 16) in shapes
    model.set_attn_implementation("eager")
    for prompt, result in zip(prompts, results.values(), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        assert result.generated_tokens == expected[0, len(prompt) :].tolist()


def test_a_model_that_never_calls_a_back_end_is_refused_unless_it_is_a_part():
    bloom = AutoConfig.for_model("bloom", vocab_size=9, hidden_size=8, n_layer=1, n_head=2)
    with pytest.raises(ValueError, match="BloomModel never calls an attention back end"):
        AutoModel.from_config(bloom, attn_implementation="heedful")
    tower = AutoConfig.for_model("convnext", hidden_sizes=[4], depths=[1], num_stages=1)
    tower.hidden_size = 4
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=transformers.LlamaConfig(**TINY)
    )
    model = AutoModel.from_config(config, attn_implementation="heedful")
    assert model.language_model.config._attn_implementation == "heedful"


def test_gradients_match_eager_or_are_refused():
    model, inputs = decoder("mistral"), padded(side="right")

    def gradients(model):
        with torch.enable_grad():
            loss = model(**inputs).logits[inputs["attention_mask"].bool()].square().mean()
            return torch.autograd.grad(loss, list(model.parameters()))

    assert_close(*both(model, lambda: gradients(model)))
    with pytest.raises(RuntimeError, match="no backward pass .* softcap"):
        gradients(decoder("gemma2"))
    model.set_attn_implementation("heedful")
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
