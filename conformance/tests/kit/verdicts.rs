//! What a run draws, what its report concludes, and what a port may waive.

use heedful::{DType, Error, Feature, Mask, Spec};
use heedful_conformance::{AnyCase, Case, Staging, Suite, Verdict};

use crate::{
    faults::verdict,
    faulty_device::{Fault, baseline, claiming},
};

fn short() -> Suite {
    Suite::new().waive("real sizes").cases(48).cases_per_spec(2).max_failures(1)
}

#[test]
fn a_port_meets_all_that_it_claims_and_nothing_else() {
    let report = Suite::new().cases(128).run(&baseline(Fault::None)).unwrap();
    assert!(report.conforms() && report.passes == 128, "{report}");
    assert!(report.features.iter().all(|feature| feature.verdict() == Verdict::Passed), "{report}");
    assert!(report.unclaimed.contains(&Feature::KeyRanges));
    assert!(report.to_string().contains("not claimed, so not drawn: key_ranges"));
}

#[test]
fn a_case_without_expected_values_is_verified_by_the_reference() {
    let case = Case::random(Spec::new(2, 1, 8, DType::F32), Mask::causal(), &[(9, 9)], 1).unwrap();
    let unchecked = |fault| baseline(fault).with_self_check(false);
    assert_eq!(case.verify(&unchecked(Fault::None)), Ok(()));
    assert!(matches!(case.verify(&unchecked(Fault::CausalityDropped)), Err(Error::SelfCheck(_))));
}

#[test]
fn no_recipe_has_a_feature_that_is_not_claimed() {
    for claimed in [&[][..], Feature::BASELINE, &[Feature::Paged, Feature::Scales, Feature::Int8]] {
        for recipe in Suite::new().cases(200).cases_per_spec(1).recipes(claimed).unwrap() {
            let spec = recipe.unwrap().spec;
            assert!(spec.features().all(|feature| claimed.contains(&feature)), "{spec:?}");
        }
    }
}

#[test]
fn a_device_that_refuses_what_it_claims_does_not_conform() {
    // These few cases have the fixed specs, of which only one in bf16 has sinks.
    let report = short().cases(12).run(&baseline(Fault::RefusesAllButF16)).unwrap();
    assert!(report.failures.is_empty() && !report.conforms(), "{report}");
    assert!(report.unproven().any(|feature| feature == Feature::Sinks), "{report}");

    let honest: Vec<_> = Feature::BASELINE.iter().filter(|&&f| f != Feature::Softcap).collect();
    let honest = claiming(Fault::RefusesSoftcap, honest.into_iter().copied().collect());
    assert!(short().run(&honest).unwrap().conforms());
}

#[test]
fn a_run_too_short_to_meet_a_claimed_feature_does_not_conform() {
    let report = Suite::new().cases(2).run(&baseline(Fault::None)).unwrap();
    assert!(report.failures.is_empty() && !report.conforms());
    assert!(report.to_string().contains("claimed, but no case has passed: softcap"), "{report}");
}

#[test]
fn a_refused_feature_is_unsupported_and_neither_passed_nor_failed() {
    let (device, plain) = (baseline(Fault::RefusesSoftcap), Spec::new(2, 1, 8, DType::F32));
    let suite = Suite::new().cases(8).cases_per_spec(4);
    let report = suite.clone().specs([plain, plain.with_softcap()]).run(&device).unwrap();
    assert!(report.failures.is_empty() && !report.conforms());
    assert_eq!((report.passes, report.refusals["there is no tanh"]), (4, 4));
    assert_eq!(verdict(&report, "softcap"), Verdict::Unsupported);
    assert_eq!(verdict(&report, "sinks"), Verdict::NotDrawn);
    assert!(!suite.specs([plain.with_softcap()]).run(&device).unwrap().conforms());
}

#[test]
fn a_waiver_excuses_its_own_property_and_no_other_and_is_shown() {
    let waivers = [
        (Fault::IgnoresTheTokenStride, "strides", "staging: strided"),
        (Fault::DependsOnBatchMates, "same bits", "check: batch-mates"),
        (Fault::RefusesSoftcap, "softcap", "softcap"),
        (Fault::NeverWritesLse, "lse", "check: layers"),
    ];
    for (index, (fault, name, row)) in waivers.into_iter().enumerate() {
        let report = short().waive(name).run(&baseline(fault)).unwrap();
        assert!(report.conforms(), "{report}");
        assert!(report.to_string().contains(&format!("waived: real sizes, {name}")), "{report}");
        let wanted = if name == "lse" { Verdict::Passed } else { Verdict::Waived };
        assert_eq!(verdict(&report, row), wanted);

        let other = waivers[(index + 1) % waivers.len()].1;
        assert!(!short().waive(other).run(&baseline(fault)).unwrap().conforms(), "{fault:?}");
    }
}

#[test]
fn shrinking_keeps_a_waiver() {
    let report = short().waive("LSE").run(&baseline(Fault::WrongKvHead)).unwrap();
    let case = &report.failures[0].case;
    assert!(matches!(case, AnyCase::Attention(case) if case.staging.contains(&Staging::NoLse)));
}

#[test]
fn only_keeps_to_the_cases_that_have_every_row_named() {
    let suite = Suite::new().only("Head-major pages").only("left_window").cases(20);
    for recipe in suite.recipes(Feature::ALL).unwrap().map(Result::unwrap) {
        assert!(recipe.spec.page_size.is_some() && recipe.mask.window_left.is_some());
    }
}

#[test]
fn a_name_that_is_unknown_or_cannot_be_met_is_an_error() {
    let error = |suite: Suite| suite.run(&baseline(Fault::None)).unwrap_err();
    assert!(error(Suite::new().waive("stride")).to_string().contains("waive is \"stride\""));
    assert!(error(Suite::new().only("lse")).to_string().contains("only is \"lse\""));
    assert!(matches!(error(Suite::new().only("key ranges")), Error::Unsupported(_)));
    assert!(error(Suite::new().only("f16").only("f32")).to_string().contains("no case is drawn"));
}
