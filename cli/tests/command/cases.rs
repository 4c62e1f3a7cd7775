//! `heedful run` and `heedful verify`, as a user calls them.

use std::fs;

use heedful::{DType, Mask, Spec};
use heedful_conformance::{Case, Check, Staging};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::folder::{Folder, Ran};

fn statuses(ran: &Ran) -> Vec<Value> {
    ran.rows().iter().map(|row| row["status"].clone()).collect()
}

fn bare_case() -> Case {
    let spec = Spec::new(4, 2, 8, DType::F16).with_v_head_dim(6).paged(4);
    Case::random(spec, Mask::causal(), &[(2, 9), (1, 3)], 0).unwrap()
}

fn good_case() -> Case {
    bare_case().with_reference().unwrap()
}

fn wrong_case() -> Case {
    let mut case = good_case();
    case.expected_out.as_mut().unwrap()[31] += 1.0;
    case
}

fn folder_of(cases: &[(&str, Case)]) -> Folder {
    let folder = Folder::new();
    for (name, case) in cases {
        let path = folder.path(name).with_extension("safetensors");
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        case.write(path).unwrap();
    }
    folder
}

#[test]
fn run_searches_folders_and_tells_passed_from_merely_ran() {
    let folder = folder_of(&[("a", good_case()), ("deeper/b", bare_case())]);
    folder.write("notes.txt", "not a case");
    let run = folder.run("run . --json");
    assert_eq!((run.code, statuses(&run)), (0, vec!["passed".into(), "ran".into()]));
    assert!(folder.run("run a.safetensors").stdout.contains("passed"));
}

#[test]
fn a_wrong_result_exits_1_names_the_element_and_does_not_stop_the_run() {
    let folder = folder_of(&[("a", wrong_case()), ("b", good_case())]);
    let run = folder.run("run . --json");
    assert_eq!((run.code, statuses(&run)), (1, vec!["failed".into(), "passed".into()]));
    assert!(run.stderr.contains("a.safetensors: out[1, 1, 1] is"), "{}", run.stderr);
}

#[test]
fn a_bad_file_exits_2_is_named_and_gets_no_results() {
    let folder = folder_of(&[("good", good_case())]);
    folder.write("bad.safetensors", "hello, world");
    fs::create_dir(folder.path("empty")).unwrap();
    for bad in ["bad.safetensors", "missing.safetensors", "empty"] {
        let run = folder.run(&format!("run {bad} good.safetensors --out-dir out --json"));
        assert_eq!((run.code, statuses(&run)), (2, vec!["invalid".into(), "passed".into()]));
        assert!(run.stderr.contains(&format!("error: {bad}: ")), "{}", run.stderr);
        assert_eq!(fs::read_dir(folder.path("out")).unwrap().count(), 1);
    }
}

