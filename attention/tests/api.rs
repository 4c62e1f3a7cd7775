//! The public API's tests, in one program so that they link once, and what they share.

mod features;
mod models;
mod serving;

use heedful::{
    Attention, Batch, Cpu, Inputs, Mask, Result, Runtime, Spec, Tensor, TensorMut, bucket::Ladder,
};
use proptest::test_runner::{Config, RngSeed};

fn attention(spec: Spec) -> Result<Attention<Cpu>> {
    Attention::new(&Runtime::new(Cpu::builder().threads(1).build()?), spec)
}

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, expected: &str) {
    let message = result.err().expect("it should be refused").to_string();
    assert!(message.contains(expected), "{message:?} should hold {expected:?}");
}

#[track_caller]
fn assert_near(got: &[f32], expected: &[f32], tolerance: f32) {
    let is_near = |(got, expected): (&f32, &f32)| (got - expected).abs() <= tolerance;
    let agree = got.len() == expected.len() && got.iter().zip(expected).all(is_near);
    assert!(agree, "{got:?} should be within {tolerance} of {expected:?}");
}

/// Tokens of one head of size 1.
fn scalars(values: &[f32]) -> Tensor<'_> {
    Tensor::from_slice(values, &[values.len(), 1, 1]).unwrap()
}

/// With queries of zero, each output is the mean of the values that its token sees.
fn means_of(spec: Spec, batch: &Batch, mask: Mask, values: Tensor<'_>) -> Result<Vec<f32>> {
    let tokens = batch.shape().tokens;
    let (q, mut out) = (vec![0.0; tokens], vec![f32::NAN; tokens]);
    let target = TensorMut::from_slice(&mut out, &[tokens, 1, 1])?;
    attention(spec)?.plan(batch, mask)?.run(Inputs::new(scalars(&q), values, values), target)?;
    Ok(out)
}

fn ladder<const N: usize>(values: [usize; N]) -> Ladder {
    Ladder::new(values).unwrap()
}
