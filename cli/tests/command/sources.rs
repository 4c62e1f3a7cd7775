//! `heedful sources`, for an architecture, which needs no GPU.

use std::{collections::HashSet, path::Path};

use serde_json::json;

use crate::folder::Folder;

const SOURCES: &str = "sources w.json --out-dir out";

/// Two workloads whose names are alike, and are no names for files.
fn two_workloads() -> Folder {
    let workload = |name| {
        json!({"name": name, "q_heads": 8, "kv_heads": 2, "head_dim": 64, "dtype": "f16",
               "causal": true, "page_size": 16, "seqs": [[300, 300], [1, 900]]})
    };
    Folder::with("w.json", json!([workload("../a"), workload("..?A")]))
}

#[test]
fn each_program_gets_a_whole_file_of_its_own_in_the_folder() {
    let folder = two_workloads();
    let (mut files, mut roles) = (HashSet::new(), HashSet::new());
    for line in folder.rows(&format!("{SOURCES} --device cuda --arch sm_90")) {
        let [file, role] = ["file", "role"].map(|name| line[name].as_str().unwrap().to_owned());
        assert_eq!(Path::new(&file).parent(), Some(Path::new("out")));
        let text = folder.read(&file);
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
    let folder = two_workloads();
    let lines = folder.rows(&format!("{SOURCES} --device wgpu --arch rdna3"));
    let mut texts = lines.iter().map(|line| folder.read(line["file"].as_str().unwrap()));
    assert!(texts.any(|text| text.contains("coop_mat16x16")));
}

#[test]
fn a_device_or_architecture_with_no_sources_is_refused_and_nothing_is_written() {
    let folder = two_workloads();
    for (flags, cause) in [
        ("--device cpu", "give --device cuda or wgpu"),
        #[cfg(feature = "wgpu")]
        ("--device wgpu --arch sm_90", "wgpu knows only rdna3"),
        ("--device cuda --arch rdna3", "for cuda must be such as sm_90"),
        ("--device cuda --arch sm_20", "the architecture is sm_20"),
    ] {
        folder.assert_refused(&format!("{SOURCES} {flags}"), cause);
    }
    assert!(!folder.path("out").exists());
}

#[test]
fn linear_workloads_have_programs_too() {
    let folder = Folder::with("w.json", include_str!("../../../benches/workloads/linear.json"));
    let lines = folder.rows(&format!("{SOURCES} --device cuda --arch sm_90"));
    for name in ["delta-prompt", "conv-decode"] {
        let line = lines.iter().find(|line| line["workload"] == name).unwrap();
        assert!(folder.read(line["file"].as_str().unwrap()).contains("__global__"));
    }
}
