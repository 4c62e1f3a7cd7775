//! The suite catches planted faults, shrinks them, and saves cases that show them again.

use std::sync::LazyLock;

use heedful::Error;
use heedful_conformance::{AnyCase, Case, Check, Report, Row, Suite, Verdict};

use crate::faulty_device::{Fault, baseline, runtime};

/// A failure whose case is of softmax attention.
struct Failure {
    case: Case,
    message: String,
    printed: String,
}

static ON_A_SOUND_DEVICE: LazyLock<Report> =
    LazyLock::new(|| Suite::new().run(&runtime(Fault::None)).unwrap());

/// The default suite must catch the fault in a port that lists no features, and blame `feature`.
fn caught(fault: Fault, feature: &str) -> Failure {
    let report = Suite::new().max_failures(1).run(&baseline(fault)).unwrap();
    let failure = replayed(fault, &report);
    assert_eq!(verdict(&report, feature), Verdict::Failed, "{report}");
    assert!(failure.case.sequences.len() <= 2, "it was not shrunk: {}", failure.printed);
    failure
}

/// The default suite must catch the fault. To save time, only its cases that have `row` are run.
fn caught_among(fault: Fault, row: &str) -> Failure {
    let suite = Suite::new().only(row).cases(feature(&ON_A_SOUND_DEVICE, row).passed);
    replayed(fault, &suite.max_failures(1).run(&runtime(fault)).unwrap())
}

/// The report's failure, whose saved case must show the fault again, and only with the fault.
fn replayed(fault: Fault, report: &Report) -> Failure {
    let Some(failure) = report.failures.first() else { panic!("{fault:?} was missed") };
    let saved = Case::from_reader(&failure.case.to_bytes().unwrap()[..]).unwrap();
    assert_eq!(saved.verify(&runtime(fault)), Err(Error::SelfCheck(failure.message.clone())));
    assert_eq!(saved.verify(&runtime(Fault::None)), Ok(()));
    let AnyCase::Attention(case) = failure.case.clone() else { panic!("{failure}") };
    Failure { case, message: failure.message.clone(), printed: failure.to_string() }
}

fn feature<'a>(report: &'a Report, name: &str) -> &'a Row {
    report.features.iter().find(|feature| feature.name == name).unwrap()
}

pub fn verdict(report: &Report, name: &str) -> Verdict {
    feature(report, name).verdict()
}

#[test]
fn the_default_suite_meets_every_feature_and_passes_a_sound_device() {
    let report = &*ON_A_SOUND_DEVICE;
    assert!(report.conforms() && report.passes == 400, "{report}");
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
    assert_eq!(caught(Fault::WrongKvHead, "f32").case.spec().unwrap().kv_heads, 2);
}

#[test]
fn an_output_row_left_unwritten_is_caught() {
    assert_eq!(caught(Fault::RowLeftUnwritten, "prefill").case.q.shape()[0], 17);
}

#[test]
fn a_result_that_depends_on_batch_mates_is_caught() {
    let failure = caught(Fault::DependsOnBatchMates, "f32");
    assert!(
        matches!(failure.case.check, Some(Check::BatchMates | Check::Refill)),
        "{}",
        failure.printed
    );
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
fn state_kept_from_the_first_layer_is_caught() {
    for fault in [
        Fault::KeepsTheFirstLayersK,
        Fault::KeepsTheFirstLayersScale,
        Fault::KeepsTheFirstLayersSinks,
    ] {
        let message = caught(fault, "check: layers").message;
        assert!(message.contains("in layer 1 of one plan"), "{message}");
    }
}

#[test]
fn limits_on_heads_that_real_models_pass_are_caught() {
    assert!(
        caught_among(Fault::HoldsFourKvHeads, "8 KV heads or more").case.spec().unwrap().kv_heads
            > 4
    );
    caught_among(Fault::ScalesAHeadOf256As128, "head size 256");
}

#[test]
fn limits_on_a_batch_that_real_engines_pass_are_caught() {
    let failure = caught_among(Fault::Holds64Sequences, "dozens of sequences");
    assert!(failure.printed.contains("more, heads"), "{}", failure.printed);
    caught_among(Fault::Holds4096Tokens, "thousands of tokens");
}

#[test]
#[cfg(target_pointer_width = "64")]
fn offsets_in_32_bits_are_caught_on_request() {
    let suite = Suite::new().large_offsets().cases(7).max_failures(1);
    let report = suite.run(&runtime(Fault::OffsetsIn32Bits)).unwrap();
    replayed(Fault::OffsetsIn32Bits, &report);
    assert_eq!(verdict(&report, "staging: far-pages"), Verdict::Failed);
}

#[test]
fn bits_that_change_with_a_shared_prefix_are_caught() {
    let failure = caught_among(Fault::SharedPrefixChangesBits, "long shared prefixes");
    assert_eq!(failure.case.check, Some(Check::BatchMates));
}

#[test]
fn a_weight_of_zero_on_a_hidden_infinity_is_caught() {
    let message = caught_among(Fault::HiddenValuesAreWeighed, "check: hidden-keys").message;
    assert!(message.contains("a key that this row does not see"), "{message}");
}

#[test]
fn an_append_that_turns_nan_into_a_number_is_caught() {
    assert!(caught_among(Fault::BlockLosesANan, "q4_0").message.contains("holds a NaN"));
    assert!(caught_among(Fault::I8LosesANan, "i8").message.contains("should be NaN"));
}

#[test]
fn bits_that_change_with_the_cut_are_caught() {
    for fault in [Fault::InvariantDecodeChangesBits, Fault::InvariantBitsFollowTheStoredIndex] {
        caught_among(fault, "check: cuts");
    }
}

#[test]
fn the_wrong_scale_and_nan_from_an_unused_one_are_caught() {
    caught_among(Fault::ScalesOfTheFirstHead, "scale tensors");
    assert!(caught_among(Fault::NanFromAnUnusedScale, "scale tensors").message.contains("is NaN"));
}

#[test]
fn an_append_that_differs_from_ggml_in_a_tie_is_caught() {
    assert!(caught_among(Fault::Q8AppendMissesTies, "q8_0").message.contains("q8_0 block"));
}

/// Tests that ask only that each fault be caught among the cases of a row.
macro_rules! caught_among {
    ($($test:ident: $($fault:ident in $row:literal),+;)+) => {$(
        #[test]
        fn $test() {
            $(caught_among(Fault::$fault, $row);)+
        }
    )+};
}

caught_among! {
    limits_on_keys_that_long_contexts_pass_are_caught:
        Holds65536Keys in "over 65,536 keys", HoldsAWindowOf4095 in "window of 4,096 or more";
    page_ids_in_16_bits_are_caught: PageIdsIn16Bits in "page ids past 65,535";
    a_tile_that_is_skipped_though_it_shows_a_key_is_caught:
        SkipsATileThatShowsOneKey in "mask that hides tiles";
    a_range_off_by_one_is_caught: LaterRangesLoseAKey in "key ranges";
    a_wild_entry_that_is_clamped_rather_than_skipped_is_caught:
        WildEntriesAreClamped in "key lists";
    a_list_that_is_not_taken_as_a_set_is_caught: RepeatedEntriesCancel in "key lists";
    one_key_list_for_all_heads_is_caught: OneListForAllHeads in "key lists by block";
    a_block_read_in_the_wrong_order_is_caught: Q4NibblesSwapped in "q4_0";
    a_merge_that_makes_nan_of_an_infinite_lse_is_caught: InfiniteLseGivesNan in "check: merge";
}
