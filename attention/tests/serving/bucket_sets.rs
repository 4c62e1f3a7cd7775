//! What a set covers, and which bucket it chooses.

use heedful::{
    Bucket,
    bucket::{BucketSet, CostModel, Ladder},
};
use proptest::prelude::*;

use crate::{assert_refused, ladder, seeded};

#[test]
fn the_cheapest_bucket_is_chosen_rather_than_the_first_in_order() {
    let (tall, wide) = (Bucket::new(4, 512, 128, 512), Bucket::new(2, 4096, 2048, 4096));
    let set = BucketSet::builder(Bucket::new(4, 4096, 2048, 4096)).buckets([wide, tall]).build();
    assert_eq!(set.unwrap().select(&Bucket::new(2, 200, 100, 200)), Ok(tall));
}

#[test]
fn a_dense_device_gives_up_tokens_to_save_pairs() {
    let (short, lean) = (Bucket::new(1, 100, 100, 9000), Bucket::new(1, 120, 120, 120));
    let costs = CostModel::new(1.0, 0.001, 0.0).unwrap();
    for (costs, expected) in [(costs, short), (costs.dense(), lean)] {
        let set = BucketSet::builder(short).buckets([short, lean]).costs(costs).build().unwrap();
        assert_eq!(set.select(&Bucket::new(1, 90, 90, 90)), Ok(expected));
    }
}

#[test]
fn ladders_that_miss_an_odd_limit_are_extended_to_it() {
    let linear = Ladder::linear(1, 32, 100).unwrap();
    let set = BucketSet::builder(Bucket::new(100, 777, 777, 5001)).decode(&linear, &ladder([4096]));
    let shape = Bucket::new(97, 97, 1, 4097);
    assert_eq!(set.build().unwrap().select(&shape), Ok(Bucket::new(100, 100, 1, 5001)));
}

#[test]
fn a_shape_beyond_the_limits_is_an_error_even_if_a_bucket_would_hold_it() {
    let set = BucketSet::builder(Bucket::new(4, 100, 50, 400));
    let set = set.buckets([Bucket::new(8, 800, 100, 800)]).build().unwrap();
    assert_refused(
        set.select(&Bucket::new(5, 5, 1, 5)),
        "5 sequences, but the bucket set's limit is 4",
    );
    assert_refused(set.select(&Bucket::new(4, 101, 50, 101)), "101 new tokens");
    assert_refused(set.select(&Bucket::new(1, 51, 51, 51)), "51 new tokens in one sequence");
    assert_refused(set.select(&Bucket::new(1, 1, 1, 401)), "401 keys");
}

#[test]
fn an_absurd_set_is_refused_without_being_made() {
    let long = Ladder::linear(1, 1, 60_000).unwrap();
    let set = BucketSet::builder(Bucket::new(60_000, 60_000, 60_000, 60_000));
    assert_refused(set.padded_prefill(&long, &long, &long).build(), "at most 65536");
    assert_refused(BucketSet::builder(Bucket::new(usize::MAX, 1, 1, 1)).build(), "seqs is");
    assert_refused(CostModel::new(1.0, f64::NAN, 0.0), "per_pair is NaN");
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn every_shape_within_the_limits_gets_the_cheapest_bucket_that_covers_it(
        limits in [0usize..300, 0usize..300, 0usize..300, 0usize..300],
        percents in [0usize..=100, 0usize..=100, 0usize..=100, 0usize..=100],
        step in 40usize..200,
    ) {
        let bucket = |[seqs, tokens, query_len, keys]: [usize; 4]| Bucket::new(seqs, tokens, query_len, keys);
        let (steps, costs) = (Ladder::linear(0, step, 250).unwrap(), CostModel::default().dense());
        let set = BucketSet::builder(bucket(limits)).costs(costs).decode(&steps, &steps);
        let set = set.merged_prefill(&steps, &steps).padded_prefill(&ladder([2, 5]), &steps, &steps);
        let set = set.build().unwrap();

        for shape in [limits, std::array::from_fn(|i| limits[i] * percents[i] / 100)].map(bucket) {
            let chosen = set.select(&shape).unwrap();
            prop_assert!(chosen.covers(&shape) && set.buckets().contains(&chosen));
            let mut covering = set.buckets().iter().filter(|bucket| bucket.covers(&shape));
            prop_assert!(covering.all(|other| costs.cost(other, 0) >= costs.cost(&chosen, 0)));
        }
    }
}
