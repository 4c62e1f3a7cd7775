//! `heedful bench`, `heedful tune` and `--tuning`, as a user calls them.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::folder::{Folder, Ran};

/// Stated ceilings keep the tests quick, and their fractions known.
const QUICK: &str = "bench w.json --seconds 0 --ceilings 100,10";

/// A folder with two small workloads in `w.json`.
fn two_workloads() -> Folder {
    let workloads = json!([
        {"name": "prompt", "q_heads": 4, "kv_heads": 2, "head_dim": 16, "dtype": "f32",
         "causal": true, "seqs": [[40, 40]]},
        {"name": "a <step>", "q_heads": 4, "kv_heads": 1, "head_dim": 32, "dtype": "f16",
         "kv_dtype": "f8e4m3", "causal": true, "page_size": 16, "layers": 2,
         "seqs": [[1, 100], [1, 7]]},
    ]);
    Folder::with("w.json", workloads)
}

#[test]
fn rates_follow_from_the_time_and_the_visible_work() {
    let lines = two_workloads().rows(QUICK);
    let work = [
        (820.0 * 4.0 * 4.0 * 16.0, 40.0 * 12.0 * 16.0 * 4.0),
        (107.0 * 512.0, 1024.0 + 107.0 * 64.0),
    ];
    assert_eq!(lines.len(), 2);
    for (line, (operations, bytes)) in lines.iter().zip(work) {
        let [ms, gflops, gbytes, fraction] =
            ["median_ms", "gflops", "gbytes_per_s", "fraction_of_limit"]
                .map(|field| line[field].as_f64().unwrap());
        let near = |a: f64, b: f64| (a / b - 1.0).abs() < 1e-9;
        assert!(near(gflops * ms * 1e6, operations) && near(gbytes * ms * 1e6, bytes), "{line}");
        assert!(near(fraction, f64::max(gflops / 100.0, gbytes / 10.0)), "{line}");
    }
}

#[test]
fn a_built_in_workload_is_set_against_measured_ceilings() {
    let lines = two_workloads().rows("bench --only decode-short --seconds 0 --threads 1");
    let [line] = lines.as_slice() else { panic!("{lines:?}") };
    assert_eq!((&line["name"], &line["emulated"]), (&json!("decode-short"), &json!(false)));
    for field in ["fraction_of_limit", "limit_gflops", "limit_gbytes_per_s"] {
        assert!(line[field].as_f64().unwrap() > 0.0, "{line}");
    }
}

#[test]
fn the_table_and_the_picture_show_every_workload() {
    let folder = two_workloads();
    let table = folder.run(&format!("{QUICK} --plot roof.svg")).stdout;
    for text in ["100 GFLOP/s, 10.0 GB/s", "of ceiling", "max error", "prompt", "a <step>"] {
        assert!(table.contains(text), "{table}");
    }
    let svg = folder.read("roof.svg");
    for text in ["<svg", "10 GB/s, 100 GFLOP/s", "prompt", "a &lt;step&gt;"] {
        assert!(svg.contains(text), "{text}");
    }
}

#[test]
fn a_saved_run_serves_as_a_baseline() {
    let folder = two_workloads();
    let mut saved = folder.rows(&format!("{QUICK} --only prompt")).remove(0);
    (saved["median_ms"], saved["machine"]) = (json!(1e9), json!("an abacus"));
    folder.write("before.json", saved);

    let command = format!("{QUICK} --baseline before.json");
    let lines = folder.rows(&command);
    assert_eq!([&lines[0]["verdict"], &lines[1]["verdict"]], ["faster", "new"]);
    assert!(folder.run(&command).stderr.contains("the baseline was measured on an abacus"));
}

