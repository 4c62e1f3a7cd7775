//! Runs the commands of the manual's pages on the command, as they are written.

#![cfg(unix)]

use std::{fs, path::Path, process::Command};

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

const BENCHMARKING: &str = include_str!("../../docs/benchmarking.md");

fn run(page: &str) {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}"#;
    for (name, text) in [
        ("config.json", config),
        ("workloads.json", blocks(BENCHMARKING, "json")[0]),
        ("trace.csv", "timestamp,input_tokens,output_tokens\n0,300,9\n0.5,40,20\n0.6,700,3\n"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    // Benchmarks are cut short, since only their flags are tested here.
    let heedful = r#"heedful() {
        if [ "$1" = bench ]; then "$0" "$@" --seconds 0 --no-ceilings; else "$0" "$@"; fi
    }"#;
    let program = Path::new(env!("CARGO_BIN_EXE_heedful"));
    let lines = Vec::from_iter(blocks(page, "sh").into_iter().flat_map(str::lines));
    assert!(!lines.is_empty());
    for line in lines {
        let mut shell = Command::new("sh");
        shell.current_dir(&folder).args(["-c", &format!("{heedful}\n{line}")]).arg(program);
        let ran = shell.output().unwrap();
        assert!(ran.status.success(), "{line}: {}", String::from_utf8_lossy(&ran.stderr));
    }
}

#[test]
fn the_page_on_benchmarking_runs() {
    run(BENCHMARKING);
}

#[test]
fn the_page_on_buckets_runs() {
    run(include_str!("../../docs/buckets.md"));
}

#[cfg(feature = "cuda")]
#[test]
fn the_page_on_the_command_runs() {
    run(include_str!("../../docs/cli.md"));
}
