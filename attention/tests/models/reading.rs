//! What transformers has no answer to: kinds, unknown models, bad values and files.

use heedful::{
    DType, Error, Mask, Spec,
    model::{Layer, MAX_LAYERS, Model, TokenLimits},
};

pub const SIZES: &str = r#""num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 8"#;

pub fn read(model_type: &str, fields: &str) -> Result<Model, Error> {
    let comma = if fields.is_empty() { "" } else { "," };
    Model::from_json(&format!(r#"{{"model_type": "{model_type}"{comma} {fields}}}"#))
}

fn as_llama(model_type: &str, fields: &str) -> Result<Model, Error> {
    Model::from_json_as(&format!(r#"{{"model_type": "{model_type}", {fields}}}"#), "llama")
}

#[test]
fn layers_that_could_share_a_plan_are_one_kind() {
    let gemma = read("gemma3_text", r#""num_hidden_layers": 7"#).unwrap();
    assert_eq!(gemma.kind_of_each_layer(), [0, 0, 0, 0, 0, 1, 0]);
    let masks = Vec::from_iter(gemma.kinds().iter().map(|kind| kind.mask));
    assert_eq!(masks, [Mask::sliding_window(4096), Mask::causal()]);
    // A scale is given when a plan runs, so it does not make a kind.
    let gpt2 = read("gpt2", r#""scale_attn_by_inverse_layer_idx": true"#).unwrap();
    assert_eq!(gpt2.kinds().len(), 1);
}

#[test]
fn another_layer_count_repeats_the_pattern() {
    let model = read("gpt_oss", r#""num_hidden_layers": 2"#).unwrap();
    assert_eq!(model.with_layer_count(5).unwrap().kind_of_each_layer(), [0, 1, 0, 1, 0]);
    assert_eq!(model.with_layer_count(1).unwrap().kinds().len(), 1);
    assert!(model.with_layer_count(0).is_err() && model.with_layer_count(usize::MAX).is_err());
}

#[test]
fn a_model_is_an_encoder_if_no_layer_is_causal() {
    assert!(read("modernbert", "").unwrap().is_encoder());
    assert!(!read("bert", r#""is_decoder": true"#).unwrap().is_encoder());
}

#[test]
fn the_text_models_dtype_goes_before_its_wrappers() {
    let dtype = |fields| read("gemma3", fields).unwrap().layers()[0].spec.dtype;
    assert_eq!(dtype(""), DType::F32);
    assert_eq!(dtype(r#""torch_dtype": "bfloat16", "text_config": {"head_dim": 8}"#), DType::BF16);
    assert_eq!(dtype(r#""dtype": "bfloat16", "text_config": {"dtype": "float16"}"#), DType::F16);
}

#[test]
fn an_unknown_model_is_refused_unless_a_family_is_named() {
    let harmless = r#""num_key_value_heads": 2, "attention_bias": true, "attention_dropout": 0.1,
        "use_sliding_window": false, "sliding_window": 64, "max_window_layers": 1, "alibi": false,
        "layer_types": ["full_attention", "full_attention"], "final_logit_softcapping": 30,
        "use_qk_norm": true, "attn_logit_softcapping": null, "num_local_experts": 8"#;
    let model = as_llama("novel", &format!("{SIZES}, {harmless}")).unwrap();
    assert_eq!(model.layers(), [Layer::new(Spec::new(8, 2, 64, DType::F32), Mask::causal()); 2]);
    for refusal in [read("novel", SIZES), read("eurobert", SIZES), Model::from_json("{}")] {
        assert!(
            matches!(refusal, Err(Error::Unsupported(why)) if why.starts_with("model_type is"))
        );
    }
    assert!(as_llama("gemma2", SIZES).is_err() && Model::from_json_as("{}", "lama").is_err());
}

#[test]
fn an_unknown_model_with_other_attention_fields_is_refused_by_their_names() {
    for (name, value) in [
        ("sliding_window", "4096"),
        ("attention_multiplier", "0.015"),
        ("attn_logit_softcapping", "50"),
        ("attention_chunk_size", "8192"),
        ("query_pre_attn_scalar", "144"),
        ("kv_lora_rank", "512"),
        ("multi_query", "true"),
        ("alibi", "true"),
        ("scale_attn_weights", "false"),
        ("is_encoder_decoder", "true"),
        ("layer_types", r#"["linear_attention", "full_attention"]"#),
    ] {
        let refusal = as_llama("novel", &format!(r#"{SIZES}, "{name}": {value}"#));
        let Err(Error::Unsupported(message)) = refusal else { panic!("{name}: {refusal:?}") };
        assert!(message.starts_with(&format!("{name} may change attention")), "{message}");
    }
}

#[test]
fn a_field_that_is_not_understood_is_refused_at_any_depth_in_any_family() {
    for (fields, path) in [
        (
            r#""blocks": [{"ffn": 2}, {"mixer": {"window_length": 64}}]"#,
            "blocks[1].mixer.window_length",
        ),
        (r#""dual_chunk_attention_config": {"chunk_size": 8}"#, "dual_chunk_attention_config"),
        (r#""per_layer_config": {"0": {"head_dim": 8}}"#, "per_layer_config"),
        (r#""attn_novelty": 2"#, "attn_novelty"),
    ] {
        for model_type in ["llama", "deepseek_v3", "olmo_hybrid"] {
            let refusal = read(model_type, &format!("{SIZES}, {fields}"));
            let Err(Error::Unsupported(why)) = refusal else { panic!("{path}: {refusal:?}") };
            assert!(why.contains(path), "{why}");
        }
    }
    let novel = r#""sparse_attention_config": {"sparse_topk_blocks": 8, "stride": 2}"#;
    let why = read("minimax_m3", novel).unwrap_err().to_string();
    assert!(why.starts_with("sparse_attention_config.stride may change attention"), "{why}");
    let why = read("gemma3", r#""cross_attention_layers": [3], "text_config": {"head_dim": 8}"#);
    assert!(why.unwrap_err().to_string().starts_with("cross_attention_layers may"));
}

#[test]
fn towers_and_bookkeeping_are_not_judged() {
    let others = r#""vision_config": {"num_attention_heads": 4, "window_size": 112},
        "quantization_config": {"kv_cache_scheme": {"num_bits": 8}}, "label2id": {"head": 0},
        "rope_scaling": {"attention_factor": 1.2}, "pooler_num_attention_heads": 12,
        "hc_sinkhorn_iters": 20, "base_model_tp_plan": {"layers.*.self_attn.q_proj": "colwise"}"#;
    assert_eq!(read("llama", others), read("llama", ""));
}

#[test]
fn pythons_nan_and_infinity_are_json_but_no_size() {
    assert_eq!(read("llama", r#""limits": [NaN, Infinity, -Infinity]"#), read("llama", ""));
    let why = read("gemma2", r#""attn_logit_softcapping": Infinity"#).unwrap_err().to_string();
    assert!(why.starts_with(r#"attn_logit_softcapping is "Infinity", but must be"#), "{why}");
}

#[test]
fn a_list_of_windows_repeats_over_the_layers() {
    let (full, local) = (Mask::causal(), Mask::sliding_window(128));
    for model_type in ["mistral", "mixtral", "gemma2", "cohere2"] {
        for windows in [
            r#""sliding_window": [null, 128]"#,
            r#""sliding_window": 7, "interleaved_sliding_window": [null, 128.0]"#,
        ] {
            let model = read(model_type, &format!(r#""num_hidden_layers": 3, {windows}"#)).unwrap();
            assert_eq!(
                Vec::from_iter(model.layers().iter().map(|it| it.mask)),
                [full, local, full]
            );
        }
    }
    let other_layers = r#"[null, 8], "layer_types": ["sliding_attention", "full_attention"]"#;
    for bad in ["[]", "[0]", r#"[8, "x"]"#, other_layers] {
        let why = read("mistral", &format!(r#"{SIZES}, "sliding_window": {bad}"#)).unwrap_err();
        assert!(why.to_string().starts_with("sliding_window is ["), "{why}");
    }
}

#[test]
fn mpnet_has_a_bias_and_distilbert_names_of_its_own() {
    let layer = |spec| Layer::new(spec, Mask::full());
    let mpnet = read("mpnet", r#""relative_attention_num_buckets": 32"#).unwrap();
    assert_eq!(mpnet.layers(), [layer(Spec::new(12, 12, 64, DType::F32).with_bias()); 12]);
    let distilbert = read("distilbert", r#""dim": 256, "n_heads": 8, "n_layers": 2"#).unwrap();
    assert_eq!(distilbert.layers(), [layer(Spec::new(8, 8, 32, DType::F32)); 2]);
}

#[test]
fn an_unknown_model_does_not_borrow_llamas_sizes() {
    for config in ["{}", r#"{"model_type": "novel", "num_key_value_heads": 8, "head_dim": 64}"#] {
        let message = Model::from_json_as(config, "llama").unwrap_err().to_string();
        assert!(message.contains("num_hidden_layers is missing"), "{message}");
    }
}

#[test]
fn a_field_that_has_no_effect_gets_a_note() {
    assert_eq!(read("gemma2", r#""sliding_window": 8"#).unwrap().notes(), [""; 0]);
    assert!(read("llama", r#""sliding_window": 8"#).unwrap().notes()[0].contains("sliding_window"));
    let cancelled = r#""num_hidden_layers": 1, "layer_types": ["sliding_attention"]"#;
    let qwen = read("qwen2", cancelled).unwrap();
    assert_eq!(qwen.layers()[0].mask, Mask::causal());
    assert!(qwen.notes()[0].contains("those layers are full"));
}

#[test]
fn an_absurd_or_mistyped_value_is_refused_by_name() {
    for (model_type, name, value) in [
        ("llama", "num_hidden_layers", "1000000000"),
        ("llama", "num_hidden_layers", "-1"),
        ("llama", "num_hidden_layers", "2.5"),
        ("llama", "num_attention_heads", "1e+300"),
        ("llama", "num_key_value_heads", "[8]"),
        ("llama", "head_dim", "1025"),
        ("llama", "text_config", "\"x\""),
        ("mistral", "sliding_window", "0"),
        ("qwen2", "use_sliding_window", "\"false\""),
        ("gemma2", "query_pre_attn_scalar", "0"),
        ("gemma2", "attn_logit_softcapping", "1e+99"),
        ("gemma2", "layer_types", "\"full_attention\""),
        ("llama4_text", "attention_chunk_size", "0"),
        ("llama4_text", "no_rope_layer_interval", "0"),
        ("modernbert", "global_attn_every_n_layers", "0"),
        ("gpt2", "n_head", "true"),
        ("bert", "position_embedding_type", "\"relative_key\""),
        ("gemma2", "use_bidirectional_attention", "true"),
        ("bloom", "is_causal", "false"),
        ("llama", "head_dim", "\"NaN\""),
        ("gemma4", "use_bidirectional_attention", "\"audio\""),
        ("gemma4", "num_kv_shared_layers", "31"),
        ("deepseek_v32", "index_topk", "0"),
        ("nemotron_h", "hybrid_override_pattern", "\"M?\""),
        ("nemotron_h", "hybrid_override_pattern", "\"\""),
        ("qwen3_next", "full_attention_interval", "0"),
    ] {
        let message = read(model_type, &format!(r#""{name}": {value}"#)).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{name} is {value}, but ")), "{message}");
    }
    let nested = read("gemma3", r#""text_config": {"head_dim": 0}"#).unwrap_err().to_string();
    assert!(nested.starts_with("text_config.head_dim is 0"), "{nested}");
}

#[test]
fn a_config_saved_on_windows_reads_like_a_clean_one() {
    let folder = tempfile::tempdir().unwrap();
    let text = "\u{feff}{\r\n\"model_type\": \"phi3\",\r\n\"sliding_window\": 2047.0\r\n}\r\n";
    for bytes in [text.into(), Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))] {
        std::fs::write(folder.path().join("config.json"), bytes).unwrap();
        assert_eq!(Model::read(folder.path()), read("phi3", r#""sliding_window": 2047"#));
    }
}

#[test]
fn a_broken_file_is_named_with_its_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "{\n\"model_type\": \"llama\",\n}").unwrap();
    let message = Model::read(&file).unwrap_err().to_string();
    assert!(message.starts_with(file.path().to_str().unwrap()) && message.contains("line 3"));
    // A model's weights, given by mistake, are not read into memory.
    file.as_file().set_len(1 << 27).unwrap();
    assert!(Model::read(&file).unwrap_err().to_string().contains("over the limit"));
}

#[test]
fn a_model_built_in_code_is_checked_too() {
    let layer = Layer::new(Spec::new(2, 1, 8, DType::F32), Mask::causal());
    assert!(Model::new(vec![layer; MAX_LAYERS]).is_ok());
    assert!(Model::new([]).is_err() && Model::new(std::iter::repeat(layer)).is_err());
    assert!(Model::new([layer.with_scale(f32::NAN)]).is_err());
    assert!(Model::new([layer]).unwrap().map_specs(Spec::with_softcap).is_err());
}

#[test]
fn a_prompt_limit_above_the_total_is_refused() {
    assert!(TokenLimits::new(8, 8).is_ok());
    assert!(TokenLimits::new(9, 8).is_err() && TokenLimits::new(0, 8).is_err());
}
