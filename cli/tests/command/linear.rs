//! A hybrid's linear layers, in every command that takes a model.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::folder::Folder;

/// Three linear layers, whose states take 4 * 32 * 32 + 3 * 256 floats, and one of attention.
fn hybrid() -> Folder {
    let config = json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 4, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 16, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    });
    Folder::with("config.json", config)
}

#[test]
fn inspect_shows_them_and_their_states() {
    let report = hybrid().json("inspect config.json");
    let layers = report["linear_layers"].as_array().unwrap();
    assert_eq!(Value::from_iter(layers.iter().map(|it| it["index"].clone())), json!([0, 1, 2]));
    assert_eq!([&layers[0]["state_bytes"], &report["state_bytes_per_sequence"]], [19_456, 58_368]);
    let table = hybrid().run("inspect config.json").stdout;
    assert!(table.contains("\n0-2 ") && table.contains("58368 bytes a sequence"), "{table}");
}

#[test]
fn a_sweep_times_them_in_rows_that_have_the_same_columns() {
    let folder = hybrid();
    let sweep = "bench --model config.json --keys 9 --page-size 4,8 --seconds 0 --ceilings 100,10";
    let table = folder.run(&format!("{sweep} --csv --plot a.svg")).stdout;
    let rows = csv::Reader::from_reader(table.as_bytes()).into_deserialize().map(|row| {
        let row: HashMap<String, String> = row.unwrap();
        assert!(row["fraction_of_limit"].parse::<f64>().unwrap() > 0.0);
        ["kind", "layers", "v_heads", "page_size"].map(|name| row[name].as_str()).join(",")
    });
    let expected = ["full,1,,4", "full,1,,8", "convolution,3,,", "delta rule,3,4,"];
    assert_eq!(Vec::from_iter(rows), expected);
}

#[test]
fn a_replay_carries_their_states_however_few_pools_there_is_room_for() {
    let folder = hybrid();
    folder.write("trace.csv", "isl,osl\n150,4\n0,3\n20,9\n7,1\n");
    let replay = |flags| {
        folder.json(&format!("replay trace.csv --model config.json --max-batch-tokens 64 {flags}"))
    };
    let [few, many, dry] = ["--layers 1", "--layers 4 --max-memory 2", "--dry-run"].map(replay);
    for name in ["programs_compiled", "peak_states", "compiles_after_warmup"] {
        assert_eq!([&many[name], &dry[name]], [&few[name]; 2], "{name}");
    }
    assert_eq!([&few["peak_states"], &few["compiles_after_warmup"]], [4, 0]);
    assert_eq!(few["spot_checks"].as_u64().unwrap() % 3, 0);
}

#[test]
fn verify_checks_them_unless_they_are_left_out() {
    let summary =
        |flag| hybrid().rows(&format!("verify --model . --cases 2 {flag}")).pop().unwrap();
    let passed = ["", "--softmax-only"].map(|flag| summary(flag)["model_layers_passed"].clone());
    assert_eq!(passed, [2, 1]);
}
