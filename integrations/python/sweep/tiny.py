"""Shrinks any model's default configuration."""

from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY, LAYERS, HEADS, WIDTH = 128, 4, 4, 64

# For each size, the names that configurations give it.
SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size"
    " vocab_size_per_layer_input",
    WIDTH: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size hidden_dim"
    " projection_dim projection_size intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim"
    " decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size mlp_dim"
    " shared_intermediate_size dense_intermediate_size intermediate_size_mlp ffn_hidden_size"
    " expert_ffn_hidden_size word_embed_proj_dim pooler_hidden_size cross_attention_hidden_size"
    " encoder_hidden_size output_hidden_size out_hidden_size",
    HEADS: "num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads"
    " decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts"
    " swa_num_attention_heads index_block_size index_kpool",
    WIDTH // HEADS: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank o_lora_rank qk_head_dim"
    " index_head_dim swa_head_dim global_head_dim kv_channels",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim index_topk sliding_window attention_chunk_size"
    " local_attention index_budget",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts index_topk_blocks swa_num_key_value_heads",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
# What some default configurations leave unset, though their models need it.
UNSET: dict[str, Any] = {
    "attn_layer_indices": [1],
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": HEADS,
    "n_shared_experts": 1,
    "num_experts": HEADS,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "vocab_size": VOCABULARY,
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth"
DEPTHS += " num_decoder_layers num_encoder_layers"


class Unbuildable(Exception):
    """The sweep has no tiny form of this model."""


def tiny_config(model_type: str) -> PreTrainedConfig:
    return shrunk(CONFIG_MAPPING[model_type]())


def shrunk(config: PreTrainedConfig) -> PreTrainedConfig:
    old = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    new = {name: UNSET.get(name) if value is None else value for name, value in old.items()}
    for size, names in SIZES.items():
        new |= {name: min(size, old[name]) for name in names.split() if type(old.get(name)) is int}
    if type(old.get("num_key_value_heads")) is int:
        is_grouped = old["num_key_value_heads"] != old.get("num_attention_heads")
        new["num_key_value_heads"] = min(old["num_key_value_heads"], 2 if is_grouped else HEADS)
    if "index_topk_blocks" in old:
        new["index_n_heads"] = new["num_key_value_heads"]
        new["layer_types"] = ["full_attention", "indexed_attention"] * len(old["layer_types"])
    if "qk_rope_head_dim" in old and old.get("head_dim") == old["qk_rope_head_dim"]:
        new["head_dim"] = new["qk_rope_head_dim"]

    depths = {old[name] for name in DEPTHS.split() if type(old.get(name)) is int}
    for name, value in list(new.items()):
        if isinstance(value, PreTrainedConfig):
            new[name] = shrunk(value)
        elif name in DEPTHS.split() and type(value) is int:
            new[name] = min(value, LAYERS)
        elif isinstance(value, list) and (name == "layer_types" or len(value) in depths):
            new[name] = each_kind(value)
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            new[name] = value if value < VOCABULARY else VOCABULARY - 1 - value % 16
        elif name in ("initializer_range", "init_std") and isinstance(value, float):
            # Large weights make attention sharp, so that one wrong key shows.
            new[name] = 0.15
    rope_keys = getattr(config, "ignore_keys_at_rope_validation", None) or ()
    if (rope := new.get("rope_parameters")) and "mrope_section" in (*rope, *rope_keys):
        pairs = int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1)) // 2
        sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        new["rope_parameters"] = rope | {"mrope_section": sections}
    vars(config).update(new)
    return config


def each_kind(layers: list[Any]) -> list[Any]:
    """As many entries as there are layers left, among them each kind that there is room for."""
    kept = layers[:LAYERS]
    missing = [kind for at, kind in enumerate(layers) if kind not in kept + layers[:at]][:2]
    return kept[: len(kept) - len(missing)] + missing
