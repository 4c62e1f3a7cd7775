//! Batches, limits, sparse and linear attention, quantized caches and page copies, through the
//! public API.
//!
//! The conformance suite judges the kernels. These tests are of what `heedful` makes and checks.

mod append;
mod defaults;
mod engines;
mod forks;
mod key_lists;
mod key_ranges;
mod limits;
mod linear;
mod quantized;

use heedful::{Attention, Cpu, Runtime, Spec};
use proptest::test_runner::{Config, RngSeed};

fn attention(spec: Spec) -> heedful::Result<Attention<Cpu>> {
    Attention::new(&Runtime::new(Cpu::builder().threads(1).build()?), spec)
}

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

#[track_caller]
fn assert_refused<T>(result: heedful::Result<T>, expected: &str) {
    let message = result.err().expect("it should be refused").to_string();
    assert!(message.contains(expected), "{message:?} should hold {expected:?}");
}

#[track_caller]
fn assert_near(got: &[f32], expected: &[f32], tolerance: f32) {
    let is_near = |(got, expected): (&f32, &f32)| (got - expected).abs() <= tolerance;
    let agree = got.len() == expected.len() && got.iter().zip(expected).all(is_near);
    assert!(agree, "{got:?} should be within {tolerance} of {expected:?}");
}
