//! The suite catches planted faults, shrinks them, and saves cases that show them again.

use heedful::{DType, Error, Spec};
use heedful_conformance::{Case, Check, Failure, Report, Suite, Verdict};

use crate::faulty_device::{Fault, runtime};

/// The default suite must catch the fault, blame `feature`, and save a case that replays it.
fn caught(fault: Fault, feature: &str) -> Failure {
    let report = Suite::new().max_failures(1).run(&runtime(fault)).unwrap();
    assert!(!report.passed(), "{fault:?} was missed");
    assert_eq!(verdict(&report, feature), Verdict::Failed, "{report}");

    let failure = report.failures[0].clone();
    assert!(failure.case.sequences.len() <= 2, "it was not shrunk: {failure}");
    let saved = Case::from_reader(&failure.case.to_bytes().unwrap()[..]).unwrap();
    assert_eq!(saved.verify(&runtime(fault)), Err(Error::SelfCheck(failure.message.clone())));
    assert_eq!(saved.verify(&runtime(Fault::None)), Ok(()));
    failure
}

fn verdict(report: &Report, name: &str) -> Verdict {
    report.features.iter().find(|feature| feature.name == name).unwrap().verdict()
}

#[test]
fn a_short_run_meets_every_feature_and_passes_a_sound_device() {
    let report = Suite::new().cases(128).run(&runtime(Fault::None)).unwrap();
    assert_eq!(report.passes, 128, "{report}");
    assert!(report.features.iter().all(|feature| feature.verdict() == Verdict::Passed), "{report}");
}

#[test]
fn a_window_off_by_one_is_caught() {
    assert_eq!(caught(Fault::WindowOffByOne, "left window").case.mask.window_left, Some(1));
}

#[test]
fn dropped_causality_is_caught() {
    assert_eq!(caught(Fault::CausalityDropped, "causal").case.q.shape()[0], 2);
}

#[test]
fn a_sink_counted_per_split_is_caught() {
    assert_eq!(caught(Fault::SinkCountedPerSplit, "sinks").case.sequences[0].seq_len, 513);
}

#[test]
fn nan_leaking_from_a_last_page_is_caught() {
    assert!(caught(Fault::NanFromTheLastPage, "token-major pages").message.contains("is NaN"));
}

#[test]
fn the_wrong_kv_head_is_caught() {
    assert_eq!(caught(Fault::WrongKvHead, "f32").recipe.spec.kv_heads, 2);
}

#[test]
fn an_output_row_left_unwritten_is_caught() {
    assert_eq!(caught(Fault::RowLeftUnwritten, "prefill").case.q.shape()[0], 17);
}

#[test]
fn a_result_that_depends_on_batch_mates_is_caught() {
    let failure = caught(Fault::DependsOnBatchMates, "f32");
    assert!(matches!(failure.case.check, Some(Check::BatchMates | Check::Refill)), "{failure}");
}

#[test]
fn a_write_between_output_rows_is_caught() {
    let message = caught(Fault::WritesBetweenRows, "f32").message;
    assert!(message.contains("must be left alone"), "{message}");
}

#[test]
fn an_ignored_stride_is_caught() {
    assert!(!caught(Fault::IgnoresTheTokenStride, "f32").case.staging.is_empty());
}

#[test]
fn an_append_that_ignores_its_scale_is_caught() {
    assert!(caught(Fault::AppendIgnoresTheScale, "check: append").message.contains("is stored"));
}

#[test]
fn a_merge_that_drops_a_state_is_caught() {
    assert_eq!(caught(Fault::MergeDropsAState, "check: merge").case.q.shape()[0], 1);
}

#[test]
fn a_panic_in_a_device_is_a_failure_in_the_report() {
    let report = Suite::new().max_failures(1).run(&runtime(Fault::Panics)).unwrap();
    assert_eq!(report.failures[0].message, "the device panicked: a tile overflowed");
}

#[test]
fn a_refused_feature_is_unsupported_and_neither_passed_nor_failed() {
    let (device, plain) = (runtime(Fault::RefusesSoftcap), Spec::new(2, 1, 8, DType::F32));
    let suite = Suite::new().cases(8).cases_per_spec(4);
    let report = suite.clone().specs([plain, plain.with_softcap()]).run(&device).unwrap();
    assert!(report.passed());
    assert_eq!((report.passes, report.refusals["there is no tanh"]), (4, 4));
    assert_eq!(verdict(&report, "softcap"), Verdict::Unsupported);
    assert_eq!(verdict(&report, "sinks"), Verdict::NotDrawn);
    assert!(!suite.specs([plain.with_softcap()]).run(&device).unwrap().passed());
}
