//! The suite catches planted faults, shrinks them, and saves cases that show them again.

use std::sync::LazyLock;

use heedful::{Error, Runtime};
use heedful_conformance::{AnyCase, Case, Check, Failure, Report, Row, Suite, Verdict};

use crate::faulty_device::{Fault, Faulty, baseline, runtime};

/// A failure that its saved case has shown again.
pub struct Caught(pub Failure);

impl Caught {
    fn says(self, words: &str) {
        assert!(self.0.to_string().contains(words), "{} lacks {words:?}", self.0);
    }

    fn shrunk_to(&self, holds: fn(&Case) -> bool) {
        assert!(matches!(&self.0.case, AnyCase::Attention(case) if holds(case)), "{}", self.0);
    }
}

static ON_A_SOUND_DEVICE: LazyLock<Report> =
    LazyLock::new(|| Suite::new().run(&runtime(Fault::None)).unwrap());

/// The default suite must catch the fault in a port that lists no features, and blame `feature`.
fn caught(fault: Fault, feature: &str) -> Caught {
    let report = Suite::new().max_failures(1).run(&baseline(fault)).unwrap();
    let failure = replayed(&report, &runtime(fault), &runtime(Fault::None));
    assert_eq!(verdict(&report, feature), Verdict::Failed, "{report}");
    failure.shrunk_to(|case| case.sequences.len() <= 2);
    failure
}

/// The default suite must catch the fault. To save time, only its cases that have `row` are run.
fn caught_among(fault: Fault, row: &str) -> Caught {
    let suite = Suite::new().only(row).cases(feature(&ON_A_SOUND_DEVICE, row).passed);
    let report = suite.max_failures(1).run(&runtime(fault)).unwrap();
    replayed(&report, &runtime(fault), &runtime(Fault::None))
}

