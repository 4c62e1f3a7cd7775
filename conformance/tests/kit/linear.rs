//! Linear attention's reference, and the faults that the suite must catch in it.

use heedful::{
    Bucket, DType, Error, Result, Runtime, WarmUp,
    bucket::BucketSet,
    linear::{ConvSpec, DeltaRule, DeltaSpec, HeadMap},
};
use heedful_conformance::{
    AnyCase, Suite, Verdict,
    linear::{ConvTensors, DeltaTensors, LinearCase, LinearTensors},
};

use crate::{
    faults::{replayed, verdict},
    faulty_device::{Fault, LinearFault, runtime, with_linear},
    tensor,
};

#[track_caller]
fn assert_near(got: &[f64], expected: &[f64]) {
    let agree =
        got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6);
    assert!(agree, "{got:?} should be {expected:?}");
}

#[test]
fn the_reference_decays_then_corrects_then_reads() -> Result<()> {
    // The state [8, 2] decays to [4, 0]. The key (0.6, 0.8) reads 2.4, so u = 2 (3.4 - 2.4).
    let layer = LinearTensors::Delta(DeltaTensors {
        q: tensor(&[1, 1, 2], &[0.0, 7.0]),
        k: tensor(&[1, 1, 2], &[3.0, 4.0]),
        v: tensor(&[1, 1, 1], &[3.4]),
        g: Some(tensor(&[1, 1, 2], &[0.5f32.ln(), f32::NEG_INFINITY])),
        beta: Some(tensor(&[1, 1], &[2.0])),
        scale: Some(0.5),
        normalize_qk: true,
        head_map: HeadMap::Grouped,
    });
    let state = Some(tensor(&[1, 1, 2, 1], &[8.0, 2.0]));
    let [out, state] = LinearCase { state, ..LinearCase::new(layer, vec![1]) }.reference()?;
    assert_near(&out, &[0.8]);
    assert_near(&state, &[5.2, 1.6]);
    Ok(())
}

#[test]
fn the_references_convolution_reads_the_state_oldest_first() -> Result<()> {
    let (x, weight) = (tensor(&[2, 1], &[3.0, -4.0]), tensor(&[1, 3], &[0.01, 0.1, 1.0]));
    let layer = LinearTensors::Conv(ConvTensors {
        x,
        weight,
        bias: Some(tensor(&[1], &[1.0])),
        silu: true,
    });
    let state = Some(tensor(&[2, 2, 1], &[1.0, 2.0, 5.0, 6.0]));
    let [out, state] = LinearCase { state, ..LinearCase::new(layer, vec![1, 1]) }.reference()?;
    assert_near(&out, &[4.21, -2.35].map(|y: f64| y / (1.0 + (-y).exp())));
    assert_near(&state, &[2.0, 3.0, 6.0, -4.0]);
    Ok(())
}

#[test]
fn a_case_without_expected_values_is_verified_by_the_reference() {
    let [x, weight] = [[2, 1], [1, 2]].map(|shape| tensor(&shape, &[3.0, -4.0]));
    let layer = ConvTensors { x, weight, bias: None, silu: false };
    let case = LinearCase::new(LinearTensors::Conv(layer), vec![2]);
    let verdict = |fault| case.verify(&with_linear(fault).with_self_check(false));
    assert_eq!(verdict(LinearFault::None), Ok(()));
    assert!(matches!(verdict(LinearFault::AlwaysAppliesSilu), Err(Error::SelfCheck(_))));
}

/// The cases of linear attention that the default suite has.
fn default_share() -> Suite {
    Suite::new().only("linear attention").cases(400 / 8)
}

#[test]
fn the_default_suite_meets_every_row_and_passes_a_sound_device() -> Result<()> {
    let report = default_share().run(&with_linear(LinearFault::None))?;
    let mut rows = report.features.iter().skip_while(|row| row.name != "linear attention");
    assert!(report.conforms() && rows.all(|row| row.verdict() == Verdict::Passed), "{report}");
    Ok(())
}

