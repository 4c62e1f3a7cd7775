//! The three formulas, and the fitted ladder.

use heedful::bucket::Ladder;
use proptest::{collection::vec, prelude::*};

use crate::{assert_refused, seeded};

fn values(spec: &str) -> Vec<usize> {
    spec.parse::<Ladder>().unwrap().values().to_vec()
}

#[test]
fn a_linear_ladder_doubles_then_steps_and_may_miss_its_max() {
    assert_eq!(values("linear:3,16,50"), [3, 6, 12, 16, 32, 48]);
    assert_eq!(values("linear:0,5,12"), [0, 5, 10]);
    assert_eq!(values("linear:70,32,130"), [96, 128]);
    assert_eq!(values("linear:0,1,0"), [0]);
}

#[test]
fn an_exponential_ladder_rounds_up_to_steps_and_ends_on_its_max() {
    // 100, 215.4, 464.2 and 1,000, of which the last rounds to 1,024 and is lowered.
    assert_eq!(values("exponential:100,64,1000,4"), [128, 256, 512, 1000]);
    assert_eq!(values("exponential:1,10,90,2"), [1, 10, 90]);
    assert_eq!(values("exponential:5,4,77,1"), [77]);
}

#[test]
fn a_padding_aware_ladder_skips_steps_that_would_pad_little() {
    assert_eq!(values("padding-aware:10,10,100,0,35"), [10, 20, 30, 40, 60, 90, 100]);
    assert_eq!(values("Padding_Aware: 10, 10, 100, 20, 50"), [10, 20, 40, 60, 80, 100]);
}

#[test]
#[ignore = "needs HEEDFUL_LADDERS to name a JSON list of vllm-gaudi's ladders"]
fn every_ladder_in_an_outside_file_matches() {
    let file = std::fs::read(std::env::var_os("HEEDFUL_LADDERS").unwrap()).unwrap();
    let cases: Vec<serde_json::Value> = serde_json::from_slice(&file).unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let names = ["min", "step", "max", "limit", "pad_max", "pad_percent"];
        let numbers = names.iter().filter_map(|name| case.get(name)).map(ToString::to_string);
        let spec =
            [case["strategy"].as_str().unwrap(), &Vec::from_iter(numbers).join(",")].join(":");
        assert_eq!(serde_json::json!(values(&spec)), case["values"], "{spec}");
    }
}

#[test]
fn a_bad_or_absurd_ladder_is_refused_with_its_cause() {
    for (spec, cause) in [
        ("linear:1,0,8", "step is 0"),
        ("linear:9,1,8", "min is 9"),
        ("linear:1,1,1000000000", "more than 65536 values"),
        ("linear:1,1,18446744073709551615", "max is 18446744073709551615"),
        ("linear:1,-2,8", "\"-2\" is not a whole number"),
        ("linear:1,2", "must be linear:MIN,STEP,MAX"),
        ("exponential:1,1,8,0", "limit is 0"),
        ("exponential:1,1,8,1000000000", "limit is 1000000000"),
        ("padding-aware:1,1,1000000000000,0,25", "999999999999 steps"),
        ("padding-aware:1,1,1000000,1,0", "more than 65536 values"),
    ] {
        assert_refused(spec.parse::<Ladder>(), cause);
    }
    assert_refused(Ladder::fitted([0, 0], 3, 128), "no length above 0");
    assert_refused(Ladder::fitted([5], 0, 128), "count is 0");
}

#[test]
fn padding_is_extra_tokens_over_real_ones() {
    let ladder = crate::ladder([100, 400]);
    assert_eq!(ladder.padding([0, 100, 50, 250]), Ok(0.5));
    assert_refused(ladder.padding([401]), "401, but the ladder ends at 400");
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn no_ladder_of_as_many_values_pads_less_than_the_fitted_one(
        lengths in vec(1usize..=36, 1..40),
        count in 1usize..7,
    ) {
        let padding = |ladder: Ladder| ladder.padding(lengths.iter().copied()).ok();
        let subsets = (1u32..1 << 9).filter(|bits| bits.count_ones() as usize <= count);
        let ladder = |bits: u32| Ladder::new((0..9).filter(|i| bits >> i & 1 == 1).map(|i| 4 * i + 4));
        let least = subsets.filter_map(|bits| padding(ladder(bits).unwrap())).reduce(f64::min);

        let fitted = Ladder::fitted(lengths.iter().copied(), count, 4).unwrap();
        prop_assert!(fitted.values().len() <= count);
        prop_assert!(fitted.values().iter().all(|value| value % 4 == 0));
        prop_assert_eq!(padding(fitted), least);
    }
}
