//! Ladders, bucket sets, warm-up, merged prefill and the page allocator, through the public API.

mod bucket_files;
mod bucket_sets;
mod ladders;
mod misuse;
mod model_cache;
mod page_allocator;
mod prefill;
mod same_bits;
mod warm_up;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

#[track_caller]
fn assert_refused<T>(result: heedful::Result<T>, expected: &str) {
    let message = result.err().expect("it should be refused").to_string();
    assert!(message.contains(expected), "{message:?} should hold {expected:?}");
}

fn ladder<const N: usize>(values: [usize; N]) -> heedful::bucket::Ladder {
    heedful::bucket::Ladder::new(values).unwrap()
}