#[test]
fn one_case_in_eight_is_linear_unless_that_is_waived_or_lacking() -> Result<()> {
    let (suite, device) =
        (Suite::new().waive("real sizes").cases(16), with_linear(LinearFault::None));
    let linear = |suite: &Suite, device| -> Result<usize> {
        Ok(suite.cases_for(device)?.filter(|case| matches!(case, Ok(AnyCase::Linear(_)))).count())
    };
    let lacking = runtime(Fault::None);
    assert_eq!(linear(&suite, &device)?, 2);
    assert_eq!(linear(&suite, &lacking)?, 0);
    assert_eq!(linear(&suite.clone().waive("linear attention"), &device)?, 0);
    assert_eq!(linear(&suite.specs([ConvSpec::new(8, 4, DType::F16)]), &device)?, 16);
    Ok(())
}

#[test]
fn each_planted_fault_is_caught_shrunk_and_shown_again_by_its_file() -> Result<()> {
    use LinearFault::*;
    for (fault, row) in [
        (HeadsAreAlwaysGrouped, "delta: tiled heads"),
        (NeverNormalizes, "delta: normalized"),
        (OneGateForAllChannels, "delta: gate for each channel"),
        (BitsDependOnBatchMates, "delta rule"),
        (DecodeChangesBits, "delta rule"),
        (KeepsTheFirstLayersScale, "linear check: layers"),
        (DropsTheBias, "conv: bias"),
        (AlwaysAppliesSilu, "conv: no SiLU"),
        (FreshStartsFromItsSlot, "linear attention"),
        (ForkWritesItsSource, "linear attention"),
        (SavesATokenEarly, "linear check: saves"),
        (SkipsAnEmptySequence, "linear: empty sequence"),
        (IgnoresTheRow, "linear: padded"),
        (Holds256Tokens, "linear: over 256 tokens"),
    ] {
        let report = default_share().max_failures(1).run(&with_linear(fault))?;
        assert_eq!(verdict(&report, row), Verdict::Failed, "{fault:?}: {report}");
        let failure = replayed(&report, &with_linear(fault), &with_linear(None)).0;
        let is_shrunk = matches!(&failure.case, AnyCase::Linear(case) if case.lengths.len() <= 3);
        assert!(is_shrunk, "{failure}");
    }
    Ok(())
}

#[test]
fn every_drawn_case_survives_its_file() -> Result<()> {
    for case in default_share().cases(18).cases_per_spec(1).cases_for(&Runtime::cpu()?)? {
        let case = case?;
        match (AnyCase::from_reader(&case.to_bytes()?[..])?, case) {
            (AnyCase::Linear(read), AnyCase::Linear(written)) => assert_eq!(read, written),
            other => panic!("{other:?}"),
        }
    }
    Ok(())
}

#[test]
fn a_port_that_lacks_the_operator_refuses_it_by_name() -> Result<()> {
    let (port, spec) = (runtime(Fault::None), DeltaSpec::new(1, 1, 8, 8, DType::F32));
    let why = "the operator is delta_rule, which a faulty device does not support";
    let buckets = BucketSet::builder(Bucket::new(1, 8, 8, 8)).build()?;
    assert_eq!(DeltaRule::new(&port, spec).err(), Some(Error::Unsupported(why.into())));
    assert_eq!(port.warm_up([spec], &buckets, WarmUp::new()), Err(Error::Unsupported(why.into())));
    assert!(matches!(default_share().run(&port), Err(Error::Unsupported(_))));
    Ok(())
}

#[test]
fn the_self_check_keeps_a_faulty_device_from_serving() -> Result<()> {
    let buckets = BucketSet::builder(Bucket::new(1, 8, 8, 8)).build()?;
    let warm_up = |fault| {
        let spec = DeltaSpec::new(1, 2, 8, 8, DType::F16);
        with_linear(fault).with_self_check(true).warm_up([spec], &buckets, WarmUp::new())
    };
    warm_up(LinearFault::None)?;
    let refusal = warm_up(LinearFault::SavesATokenEarly);
    assert!(
        matches!(&refusal, Err(Error::SelfCheck(why)) if why.contains("delta_rule's states")),
        "{refusal:?}"
    );
    Ok(())
}