#[test]
fn out_dir_is_created_and_gets_out_and_lse_even_of_a_wrong_result() {
    let folder = folder_of(&[("a", wrong_case())]);
    // The second run must not take the first one's results for cases.
    for _ in 0..2 {
        assert_eq!(folder.run("run . --out-dir new/out").code, 1);
    }
    let bytes = fs::read(folder.path("new/out/a.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let (out, lse) = (file.tensor("out").unwrap(), file.tensor("lse").unwrap());
    assert_eq!((out.dtype(), out.shape()), (Dtype::F16, &[3, 4, 6][..]));
    assert_eq!((lse.dtype(), lse.shape()), (Dtype::F32, &[3, 4][..]));
    assert!(good_case().spot_check(&DType::F16.decode_all(out.data()), 12).unwrap().passed());
}

#[test]
fn results_never_replace_an_input_or_each_other() {
    let folder = folder_of(&[("x/a", good_case()), ("y/a", good_case())]);
    let input = || fs::read(folder.path("y/a.safetensors")).unwrap();
    let before = input();
    for args in ["run y --out-dir x/../y", "run x y --out-dir y", "run x y --out-dir out"] {
        let run = folder.run(args);
        assert_eq!(run.code, 2);
        assert!(run.stderr.contains("would replace"), "{}", run.stderr);
        assert_eq!(input(), before);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error_of_its_own_and_changes_no_verdict() {
    let folder = folder_of(&[("a", good_case()), ("b", wrong_case())]);
    fs::create_dir(folder.path("out")).unwrap();
    for (name, code, status) in [("a", 2, "passed"), ("b", 1, "failed")] {
        // With this limit on a file's size, every write fails as it would on a full disk.
        let script = format!(
            "trap '' XFSZ; ulimit -f 0; exec \"$0\" run {name}.safetensors --out-dir out --json"
        );
        let run = folder.shell(&script);
        assert_eq!((run.code, statuses(&run)), (code, vec![status.into()]));
        assert!(run.stderr.contains("the results were not saved"), "{}", run.stderr);
        assert!(run.rows()[0]["save_error"].is_string());
        assert_eq!(fs::read_dir(folder.path("out")).unwrap().count(), 0);
    }
}

#[test]
fn run_makes_the_check_that_a_saved_case_asks_for() {
    let mut case = good_case();
    case.staging = [Staging::PaddedLeft, Staging::Misaligned].into();
    case.check = Some(Check::Append);
    // Within the usual tolerance, but not exact.
    let mut inexact = good_case();
    inexact.expected_lse.as_mut().unwrap()[0] += 1e-3;
    inexact.check = Some(Check::Exact);
    let run = folder_of(&[("a", case), ("b", inexact)]).run("run . --json");
    assert_eq!(statuses(&run), ["passed", "failed"]);
    assert!(run.stderr.contains("the exact check fails"), "{}", run.stderr);
}

#[test]
fn a_missing_device_exits_3() {
    let folder = folder_of(&[("a", good_case())]);
    assert_eq!(folder.run("run . --device cpu:1").code, 3);
    assert_eq!(folder.run("verify --device cpu:1").code, 3);
}

#[test]
fn verify_reports_each_feature_follows_its_seed_and_saves_nothing_on_a_pass() {
    let folder = Folder::new();
    let verify = |seed| folder.run(&format!("verify --cases 12 --seed {seed} --json"));
    let (run, rows) = (verify(1), verify(1).rows());
    assert_eq!((run.code, run.rows()), (0, rows.clone()));
    let (summary, features) = rows.split_last().unwrap();
    assert_eq!((&summary["passed"], &summary["failed"]), (&12.into(), &0.into()));
    assert!(features.iter().any(|row| row["feature"] == "causal" && row["verdict"] == "passed"));
    assert!(!verify(2).rows().starts_with(features));
    assert_eq!(fs::read_dir(folder.path(".")).unwrap().count(), 0);

    assert!(folder.run("verify --cases 2").stdout.contains("2 passed, 0 failed"));
    assert_eq!(folder.run("verify --cases 0").code, 2);
}

#[test]
fn strict_requires_every_claimed_feature_unless_the_run_is_narrowed() {
    let folder = Folder::new();
    let verify = |args| folder.run(&format!("verify --strict --cases 2 {args}"));
    let short = verify("--seed 0");
    assert_eq!(short.code, 3);
    assert!(short.stdout.contains("claimed, but no case has passed: softcap"), "{}", short.stdout);

    let narrowed = verify("--only sinks --waive same-bits --json");
    let summary = narrowed.rows().pop().unwrap();
    assert_eq!((narrowed.code, &summary["conforms"]), (0, &true.into()));
    assert_eq!(summary["waived"][0], "same bits");
    assert_eq!(verify("--waive everything").code, 2);
}

#[test]
fn saved_cases_pass_when_they_are_run() {
    let folder = Folder::new();
    assert_eq!(folder.run("verify --cases 8 --waive real-sizes --save-cases new/cases").code, 0);
    assert_eq!(statuses(&folder.run("run new --json")), ["passed"; 8]);
    // The eighth case of a run is linear, but a kernel of softmax could not read it.
    Case::read(folder.path("new/cases/seed0-case7.safetensors")).unwrap();
}

#[test]
fn a_case_of_the_delta_rule_gives_its_out_and_its_state() {
    let folder = Folder::new();
    assert_eq!(folder.run("verify --cases 1 --only delta-rule --save-cases cases").code, 0);
    let rows = folder.rows("run cases --out-dir results");
    assert!(rows[0]["state_share_of_tolerance"].as_f64().unwrap() < 1.0, "{rows:?}");
    let bytes = fs::read(folder.path("results/seed0-case0.safetensors")).unwrap();
    let results = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(results.tensor("out").unwrap().shape()[1..], [4, 16]);
    assert_eq!(results.tensor("state").unwrap().shape()[1..], [4, 32, 16]);
}

#[test]
fn verify_can_keep_to_a_models_layers() {
    let folder = Folder::new();
    let config = r#"{"model_type": "gemma2", "head_dim": 16, "sliding_window": 40}"#;
    folder.write("config.json", config);
    let run = folder.run("verify --model . --cases 4 --strict --json");
    let rows = run.rows();
    assert_eq!((run.code, &rows[rows.len() - 1]["model_layers_passed"]), (0, &2.into()));
    assert!(rows.iter().any(|row| row["feature"] == "softcap" && row["passed"] == 4), "{rows:?}");
}