/// The report's failure, whose saved case must show the fault again, and only with the fault.
pub fn replayed(report: &Report, faulty: &Runtime<Faulty>, sound: &Runtime<Faulty>) -> Caught {
    let Some(failure) = report.failures.first() else { panic!("the fault was missed: {report}") };
    let saved = AnyCase::from_reader(&failure.case.to_bytes().unwrap()[..]).unwrap();
    assert_eq!(saved.verify(faulty), Err(Error::SelfCheck(failure.message.clone())));
    assert_eq!(saved.verify(sound), Ok(()));
    Caught(failure.clone())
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
        caught(fault, "check: layers").says("in layer 1 of one plan");
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn offsets_in_32_bits_are_caught_on_request() {
    let suite = Suite::new().large_offsets().cases(7).max_failures(1);
    let report = suite.run(&runtime(Fault::OffsetsIn32Bits)).unwrap();
    replayed(&report, &runtime(Fault::OffsetsIn32Bits), &runtime(Fault::None));
    assert_eq!(verdict(&report, "staging: far-pages"), Verdict::Failed);
}

/// A test for each name, which plants faults and asks what follows of their failures.
macro_rules! planted {
    ($($test:ident: $($failure:expr),+;)+) => {$(
        #[test]
        fn $test() {
            use Fault::*;
            $($failure;)+
        }
    )+};
}

planted! {
    a_window_off_by_one_is_caught:
        caught(WindowOffByOne, "left window").shrunk_to(|case| case.mask.window_left == Some(1));
    dropped_causality_is_caught:
        caught(CausalityDropped, "causal").shrunk_to(|case| case.q.shape()[0] == 2);
    a_sink_counted_per_split_is_caught:
        caught(SinkCountedPerSplit, "sinks").shrunk_to(|case| case.sequences[0].seq_len == 513);
    nan_leaking_from_a_last_page_is_caught:
        caught(NanFromTheLastPage, "token-major pages").says("is NaN");
    the_wrong_kv_head_is_caught:
        caught(WrongKvHead, "f32").shrunk_to(|case| case.spec().unwrap().kv_heads == 2);
    an_output_row_left_unwritten_is_caught:
        caught(RowLeftUnwritten, "prefill").shrunk_to(|case| case.q.shape()[0] == 17);
    a_result_that_depends_on_batch_mates_is_caught:
        caught(DependsOnBatchMates, "f32")
            .shrunk_to(|case| matches!(case.check, Some(Check::BatchMates | Check::Refill)));
    a_write_between_output_rows_is_caught:
        caught(WritesBetweenRows, "f32").says("must be left alone");
    an_ignored_stride_is_caught:
        caught(IgnoresTheTokenStride, "f32").shrunk_to(|case| !case.staging.is_empty());
    an_append_that_ignores_its_scale_is_caught:
        caught(AppendIgnoresTheScale, "check: append").says("is stored");
    a_merge_that_drops_a_state_is_caught:
        caught(MergeDropsAState, "check: merge").shrunk_to(|case| case.q.shape()[0] == 1);

    limits_on_heads_that_real_models_pass_are_caught:
        caught_among(HoldsFourKvHeads, "8 KV heads or more")
            .shrunk_to(|case| case.spec().unwrap().kv_heads > 4),
        caught_among(ScalesAHeadOf256As128, "head size 256");
    limits_on_a_batch_that_real_engines_pass_are_caught:
        caught_among(Holds64Sequences, "dozens of sequences").says("more, heads"),
        caught_among(Holds4096Tokens, "thousands of tokens");
    limits_on_keys_that_long_contexts_pass_are_caught:
        caught_among(Holds65536Keys, "over 65,536 keys"),
        caught_among(HoldsAWindowOf4095, "window of 4,096 or more");
    page_ids_in_16_bits_are_caught: caught_among(PageIdsIn16Bits, "page ids past 65,535");

    bits_that_change_with_a_shared_prefix_are_caught:
        caught_among(SharedPrefixChangesBits, "long shared prefixes")
            .shrunk_to(|case| case.check == Some(Check::BatchMates));
    bits_that_change_with_the_cut_are_caught:
        caught_among(InvariantDecodeChangesBits, "check: cuts"),
        caught_among(InvariantBitsFollowTheStoredIndex, "check: cuts");
    a_weight_of_zero_on_a_hidden_infinity_is_caught:
        caught_among(HiddenValuesAreWeighed, "check: hidden-keys")
            .says("a key that this row does not see");
    an_append_that_turns_nan_into_a_number_is_caught:
        caught_among(BlockLosesANan, "q4_0").says("holds a NaN"),
        caught_among(I8LosesANan, "i8").says("should be NaN");
    the_wrong_scale_and_nan_from_an_unused_one_are_caught:
        caught_among(ScalesOfTheFirstHead, "scale tensors"),
        caught_among(NanFromAnUnusedScale, "scale tensors").says("is NaN");
    an_append_that_differs_from_ggml_in_a_tie_is_caught:
        caught_among(Q8AppendMissesTies, "q8_0").says("q8_0 block");
    a_tile_that_is_skipped_though_it_shows_a_key_is_caught:
        caught_among(SkipsATileThatShowsOneKey, "mask that hides tiles");
    a_range_off_by_one_is_caught: caught_among(LaterRangesLoseAKey, "key ranges");
    a_wild_entry_that_is_clamped_rather_than_skipped_is_caught:
        caught_among(WildEntriesAreClamped, "key lists");
    a_list_that_is_not_taken_as_a_set_is_caught: caught_among(RepeatedEntriesCancel, "key lists");
    one_key_list_for_all_heads_is_caught: caught_among(OneListForAllHeads, "key lists by block");
    a_block_read_in_the_wrong_order_is_caught: caught_among(Q4NibblesSwapped, "q4_0");
    a_merge_that_makes_nan_of_an_infinite_lse_is_caught:
        caught_among(InfiniteLseGivesNan, "check: merge");
}
