"""Small random transformers models, to run with Heedful and with eager attention."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening, masking_utils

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


def decoder(name, **changes):
    config = AutoConfig.for_model(name, **TINY | GROUPED | DECODERS.get(name, {}) | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="heedful").eval()


def padded(lens=(13, 4, 10), side="left"):
    real = torch.arange(max(lens)) < torch.tensor(lens)[:, None]
    real = real.flip(1) if side == "left" else real
    return {"input_ids": torch.randint(3, 99, real.shape) * real, "attention_mask": real.long()}


def flattened(keyword):
    """A collator's one row, and the documents in it."""
    documents = [torch.randint(3, 99, (1, length)) for length in (7, 1, 2, 9)]
    inputs = DataCollatorWithFlattening(**{keyword: True})([{"input_ids": x[0]} for x in documents])
    return inputs, documents


def check_documents_stay_apart(model):
    for keyword in ("return_flash_attn_kwargs", "return_seq_idx"):
        inputs, documents = flattened(keyword)
        model.set_attn_implementation("heedful")
        packed = model(**inputs).last_hidden_state
        model.set_attn_implementation("eager")
        assert_close(packed, torch.cat([model(x).last_hidden_state for x in documents], 1))


def causal_mask(model, ids, real, create=masking_utils.create_causal_mask, **overlays):
    return create(model.config, model.model.embed_tokens(ids), real, None, **overlays)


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
