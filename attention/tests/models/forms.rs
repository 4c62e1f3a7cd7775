//! What the recording of transformers cannot show: latent forms, caches, images, and the families
//! and fields that only their makers' code has.

use heedful::{
    DType, Error, KvFormat, Mask,
    linear::{DeltaSpec, Gate},
    model::{LinearLayers, Model},
};

use super::reading::{SIZES, read};

#[test]
fn the_latent_form_has_one_kv_head_the_same_scale_and_a_smaller_cache() {
    let expanded = read("deepseek_v32", r#""dtype": "bfloat16", "num_hidden_layers": 2"#).unwrap();
    let latent = expanded.latent();
    let (before, after) = (expanded.layers()[0], latent.layers()[0]);
    assert_eq!((after.spec.kv_heads, after.spec.head_dim, after.spec.v_head_dim), (1, 576, 512));
    assert_eq!((after.scale, after.spec.key_lists), (before.scale, before.spec.key_lists));
    assert!(after.latent && !before.latent);
    assert!(expanded.has_latent_form() && !latent.has_latent_form());
    assert_eq!(expanded.cache_bytes_per_token(), 2 * 128 * (192 + 128) * 2);
    assert_eq!(latent.cache_bytes_per_token(), 2 * 576 * 2);

    let llama = read("llama", "").unwrap();
    assert_eq!(llama.latent(), llama);
    let too_large = read("deepseek_v3", r#""kv_lora_rank": 1024"#).unwrap();
    assert!(!too_large.has_latent_form() && too_large.notes()[0].contains("1088"));
}

#[test]
fn a_tokens_bytes_count_formats_scales_shared_caches_and_compressed_entries() {
    let llama = read("llama", SIZES).unwrap();
    let bytes = |change: fn(_) -> _| llama.map_specs(change).unwrap().cache_bytes_per_token();
    let heads = 2 * 2 * 8;
    assert_eq!(bytes(|spec| spec.with_kv_format(KvFormat::Q4_0)), heads * 36);
    let scaled = |spec: heedful::Spec| {
        spec.with_kv_dtype(DType::I8).with_kv_format(KvFormat::Scaled { groups: 1 })
    };
    assert_eq!(bytes(scaled), heads * (64 + 4));

    let gemma = read("gemma3n", "").unwrap();
    assert_eq!(gemma.cache_bytes_per_token(), (35 - 15) * 2 * 2 * 256 * 4);
    let v4 = read("deepseek_v4", r#""num_hidden_layers": 3, "compress_ratios": [0, 4.0, 128, 0]"#);
    let v4 = v4.unwrap();
    assert_eq!(v4.cache_bytes_per_token(), 3 * 2048 + 2048 / 4 + 2048 / 128);
    assert_eq!(v4.layers()[1].lasting_bytes_per_token(), 2048 / 4);
    assert_eq!(read("bert", "").unwrap().cache_bytes_per_token(), 0);
}

#[test]
fn image_tokens_see_each_other_in_all_of_gemma_3_but_only_where_gemma_4_slides() {
    let spans = |model_type, more: &str| {
        let model = read(model_type, &format!(r#""num_hidden_layers": 2{more}"#)).unwrap();
        Vec::from_iter(model.layers().iter().map(|layer| layer.image_spans))
    };
    assert_eq!(spans("gemma3", ""), [true, true]);
    assert_eq!(spans("gemma3_text", ""), [false, false]);
    assert_eq!(spans("gemma4", r#", "use_bidirectional_attention": "vision""#), [true, false]);
    assert_eq!(spans("gemma4", ""), [false, false]);
    let text = r#", "text_config": {"model_type": "gemma", "num_hidden_layers": 1,
        "use_bidirectional_attention": true}"#;
    assert_eq!(spans("paligemma", text), [true]);
}

#[test]
fn a_searched_llama_has_the_attention_that_each_block_states() {
    let model = |last: &str| {
        let blocks = format!(
            r#"[{{"attention": {{"no_op": true, "n_heads_in_group": null}}, "ffn": {{"no_op": true}}}},
            {{"attention": {{"n_heads_in_group": 4, "no_op": false, "window_length": null}}}},
            {{"attention": {{"replace_with_linear": true}}}}, {{"attention": {{{last}}}}}]"#
        );
        let sizes = SIZES.replace(": 2,", ": 4,");
        read(
            "nemotron-nas",
            &format!(r#"{sizes}, "num_key_value_heads": null, "block_configs": {blocks}"#),
        )
    };
    let searched = model(r#""n_heads_in_group": 8"#).unwrap();
    assert_eq!(searched.layer_indices(), [1, 3]);
    assert_eq!(Vec::from_iter(searched.layers().iter().map(|layer| layer.spec.kv_heads)), [2, 1]);
    assert!(searched.notes()[0].starts_with("2 of 4 layers"));
    assert_eq!(searched.with_layer_count(3).unwrap().layer_indices(), [1, 3, 5]);

    let why = model(r#""n_heads_in_group": 8, "window_length": 64"#).unwrap_err().to_string();
    assert!(why.starts_with("block_configs[3].attention.window_length may"), "{why}");
    let why = model(r#""n_heads_in_group": 3"#).unwrap_err().to_string();
    assert!(why.starts_with("block_configs[3].attention.n_heads_in_group is 3"), "{why}");
}

#[test]
fn a_converters_name_for_a_family_and_a_reward_head_change_nothing() {
    let layers = |model_type, fields| read(model_type, fields).unwrap().layers().to_vec();
    assert_eq!(layers("deepseek_ref", ""), layers("deepseek_v4", ""));
    assert_eq!(layers("minimax_m3", r#""num_reward_heads": 1"#), layers("minimax_m3", ""));
}

#[test]
fn mimos_own_fields_give_its_sliding_layers() {
    let fields = r#""num_hidden_layers": 2, "hybrid_layer_pattern": [1.0, 0], "sliding_window": 64,
        "swa_num_key_value_heads": 4, "add_full_attention_sink_bias": true"#;
    let model = read("mimo_v2", fields).unwrap();
    let [local, full] = model.layers() else { panic!("{model:?}") };
    assert_eq!((local.mask, full.mask), (Mask::sliding_window(64), Mask::causal()));
    assert_eq!((local.spec.kv_heads, local.spec.sinks, full.spec.sinks), (4, true, true));
}

#[test]
fn a_model_with_no_softmax_attention_is_unsupported() {
    let refusal = read("nemotron_h", r#""hybrid_override_pattern": "M-M-""#);
    assert!(matches!(refusal, Err(Error::Unsupported(why)) if why.starts_with("no layer has")));
}

/// The sizes are those of the modules that transformers builds from these configs.
#[test]
fn a_hybrids_linear_layers_have_its_familys_sizes() {
    let nested = r#""linear_head_dim": 9, "linear_attn_config": {"head_dim": 64, "num_heads": 3}"#;
    for (model_type, fields, sizes, gate) in [
        ("qwen3_5", r#""linear_num_value_heads": 48"#, [24, 16, 48, 128, 128, 10240], Gate::Head),
        ("olmo_hybrid", r#""linear_key_head_dim": null"#, [24, 30, 30, 96, 192, 11520], Gate::Head),
        ("kimi_linear", nested, [21, 3, 3, 64, 64, 576], Gate::Channel),
        ("glm5_next", "", [34, 64, 64, 128, 128, 24576], Gate::Channel),
    ] {
        let model = read(model_type, fields).unwrap();
        let LinearLayers { indices, conv, rule } = model.linear().unwrap();
        let DeltaSpec { k_heads, v_heads, k_dim, v_dim, .. } = *rule;
        assert_eq!([indices.len(), k_heads, v_heads, k_dim, v_dim, conv.channels], sizes);
        assert!(rule.gate == gate && rule.normalize_qk && conv.silu && model.notes().is_empty());
    }
    assert_eq!(read("minimax", "").unwrap().linear(), None);
    let gelu = read("qwen3_next", r#""hidden_act": "gelu""#).unwrap();
    assert!(!gelu.linear().unwrap().conv.silu && gelu.notes()[0].contains("hidden_act"));
    let too_large = read("qwen3_next", r#""linear_key_head_dim": 512"#).unwrap();
    assert!(too_large.linear().is_none() && too_large.notes()[0].contains("k_dim is 512"));
}

#[test]
fn linear_layers_follow_the_models_type_and_number_of_layers() {
    let model = read("qwen3_next", r#""num_hidden_layers": 5"#).unwrap();
    let indices = |model: &Model| model.linear().unwrap().indices.clone();
    assert_eq!(indices(&model), [0, 1, 2, 4]);
    assert_eq!(indices(&model.with_layer_count(2).unwrap()), [0, 1, 2, 4, 5, 6, 7, 9]);
    assert_eq!(indices(&read("qwen3_next", "").unwrap().with_layer_count(1).unwrap()), [0, 1, 2]);
    let half = model
        .map_specs(|spec| heedful::Spec { dtype: DType::F16, ..spec }.with_kv_dtype(DType::F16))
        .unwrap();
    assert_eq!(half.linear().unwrap().state_bytes(), 32 * 128 * 128 * 4 + 3 * 8192 * 2);
}
