"""transformers models under torch.compile and torch.export."""

import pytest
import torch
from compilers import compile_whole
from tiny_models import assert_close, causal_mask, decoder, padded
from torch._dynamo.testing import CompileCounterWithBackend


def check_are_ranges(calls):
    assert calls
    for call in calls:
        assert "key_ranges" in call and "bias" not in call
        assert "attn_mask" not in call or call["attn_mask"].shape[1:3] == (1, 1)


def eager_logits(model, inputs):
    model.set_attn_implementation("eager")
    return model(**inputs).logits


def compiled_generation(name, implementation, inputs, **changes):
    torch.manual_seed(0)
    model, counter = decoder(name, **changes), CompileCounterWithBackend("aot_eager")
    model.set_attn_implementation(implementation)
    model.forward = compile_whole(model.forward, counter)
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    return model.generate(**inputs, **options), counter.frame_count


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_static_cache_needs_no_more_graphs_than_with_sdpa(name, calls):
    inputs = padded()
    expected, most_graphs = compiled_generation(name, "sdpa", inputs)
    tokens, graphs = compiled_generation(name, "heedful", inputs)
    assert torch.equal(tokens, expected) and graphs <= most_graphs
    check_are_ranges(calls)


def test_more_layers_need_no_more_graphs():
    counts = [
        compiled_generation("llama", "heedful", padded(), num_hidden_layers=n)[1] for n in (1, 4)
    ]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("packed", [False, True])
def test_a_mask_that_is_made_in_the_graph_stays_ranges(packed, calls):
    model, inputs = decoder("gemma2"), padded() | {"use_cache": False}
    real = inputs["attention_mask"].bool()
    if packed:
        inputs |= {"attention_mask": None, "position_ids": (torch.arange(13) % 8).expand(3, -1)}
    logits = compile_whole(model)(**inputs).logits
    assert_close(logits[real], eager_logits(model, inputs)[real])
    check_are_ranges(calls)


def test_a_mask_that_is_changed_in_the_graph_stays_changed():
    model, (ids, real) = decoder("llama", num_hidden_layers=1), padded(side="right").values()

    def run():
        mask = causal_mask(model, ids, real)
        mask[..., -1] = 0
        return model(ids, mask).logits

    logits = compile_whole(run)()
    model.set_attn_implementation("eager")
    assert_close(logits, run())


@pytest.mark.parametrize("strict, in_inference", [(False, False), (True, False), (False, True)])
def test_an_exported_model_is_right_on_other_padding(strict, in_inference, calls):
    model, traced = decoder("gemma2"), padded((13, 13, 13)) | {"use_cache": False}
    others = [padded((2, 13, 7), side) | {"use_cache": False} for side in ("left", "right")]
    others[1]["attention_mask"][1, 4:6] = 0
    with torch.inference_mode() if in_inference else torch.no_grad():
        program = torch.export.export(model, (), traced, strict=strict).module()
        results = [program(**inputs).logits for inputs in others]
    for inputs, logits in zip(others, results, strict=True):
        real = inputs["attention_mask"].bool()
        assert_close(logits[real], eager_logits(model, inputs)[real])
    if not strict:
        check_are_ranges(calls)


def test_packed_documents_stay_apart_under_a_compiler():
    model, ids = decoder("mistral", num_hidden_layers=1), torch.randint(3, 99, (1, 12))
    bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 3, 12]))
    compiled = compile_whole(model)
    logits = compiled(ids, **bounds, use_cache=False).logits
    assert_close(logits[:, 3:], eager_logits(model, {"input_ids": ids[:, 3:]}))
