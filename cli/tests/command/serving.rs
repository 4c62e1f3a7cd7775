//! `heedful buckets` and `heedful replay`, run as a user would run them.

use serde_json::{Value, json};

use crate::folder::{Folder, Ran};

fn small_trace() -> Folder {
    let requests = [(300, 6), (20, 9), (0, 3), (45, 0), (0, 0), (130, 2), (7, 12)];
    Folder::with("trace.csv", trace(&requests))
}

fn trace(requests: &[(usize, usize)]) -> String {
    let rows = requests.iter().map(|(prompt, output)| format!("{prompt},{output}\n"));
    "ContextTokens,GeneratedTokens\n".to_owned() + &String::from_iter(rows)
}

/// A config with 4 heads of 16, and these fields besides.
fn small_model(mut config: Value) -> Value {
    let sizes = json!({"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4});
    config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    config
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn a_ladder_is_printed_fitted_measured_and_drawn() {
    let folder = small_trace();
    assert_eq!(folder.json("buckets --ladder linear:2,8,20"), json!({"values": [2, 4, 8, 16]}));

    // Three prompts take 64 tokens each and two take 320, for 502 real ones.
    let expected = json!({"values": [64, 320], "padding": (832.0 - 502.0) / 502.0});
    assert_eq!(folder.json("buckets --fit trace.csv --count 2 --step 64 --plot a.svg"), expected);
    assert_eq!(folder.json("buckets --ladder exponential:64,64,320,2 --trace trace.csv"), expected);
    let plot = folder.read("a.svg");
    assert!(plot.starts_with("<svg") && plot.contains("2 buckets pad 7 prompts by 65.7%"));
}

#[test]
fn with_no_arguments_a_built_in_trace_is_served_and_checked() {
    let table = small_trace().run("replay").stdout;
    assert!(table.contains("32 in ") && table.contains("passed, within"), "{table}");
}

#[test]
fn every_token_is_served_once_and_nothing_compiles_late_whatever_the_budget() {
    let folder = small_trace();
    for budget in [1, 7, 129, 2048] {
        let report =
            folder.json(&format!("replay trace.csv --layers 1 --max-batch-tokens {budget}"));
        let counts = ["requests", "prompt_tokens", "decode_tokens", "compiles_after_warmup"];
        assert_eq!(counts.map(|name| number(&report[name])), [7.0, 502.0, 27.0, 0.0]);
        assert!(number(&report["steps"]) >= 529.0 / f64::from(budget));
        assert!(number(&report["spot_checks"]) > 0.0);
    }
}

#[test]
fn one_layer_compiles_as_many_programs_as_32_and_a_dry_run_plans_the_same_steps() {
    let folder = small_trace();
    let [one, many, dry] = ["--layers 1", "--layers 32", "--dry-run"]
        .map(|flags| folder.json(&format!("replay trace.csv --max-batch-tokens 100 {flags}")));
    assert!(number(&one["programs_compiled"]) > 0.0);
    for name in ["programs_compiled", "steps", "padding", "cost", "peak_pages"] {
        assert_eq!([&many[name], &dry[name]], [&one[name]; 2], "{name}");
    }
    assert_eq!([&many["caches"], &dry["caches"], &dry["spot_checks"]], [32, 0, 0]);
}

#[test]
fn the_three_prefill_modes_see_the_same_steps_and_auto_costs_least() {
    let folder = small_trace();
    for pricing in ["", " --dense"] {
        let [auto, merged, padded] = ["auto", "merged", "padded"].map(|mode| {
            folder.json(&format!("replay trace.csv --layers 1 --prefill {mode}{pricing}"))
        });
        assert_eq!([&merged["steps"], &padded["steps"]], [&auto["steps"]; 2]);
        assert_eq!([&merged["merged_groups"], &padded["padded_groups"]], [1, 1]);
        assert_eq!(merged["padding"], (512.0 - 502.0) / 502.0);
        assert!(number(&padded["padding"]) >= (5.0 * 300.0 - 502.0) / 502.0);
        assert!(number(&auto["cost"]) <= number(&merged["cost"]).min(number(&padded["cost"])));
    }
}

#[test]
fn requests_wait_for_pages_and_layers_share_caches_to_fit_the_memory() {
    let folder = Folder::with("trace.csv", trace(&[(60, 5); 3]));
    // Each request has 64 keys in 4 pages, and takes one step of prefill and four of decode.
    let report = folder.json("replay trace.csv --pages 7");
    assert_eq!([&report["steps"], &report["peak_pages"][0]], [15, 4]);
    let report = folder.json("replay trace.csv --layers 32 --max-memory 2");
    assert!((1.0..32.0).contains(&number(&report["caches"])), "{report}");
}

#[test]
fn layers_with_a_window_or_a_chunk_hold_fewer_pages_than_the_full_ones_beside_them() {
    let folder = small_trace();
    for mut config in [
        json!({"model_type": "gemma2", "sliding_window": 24, "torch_dtype": "bfloat16"}),
        json!({"model_type": "gpt_oss", "sliding_window": 24}),
        json!({"model_type": "llama4_text", "attention_chunk_size": 24}),
    ] {
        (config["head_dim"], config["num_key_value_heads"]) = (json!(16), json!(2));
        folder.write("config.json", small_model(config));
        let report = folder.json("replay trace.csv --model config.json --max-batch-tokens 50");
        assert!(number(&report["peak_pages"][0]) < number(&report["peak_pages"][1]), "{report}");
    }
}

#[test]
fn an_encoder_has_no_cache_no_decode_and_no_prompt_cut_in_two() {
    let folder = small_trace();
    let configs = [
        json!({"model_type": "modernbert", "local_attention": 16}),
        json!({"model_type": "mpnet"}),
    ];
    for (config, mode) in configs.iter().flat_map(|it| [(it, "merged"), (it, "padded")]) {
        folder.write("config.json", small_model(config.clone()));
        let flags = format!("--max-batch-tokens 200 --prefill {mode}");
        let report = folder.json(&format!("replay trace.csv --model config.json {flags}"));
        let counts = ["steps", "prompt_tokens", "decode_tokens", "caches"];
        assert_eq!(counts.map(|name| number(&report[name])), [3.0, 502.0, 0.0, 0.0]);
    }
}

#[test]
fn buckets_may_come_from_a_gaudi_file_and_be_saved_for_the_next_run() {
    let folder = small_trace();
    folder.write("gaudi.txt", "([2, 8], 1, 8)\n(8, [128, 384], 0)\n");
    assert_eq!(folder.rows("buckets --file gaudi.txt").len(), 4);
    let first = folder.json("replay trace.csv --buckets gaudi.txt --save-buckets set.json");
    let second = folder.json("replay trace.csv --buckets set.json --dry-run");
    assert_eq!([&first["buckets"], &first["cost"]], [&second["buckets"], &second["cost"]]);
}

#[test]
fn bad_input_exits_with_2_and_says_what_is_wrong() {
    let folder = small_trace();
    folder.write("absurd.txt", "(1, 1, range(1000000000))");
    folder.write("huge.csv", "ContextTokens,GeneratedTokens\n16000000,1\n");
    for (line, cause) in [
        ("buckets --ladder linear:1,1,1000000000", "more than 65536 values"),
        ("buckets --fit trace.csv --count 0", "count is 0"),
        ("buckets --fit missing.csv --count 2", "missing.csv"),
        ("buckets --file absurd.txt", "absurd.txt: line 1"),
        ("replay --max-batch-tokens 0", "max_batch_tokens is 0"),
        ("replay --requests 1000000000000", "a generated trace has at most"),
        ("buckets --ladder linear:1,1,8 --max-seqs 4", "cannot be used with"),
        ("buckets --fit trace.csv --count 2 --max-total-tokens 99", "needs 306 tokens"),
        ("buckets --file absurd.txt --latent", "cannot be used with"),
        ("replay --kv-dtype q3", "q8_0, q4_0"),
        ("replay trace.csv --rate 2", "--rate needs arrival times"),
        ("replay --tokens-per-s 0", "tokens_per_s is 0"),
        ("buckets --fit trace.csv --max-buckets 0", "max_buckets is 0"),
        ("buckets --fit trace.csv --count 2 --out a --gaudi-out ./a", "one would be lost"),
        ("replay --layers 0", "layers is 0"),
        ("replay trace.csv --pages 5", "pages is 5, but request 1 of the trace needs 20"),
        ("replay trace.csv --max-input-tokens 299", "request 1 of the trace needs 300"),
        ("replay huge.csv", "max_memory is 4096 MiB"),
    ] {
        folder.assert_refused(line, cause);
    }
}

#[test]
fn an_output_never_replaces_an_input() {
    let folder = small_trace();
    folder.write("config.json", small_model(json!({"model_type": "llama"})));
    let contents = || ["trace.csv", "config.json"].map(|name| folder.read(name));
    let before = contents();
    for line in [
        "buckets --fit trace.csv --count 2 --plot ./trace.csv",
        "replay trace.csv --model . --save-buckets config.json",
        "tune --model config.json --out config.json",
    ] {
        folder.assert_refused(line, "it is also an input");
    }
    assert_eq!(contents(), before);
}

#[test]
fn a_fitted_set_pads_as_it_says_and_covers_the_stated_limits() {
    let folder = small_trace();
    let limits = "--max-batch-tokens 200 --max-seqs 16 --max-total-tokens 1000";
    let fit = folder.json(&format!(
        "buckets --fit trace.csv --count 3 --step 8 {limits} --out set.json --plot a.svg"
    ));
    // The steps have 200, 198 and 104 tokens of prompts.
    assert_eq!(fit["values"], json!([104, 200]));
    assert_eq!(fit["limits"], json!({"seqs": 16, "tokens": 200, "query_len": 200, "keys": 16_000}));
    let paddings =
        fit["padding_by_compiles"].as_array().unwrap().iter().map(|it| number(&it["padding"]));
    assert_eq!(Vec::from_iter(paddings), [98.0 / 502.0, 2.0 / 502.0]);

    let replay = format!("replay trace.csv --buckets set.json --dry-run {limits}");
    let report = folder.json(&replay);
    assert_eq!([&report["padding"], &report["buckets"]], [&fit["padding"], &fit["buckets"]]);
    folder.write("trace.csv", trace(&[(900, 100); 40]));
    assert_eq!(folder.json(&replay)["compiles_after_warmup"], 0);
}

#[test]
fn prompts_that_begin_alike_are_computed_once_and_their_keys_read_once() {
    let folder = small_trace();
    let line = |ids: [u8; 3]| json!({"input_length": 80, "output_length": 4, "hash_ids": ids});
    let requests = [[1, 2, 3], [1, 2, 4], [1, 5, 6], [7, 2, 3]].map(|ids| line(ids).to_string());
    folder.write("trace.jsonl", requests.join("\n"));
    let report = folder.json("replay trace.jsonl --hash-block 32");
    assert_eq!([&report["prompt_tokens"], &report["cached_prompt_tokens"]], [320, 64 + 32]);
    // The last three wait a step for the first one's blocks, so they decode with it twice, and
    // once without it. Each has 81, 82 and 83 keys.
    let shared = 2 * (64 + 64 + 32) + (32 + 32);
    assert_eq!(report["keys_read_once"], f64::from(shared) / (4.0 * 246.0));

    let report = folder.json("replay trace.jsonl --no-prefix-cache");
    assert_eq!(
        [number(&report["cached_prompt_tokens"]), number(&report["keys_read_once"])],
        [0.0; 2]
    );
    let Ran { code, stderr, .. } = folder.run("replay trace.jsonl");
    assert!(code == 0 && stderr.contains("prefix caching is off"));
}

#[test]
fn quantized_latent_and_sparse_models_are_served_and_checked() {
    let folder = small_trace();
    folder.write("config.json", small_model(json!({
        "model_type": "deepseek_v32", "kv_lora_rank": 32, "qk_rope_head_dim": 32, "index_topk": 24,
        "qk_nope_head_dim": 32, "v_head_dim": 32, "num_key_value_heads": 4,
    })));
    for flags in [
        "--kv-dtype q8_0/q4_0",
        "--kv-dtype i8 --dtype bf16",
        "--model config.json",
        "--model config.json --latent --kv-dtype q8_0",
    ] {
        let report = folder.json(&format!("replay trace.csv --layers 2 {flags}"));
        assert!(number(&report["spot_checks"]) > 0.0, "{flags}");
    }
}

/// Requests of very different lengths, a tenth of a second apart.
fn timed_trace(requests: std::ops::Range<usize>) -> String {
    let row = |i: usize| {
        format!("{},{},{}\n", i * 100, 1 + i * i * 37 % (200 << (i % 4)), 1 + i * 7 % 23)
    };
    "timestamp_ms,isl,osl\n".to_owned() + &String::from_iter(requests.map(row))
}

#[test]
fn a_dense_set_of_few_buckets_beats_the_default_on_requests_that_it_has_not_seen() {
    let folder = Folder::with("trace.csv", timed_trace(0..60));
    folder.write("later.csv", timed_trace(60..120));
    let engine = "--dense --max-batch-tokens 512 --max-seqs 16 --max-total-tokens 2000";
    let fit = folder.json(&format!(
        "buckets --fit trace.csv {engine} --max-buckets 24 --out set.json --gaudi-out gaudi.txt"
    ));
    assert!(number(&fit["buckets"]) <= 24.0 && number(&fit["key_padding"]) < 1.0, "{fit}");
    assert!(number(&fit["held_out"]["cost"]) < number(&fit["held_out"]["default_cost"]), "{fit}");
    let replay = |rest: &str| folder.json(&format!("replay --dry-run {engine} {rest}"));
    assert_eq!(replay("trace.csv --buckets set.json")["cost"], fit["cost"]);
    let [fitted, usual] = ["later.csv --buckets set.json", "later.csv"].map(replay);
    assert!(number(&usual["buckets"]) > 48.0 && number(&fitted["cost"]) < number(&usual["cost"]));
    assert_eq!(folder.rows("buckets --file gaudi.txt").len(), 23);
}

#[test]
fn a_saved_set_is_priced_by_the_flags_and_its_padding_of_decodes_and_keys_is_shown() {
    let folder = Folder::with("trace.csv", trace(&[(100, 2)]));
    let limits = "--max-batch-tokens 128 --max-seqs 8 --max-total-tokens 1000";
    folder.json(&format!(
        "buckets --fit trace.csv --count 1 --decode-count 1 {limits} --out set.json"
    ));
    let replay = "replay trace.csv --dry-run --buckets set.json --prices 1,1,0";
    // One row of 128 and one decode of 8, each with room for 8,000 keys.
    assert_eq!(folder.json(replay)["cost"], 128.0 + 100.0 * 100.0 + 8.0 + 101.0);
    let dense = folder.json(&format!("{replay} --dense"));
    assert_eq!(dense["cost"], 128.0 + 128.0 * 8000.0 + 8.0 + 8000.0);
    assert_eq!(
        [&dense["decode_padding"], &dense["key_padding"]],
        [7.0, (16_000.0 - 201.0) / 201.0]
    );
    assert!(folder.run(replay).stderr.contains("priced anew"));
}

#[test]
fn arrival_times_decide_the_steps_and_prices_the_waits() {
    let folder = Folder::with("trace.csv", "arrival_time,isl,osl\n0,100,3\n10,100,3\n");
    folder.write("buckets.txt", "(1, 128, 0)\n(2, 128, 0)\n(2, 1, 2)");
    let replay =
        "replay trace.csv --dry-run --buckets buckets.txt --prices 1,0,0 --tokens-per-s 128";
    let waits = |report: &Value| {
        ["time_to_first_token_ms", "time_between_tokens_ms"]
            .map(|name| number(&report[name]["p99"]))
    };
    let apart = folder.json(replay);
    assert_eq!((number(&apart["steps"]), waits(&apart)), (6.0, [1000.0, 15.625]));
    // The second now comes half way through the first's prefill, and holds up its decode.
    assert_eq!(waits(&folder.json(&format!("{replay} --rate 20"))), [1515.625, 1015.625]);
    let backlog = folder.json(&format!("{replay} --rate inf"));
    assert!(backlog["steps"] == 3 && backlog["time_to_first_token_ms"].is_null());
}
