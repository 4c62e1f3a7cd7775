//! Runs the commands of the manual's pages on the command, as they are written.

use crate::folder::Folder;

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

const BENCHMARKING: &str = include_str!("../../../docs/benchmarking.md");

fn run(page: &str) {
    let folder = Folder::new();
    let config = r#"{"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}"#;
    for (name, text) in [
        ("config.json", config),
        ("workloads.json", blocks(BENCHMARKING, "json")[0]),
        ("trace.csv", "timestamp,input_tokens,output_tokens\n0,300,9\n0.5,40,20\n0.6,700,3\n"),
    ] {
        folder.write(name, text);
    }
    // Benchmarks are cut short, since only their flags are tested here.
    let heedful = r#"heedful() {
        if [ "$1" = bench ]; then "$0" "$@" --seconds 0 --no-ceilings; else "$0" "$@"; fi
    }"#;
    let lines = Vec::from_iter(blocks(page, "sh").into_iter().flat_map(str::lines));
    assert!(!lines.is_empty());
    for line in lines {
        let ran = folder.shell(&format!("{heedful}\n{line}"));
        assert_eq!(ran.code, 0, "{line}: {}", ran.stderr);
    }
}

#[test]
fn the_page_on_benchmarking_runs() {
    run(BENCHMARKING);
}

#[test]
fn the_page_on_buckets_runs() {
    run(include_str!("../../../docs/buckets.md"));
}

#[cfg(feature = "cuda")]
#[test]
fn the_page_on_the_command_runs() {
    run(include_str!("../../../docs/cli.md"));
}
