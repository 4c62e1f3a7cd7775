//! A device that is not the CPU checks each spec at its first plan.

use heedful::{Attention, Batch, DType, Error, Feature, KeyRanges, Mask, Spec};
use heedful_conformance::Suite;

use crate::faulty_device::{Fault, runtime};

#[test]
fn the_first_plan_is_refused_on_a_device_that_is_wrong() {
    let spec = Spec::new(2, 1, 8, DType::F32).paged(4).with_invariant();
    for (fault, words) in [
        (Fault::CausalityDropped, "attention's out["),
        (Fault::NanBecomesZero, "should be NaN"),
        (Fault::DependsOnBatchMates, "with its sequence alone"),
        (Fault::InvariantDecodeChangesBits, "with its sequence alone"),
        (Fault::MergeDropsAState, "a merge's out["),
    ] {
        let runtime = runtime(fault).with_self_check(true);
        let attention = Attention::new(&runtime, spec).unwrap();
        let refusal = attention.plan(&Batch::new(), Mask::causal()).unwrap_err();
        assert!(matches!(&refusal, Error::SelfCheck(why) if why.contains(words)), "{refusal}");
        assert_eq!(attention.plan_append(&[0]).unwrap_err(), refusal);

        let trusting = Attention::new(&runtime.with_self_check(false), spec).unwrap();
        assert!(trusting.plan(&Batch::new(), Mask::causal()).is_ok());
    }
}

#[test]
fn a_sound_device_passes_with_any_spec() {
    let runtime = runtime(Fault::None).with_self_check(true);
    let suite = Suite::new().waive("real sizes").cases(40).cases_per_spec(1);
    for recipe in suite.recipes(Feature::ALL).unwrap() {
        let spec = recipe.unwrap().spec;
        if spec.kv_heads * spec.head_dim.max(spec.v_head_dim) <= 600 {
            let attention = Attention::new(&runtime, spec).unwrap();
            let mut batch = Batch::new();
            if spec.key_ranges.is_some() {
                batch.set_key_ranges(KeyRanges::new());
            }
            assert_eq!(attention.plan(&batch, Mask::causal()).err(), None, "{spec:?}");
            attention.plan_merge(1).unwrap();
        }
    }
}