#[test]
fn bad_input_is_refused_by_name_before_anything_is_timed() {
    let folder = two_workloads();
    folder.write("huge.json", folder.read("w.json").replace("[1,100]", "[1,99999999999]"));
    folder.write("twice.json", folder.read("w.json").replace("a <step>", "prompt"));
    folder.write("cut.json", "[\n{");
    for (arguments, reason) in [
        ("bench huge.json", r#"huge.json: workload "a <step>": seqs[0][1]"#),
        ("bench twice.json", r#"twice.json: two workloads have the name "prompt""#),
        ("bench cut.json", "line 2"),
        ("bench absent.json", "absent.json"),
        ("bench w.json --only promt", "must be one of prompt, a <step>"),
        ("bench w.json --plot absent/roof.svg", "absent/roof.svg"),
        ("bench w.json --baseline w.json", "w.json: missing field `median_ms`"),
        ("bench w.json --seconds nan", "--seconds"),
        ("bench w.json --ceilings 100", "--ceilings"),
        ("bench w.json --csv --json", "give one"),
        ("bench w.json --keys 4", "cannot be used with"),
        ("bench w.json --fail-if-slower", "--baseline"),
        ("bench w.json --device cuda --simd portable", "--simd is for cpu"),
        ("verify --device wgpu --products f32", "--products is for cpu"),
        ("verify --threads 1,2", "only bench"),
        ("bench --keys 4,0", "at least 1"),
        ("bench --keys 4 --new-tokens 5", "more new tokens than keys"),
        ("bench --batch-size 99999999999", "the batch size is 99999999999"),
        ("bench --head-dim 40 --kv-dtype q4_0", "head_dim is 40"),
        ("bench --kv-dtype q3_k", "q8_0, q4_0"),
        ("bench --latent", "--latent is for models with latent attention"),
        ("bench w.json --tuning w.json", "w.json"),
        ("tune --model absent.json", "absent.json"),
        ("tune --out absent/tuning.json", "absent/tuning.json"),
    ] {
        folder.assert_refused(arguments, reason);
    }
}

#[test]
fn a_tuning_is_used_on_its_own_device_and_set_aside_on_another() {
    let folder = two_workloads();
    let config = json!({"model_type": "llama", "hidden_size": 256, "num_attention_heads": 8});
    folder.write("config.json", config);
    let choices = folder.rows("tune --model config.json --out tuning.json --simd portable");
    assert_eq!([&choices[0]["role"], &choices[1]["role"]], ["prefill", "decode"]);
    let mut file: Value = serde_json::from_str(&folder.read("tuning.json")).unwrap();
    assert_eq!(file["entries"][0]["prefill"], choices[0]["chosen"]);
    assert_eq!(file["entries"][0]["spec"]["head_dim"], 32);

    let command = format!("{QUICK} --simd portable --tuning tuning.json");
    let matching = folder.run(&command);
    assert_eq!((matching.code, matching.stderr.as_str()), (0, ""));

    file["device"] = json!("an abacus");
    folder.write("tuning.json", file);
    let Ran { code, stderr, .. } = folder.run(&command);
    assert_eq!(code, 0);
    assert!(stderr.contains("set aside") && stderr.contains("an abacus"), "{stderr}");
}

#[test]
fn released_baselines_still_match_their_workloads() {
    let folder = two_workloads();
    let sample = |name| std::fs::read_to_string(format!("tests/released/{name}")).unwrap();
    for release in ["0.1", "0.2"] {
        let baseline = &sample(format!("baseline-{release}.jsonl"));
        folder.write("w.json", sample(format!("workloads-{release}.json")));
        folder.write("before.json", baseline);
        let lines = folder.rows(&format!("{QUICK} --baseline before.json"));
        assert_eq!(lines.len(), baseline.lines().count());
        for saved in baseline.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            let line = lines.iter().find(|line| line["name"] == saved["name"]).unwrap();
            assert_eq!(line["baseline_ms"], saved["median_ms"], "{line}");
            assert!(saved.as_object().unwrap().keys().all(|field| line.get(field).is_some()));
        }
    }
}

#[test]
fn a_regression_fails_the_command_only_if_asked_and_only_for_the_same_workload() {
    let folder = two_workloads();
    let mut saved = folder.rows(&format!("{QUICK} --only prompt")).remove(0);
    (saved["median_ms"], saved["spread"]) = (json!(1e-9), json!(0));
    folder.write("before.json", &saved);
    let command = format!("{QUICK} --only prompt --baseline before.json");
    assert_eq!(folder.rows(&command)[0]["verdict"], "slower");
    let gate = format!("{command} --fail-if-slower");
    let Ran { code, stdout, stderr } = folder.run(&gate);
    assert!(code == 1 && stdout.contains("slower") && stderr.contains("\"prompt\" is slower"));

    saved["spread"] = json!(1e30);
    folder.write("before.json", &saved);
    assert_eq!(folder.run(&gate).code, 1);

    saved["median_ms"] = json!(1e9);
    folder.write("before.json", &saved);
    assert_eq!(folder.run(&gate).code, 0);
    folder.replace("w.json", "\"causal\"", "\"softcap\":30,\"causal\"");
    let Ran { code, stderr, .. } = folder.run(&gate);
    assert!(code == 1 && stderr.contains("the baseline has no run of this"), "{stderr}");
}

#[test]
fn a_compute_share_over_100_percent_is_doubted() {
    let Ran { stderr, .. } = two_workloads().run("bench w.json --seconds 0 --ceilings 0.001,1e9");
    assert!(stderr.contains("% of the compute ceiling"), "{stderr}");
}

#[test]
fn a_workload_is_timed_with_the_one_that_it_is_beside() {
    let folder = two_workloads();
    let paired = "\"beside\":\"prompt\",\"at_least\":1e9,\"layers\"";
    folder.replace("w.json", "\"layers\"", paired);
    folder.replace("w.json", "a <step>", "step");
    let lines = folder.rows(&format!("{QUICK} --only step"));
    let [first, second] = lines.as_slice() else { panic!("{lines:?}") };
    assert_eq!([&first["ratio"], &second["beside"]], [&Value::Null, &json!("prompt")]);
    assert!(second["ratio"].as_f64().unwrap() > 0.0 && first["samples"] == second["samples"]);
    assert!(folder.run(QUICK).stdout.contains("x, missed"));
}

#[test]
fn a_sweep_times_every_kind_of_layer_at_every_point() {
    let folder = two_workloads();
    let config = json!({
        "model_type": "gemma2", "num_hidden_layers": 4, "sliding_window": 32, "head_dim": 16,
        "num_attention_heads": 2, "num_key_value_heads": 1,
    });
    folder.write("config.json", config);
    let sweep =
        "bench --model config.json --new-tokens 1,16 --keys 8,64,128 --seconds 0 --no-ceilings";
    let table = folder.run(&format!("{sweep} --csv --plot sweep.svg")).stdout;
    let columns = ["kind", "new_tokens", "keys", "head_dim", "softcap", "layers", "median_ms"];
    let mut rows = Vec::new();
    for row in csv::Reader::from_reader(table.as_bytes()).deserialize::<HashMap<String, String>>() {
        let row = row.unwrap();
        let [shape @ .., ms] = columns.map(|name| row[name].as_str());
        assert!(ms.parse::<f64>().unwrap() > 0.0);
        rows.push(shape.join(" "));
    }
    let points = ["1 8", "1 64", "1 128", "16 64", "16 128"];
    let expected =
        ["window 32", "full"].map(|kind| points.map(|at| format!("{kind} {at} 16 50.0 2")));
    assert_eq!(rows, expected.concat());
    let svg = folder.read("sweep.svg");
    assert!(svg.contains("keys in a sequence") && svg.contains("window 32, batch 1, 16 new"));
}

#[test]
fn a_name_in_a_csv_stays_text_in_a_spreadsheet() {
    let folder = two_workloads();
    folder.replace("w.json", "prompt", "=1+1;=2");
    folder.replace("w.json", "a <step>", "1-2");
    let table = folder.run(&format!("{QUICK} --csv")).stdout;
    let names = Vec::from_iter(table.lines().map(|line| line.split(',').next().unwrap()));
    assert_eq!(names, ["name", "\"'=1+1;=2\"", "'1-2"]);
}

#[cfg(target_os = "linux")]
#[test]
fn huge_pages_can_be_turned_off() {
    let lines = two_workloads().rows(&format!("{QUICK} --no-huge-pages"));
    assert_eq!(lines[0]["huge_pages"], false);
}

#[test]
fn threads_and_page_sizes_are_swept_and_each_row_says_how_it_was_made() {
    let folder = two_workloads();
    let config = json!({"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2});
    folder.write("tiny.json", config);
    let sweep = "bench --model tiny.json --keys 40 --threads 1,2 --page-size 0,8 --plot a.svg";
    let lines = folder.rows(&format!("{sweep} --seconds 0 --no-ceilings"));
    let points = lines.iter().map(|line| json!([line["threads"], line["page_size"]]));
    assert_eq!(Value::from_iter(points), json!([[1, null], [1, 8], [2, null], [2, 8]]));
    let made = json!([lines[0]["version"], lines[0]["products"], lines[0]["tuned"]]);
    assert_eq!(made, json!([env!("CARGO_PKG_VERSION"), "f32", false]));
    assert!(lines[0]["date"].as_str().unwrap().ends_with('Z'));
    let svg = folder.read("a.svg");
    assert!(svg.contains("tiny (llama) in f32") && svg.contains("10th to 90th percentile"));

    let lines = folder.rows(&format!("{QUICK} --only prompt --threads 2,1"));
    assert_eq!([&lines[0]["name"], &lines[1]["name"]], ["prompt, threads 1", "prompt, threads 2"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_step_beyond_a_limit_on_memory_is_an_error_and_no_abort() {
    let folder = two_workloads();
    let sizes = r#""name": "w", "q_heads": 1, "kv_heads": 1, "head_dim": 1, "dtype": "f16""#;
    for fields in [
        r#""page_size": 1, "window_left": 3, "seqs": [[1, 16000000], [1, 16000000], [1, 16000000]]"#,
        r#""bias": {"block": 4}, "seqs": [[12000, 12000]]"#,
    ] {
        folder.write("w.json", format!("[{{{sizes}, {fields}}}]"));
        let ran = folder.shell(&format!("ulimit -v 600000; exec \"$0\" {QUICK} --threads 1"));
        assert_eq!(ran.code, 2, "{}", ran.stderr);
    }
}

#[test]
fn workloads_are_described_in_full_and_saved_as_cases_that_run() {
    let folder = two_workloads();
    let described = folder.rows("bench w.json --dry-run --device cuda:9");
    assert_eq!(
        [&described[0]["kv_dtype"], &described[1]["seqs"]],
        [&json!("f32"), &json!([[1, 100], [1, 7]])]
    );
    assert_eq!(
        folder.rows("bench w.json --save-cases cases")[1]["case"],
        "cases/a--step-.safetensors"
    );
    assert_eq!(folder.rows("run cases").len(), 2);
    assert_eq!(folder.json("bench w.json --dry-run --only prompt --threads 1,2")["name"], "prompt");
}
