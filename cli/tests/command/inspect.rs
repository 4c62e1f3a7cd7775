//! `heedful inspect`, run as a user would run it.

use serde_json::{Value, json};

use crate::folder::{Folder, Ran};

fn inspect(config: &str, flags: &str) -> Ran {
    Folder::with("model.json", config).run(&format!("inspect model.json {flags}"))
}

const GEMMA2: &str = r#"{"model_type": "gemma2", "num_hidden_layers": 4}"#;

#[test]
fn json_is_one_object_that_lists_every_layer() {
    let Ran { code, stdout, .. } = inspect(GEMMA2, "--json");
    assert_eq!((code, stdout.lines().count()), (0, 1));
    let report: Value = serde_json::from_str(&stdout).unwrap();
    let layer = |(index, window_left): (usize, Option<usize>)| {
        json!({
            "index": index,
            "q_heads": 8, "kv_heads": 4, "head_dim": 256, "v_head_dim": 256, "dtype": "f32",
            "causal": true, "window_left": window_left, "window_right": null, "chunk": null,
            "scale": 0.0625, "softcap": 50.0, "sinks": false, "alibi": false,
            "key_lists": null, "compressed": null, "image_spans": false, "latent": false,
            "shares_cache": false, "cache_bytes_per_token": 8192,
            "lasting_bytes_per_token": if window_left.is_some() { 0 } else { 8192 },
        })
    };
    assert_eq!(
        report["layers"],
        json!([(0, Some(4095)), (1, None), (2, Some(4095)), (3, None)].map(layer))
    );
    assert_eq!((&report["servable"], &report["max_total_tokens"]), (&json!(true), &json!(8192)));
}

#[test]
fn people_get_one_row_for_layers_that_are_alike() {
    let Ran { code, stdout, .. } =
        inspect(r#"{"model_type": "gemma3", "num_hidden_layers": 7}"#, "");
    assert_eq!(code, 0);
    let has_row = |start, mask| stdout.lines().any(|l| l.starts_with(start) && l.contains(mask));
    assert!(has_row("0-4, 6 ", "causal, last 4096 keys") && has_row("5 ", "causal"), "{stdout}");
    assert!(stdout.contains("2 plans a step") && stdout.contains("cpu can serve it"), "{stdout}");
}

#[test]
fn a_hybrid_shows_its_attention_layers_by_their_own_indices() {
    let config = r#"{"model_type": "nemotron_h", "hybrid_override_pattern": "M*M-*", "x": NaN}"#;
    let Ran { code, stdout, stderr } = inspect(config, "");
    assert!(code == 0 && stderr.contains("3 of 5 layers are Mamba"), "{stderr}");
    assert!(stdout.lines().any(|line| line.starts_with("1, 4 ")), "{stdout}");
    assert!(stdout.contains("The cache takes 16384 bytes a token."), "{stdout}");
}

#[test]
fn the_latent_form_is_offered_and_the_expanded_one_is_the_default() {
    let report = |flags| {
        let config = r#"{"model_type": "deepseek_v32", "num_hidden_layers": 1}"#;
        inspect(config, flags).rows().remove(0)
    };
    let (expanded, latent) = (report("--json"), report("--json --latent"));
    let lists = json!({"count": 2048, "index_block": 1, "lists_per_token": 1});
    for (report, kv_heads, head_dim) in [(&expanded, 128, 192), (&latent, 1, 576)] {
        let layer = &report["layers"][0];
        assert_eq!((&layer["kv_heads"], &layer["head_dim"]), (&json!(kv_heads), &json!(head_dim)));
        assert_eq!((&layer["key_lists"], &report["servable"]), (&lists, &json!(true)));
    }
    assert_eq!(expanded["latent_cache_bytes_per_token"], latent["cache_bytes_per_token"]);
}

#[test]
fn an_unknown_model_is_refused_unless_its_family_is_named() {
    let sizes = r#""num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2"#;
    let windowed = format!(r#"{{"model_type": "novel", {sizes}, "sliding_window": 8}}"#);
    for (flags, cause) in [("", "--family"), ("--family llama", "sliding_window")] {
        let Ran { code, stderr, .. } = inspect(&windowed, flags);
        assert!(code == 3 && stderr.contains("model.json") && stderr.contains(cause), "{stderr}");
    }
    let Ran { code, stdout, .. } = inspect(&windowed, "--family mistral");
    assert!(code == 0 && stdout.contains("last 8 keys"), "{stdout}");
}

#[test]
fn bad_input_exits_with_2_and_names_its_cause() {
    for (config, flags, cause) in [
        ("{\n,", "", "model.json: this is not JSON: key must be a string at line 2"),
        (r#"{"model_type": "gpt2", "n_head": 0}"#, "", "model.json: n_head is 0"),
        (GEMMA2, "--max-input-tokens 9 --max-total-tokens 8", "max_input_tokens is 9"),
        (GEMMA2, "--max-total-tokens 0", "max_total_tokens is 0"),
    ] {
        Folder::with("model.json", config)
            .assert_refused(&format!("inspect model.json {flags}"), cause);
    }
}

#[test]
fn a_missing_device_exits_with_3_and_still_shows_the_layers() {
    let Ran { code, stdout, .. } = inspect(GEMMA2, "--json --device cpu:7");
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!((code, &report["servable"]), (3, &json!(false)));
    assert_eq!(report["layers"].as_array().unwrap().len(), 4);
}
