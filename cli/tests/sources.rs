//! `heedful sources`, for an architecture, which needs no GPU.

#![cfg(feature = "cuda")]

use std::{
    collections::HashSet,
    fs,
    path::Path,
    process::{Command, Output},
};

use serde_json::{Value, json};

/// Runs in a folder with two workloads whose names are alike, and are no names for files.
fn sources(folder: &Path, flags: &str) -> Output {
    let workload = |name| {
        json!({"name": name, "q_heads": 8, "kv_heads": 2, "head_dim": 64, "dtype": "f16",
               "causal": true, "page_size": 16, "seqs": [[300, 300], [1, 900]]})
    };
    fs::write(folder.join("w.json"), json!([workload("../a"), workload("..?A")]).to_string())
        .unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_heedful"));
    let arguments = format!("sources w.json --out-dir out --json {flags}");
    command.current_dir(folder).args(arguments.split(' ')).output().unwrap()
}

#[test]
fn each_program_gets_a_whole_file_of_its_own_in_the_folder() {
    let folder = tempfile::tempdir().unwrap();
    let output = sources(folder.path(), "--device cuda --arch sm_90");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let (mut files, mut roles) = (HashSet::new(), HashSet::new());
    for line in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>() {
        let line = line.unwrap();
        let [file, role] = ["file", "role"].map(|name| line[name].as_str().unwrap().to_owned());
        assert_eq!(Path::new(&file).parent(), Some(Path::new("out")));
        let text = fs::read_to_string(folder.path().join(&file)).unwrap();
        assert!(text.contains("__global__") && !text.contains("#include \""), "{file}");
        assert!(files.insert(file));
        roles.insert(role);
    }
    // One program appends both K and V.
    let expected = ["prefill", "decode", "reduce", "merge", "append_keys"];
    assert_eq!(roles, expected.map(String::from).into());
}

#[test]
#[cfg(feature = "wgpu")]
fn rdna3_gets_its_matrices_with_no_adapter() {
    let folder = tempfile::tempdir().unwrap();
    let output = sources(folder.path(), "--device wgpu --arch rdna3");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let files = fs::read_dir(folder.path().join("out")).unwrap();
    let mut texts = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    assert!(texts.any(|text| text.contains("coop_mat16x16")));
}

#[test]
fn a_device_or_architecture_with_no_sources_is_refused_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, cause) in [
        ("--device cpu", "give --device cuda or wgpu"),
        #[cfg(feature = "wgpu")]
        ("--device wgpu --arch sm_90", "wgpu knows only rdna3"),
        ("--device cuda --arch rdna3", "for cuda must be such as sm_90"),
        ("--device cuda --arch sm_20", "the architecture is sm_20"),
    ] {
        let output = sources(folder.path(), flags);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(cause), "{flags}: {message}");
    }
    assert!(!folder.path().join("out").exists());
}
