//! Small known cases that an accelerator must get right before it serves.
//!
//! A driver's faults are silent and depend on the program, so the cases use the model's own spec.

mod case;

use std::{panic::resume_unwind, thread};

use case::attend;
pub(crate) use case::{Noise, Results};
use heedful_hal::{DeviceError, DeviceKind};
use heedful_kernels::Operation;

use crate::{
    AnySpec, Backend, Cpu, DType, DeviceTensor, Error, MergePlan, Products, Result, Runtime, Spec,
    operator::Served,
    runtime::{Subject, Verdict},
};

/// A cache holds whole pages, so larger ones would make the check as large as a real step.
const MAX_PAGE_SIZE: usize = 1024;

/// Mesa 22.3 ends a thread's loops after 65,535 turns. Attention shares its work out too well to
/// be sure of that many, but a merge visits its states one by one.
const MERGED_STATES: usize = 70_000;

/// The runtime on which to plan for `subject`, once the device has passed its self-check.
pub(crate) fn vouched<D: Backend>(runtime: &Runtime<D>, subject: Subject) -> Result<Runtime<D>> {
    let mut vouched = runtime.clone();
    if runtime.self_check && runtime.device().info().kind != DeviceKind::Cpu {
        vouched.plain = Verdict::clone(&*runtime.verdict(subject, || judge(runtime, subject))?)?;
    }
    Ok(vouched)
}

fn judge<D: Backend>(runtime: &Runtime<D>, subject: Subject) -> Result<Verdict> {
    // It has programs of its own, so that it counts as no compile of the model's. And its own plans
    // must not start another check.
    let [usual, plain] = [false, true].map(|plain| {
        let mut apart = runtime.with_tuning(runtime.tuning().clone()).with_self_check(false);
        apart.plain = plain;
        apart
    });
    let check = |apart| run(apart, subject).map(|()| runtime.inherit_programs(apart));
    let fault = match check(&usual) {
        Err(fault @ Error::SelfCheck(_)) => fault,
        other => return other.map(|()| Ok(false)),
    };
    let Subject::Layer(AnySpec::Attention(spec)) = subject else { return Ok(Err(fault)) };
    let keys = |apart: &Runtime<D>| apart.keys(Operation::Attend, &spec, &case::bucket());
    if keys(&plain) == keys(&usual) || check(&plain).is_err() {
        return Ok(Err(fault));
    }
    heedful_hal::warn(format!("{fault}. Until then, slower kernels are used"));
    Ok(Ok(true))
}

/// Compares the device with the CPU.
fn run<D: Backend>(runtime: &Runtime<D>, subject: Subject) -> Result<()> {
    let check = || {
        let of_subject = || match subject {
            Subject::Layer(spec) => spec.self_check(runtime),
            Subject::Merge(spec) => check_merge(runtime, spec),
        };
        // What a device declines, it cannot get wrong.
        let declining = |result| match result {
            Err(Error::Unsupported(_)) => Ok(()),
            other => other,
        };
        declining(check_long_loop(runtime)).and_then(|()| declining(of_subject()))
    };
    // A device records a graph on one thread, so another thread's launches stay out of it.
    let result = thread::scope(|scope| match thread::Builder::new().spawn_scoped(scope, check) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
        Err(why) => Err(DeviceError::Failed(format!("the self-check has no thread: {why}")).into()),
    });
    let info = runtime.device().info();
    result.map_err(|error| match error {
        Error::SelfCheck(fault) => Error::SelfCheck(format!(
            "{} failed its self-check: {fault}. Its driver ({}) is likely at fault: install a \
             newer one, or use another device",
            info.name, info.driver
        )),
        other => other,
    })
}

fn check_long_loop<D: Backend>(runtime: &Runtime<D>) -> Result<()> {
    let (device, spec) = (runtime.device(), Spec::new(1, 1, 1, DType::F32));
    let plan = MergePlan::new(runtime, spec, 1)?;
    // The states weigh the same and only the last has a value, so their mean is 1.
    let mut values = vec![0.0; MERGED_STATES];
    values[MERGED_STATES - 1] = MERGED_STATES as f32;
    let outs = DeviceTensor::from_f32(device, DType::F32, &[MERGED_STATES, 1, 1, 1], &values)?;
    let lses = DeviceTensor::zeros(device, DType::F32, &[MERGED_STATES, 1, 1])?;
    let mut out = DeviceTensor::zeros(device, DType::F32, &[1, 1, 1])?;
    plan.merge_states(outs.view(), lses.view(), out.view_mut())?;
    let what = format!("after a loop of {MERGED_STATES} turns, a merge's out");
    compare(&what, &out.to_f32(device)?, &[1.0], 1e-2, 0.0)
}

pub(crate) fn check_attention<D: Backend>(runtime: &Runtime<D>, spec: Spec) -> Result<()> {
    let page_size = spec.page_size.map(|size| size.min(MAX_PAGE_SIZE));
    let key_ranges = spec.key_ranges.map(|most| most.max(case::KEY_RANGES));
    let spec = Spec { page_size, key_ranges, ..spec };
    let [together, alone] = attend(runtime, spec)?;
    compare_results("attention", spec, &together, &attend(&cpu()?, spec)?[0])?;
    // A shader compiler may reorder sums, and one order must serve every batch.
    compare("with its sequence alone, attention's out", &alone[0], &together[0], 0.0, 0.0)?;
    compare("with its sequence alone, attention's lse", &alone[1], &together[1], 0.0, 0.0)
}

fn check_merge<D: Backend>(runtime: &Runtime<D>, spec: Spec) -> Result<()> {
    compare_results("a merge", spec, &case::merge(runtime, spec)?, &case::merge(&cpu()?, spec)?)
}

/// Compares one result of a case whose inputs are of `dtype`.
pub(crate) fn compare_values(
    what: &str,
    dtype: DType,
    got: &[f32],
    expected: &[f32],
) -> Result<()> {
    compare(what, got, expected, tolerance(dtype), rms(expected))
}

pub(crate) fn cpu() -> Result<Runtime<Cpu>> {
    let cpu = Cpu::builder().threads(1).products(Products::F32);
    Ok(Runtime::new(cpu.build()?))
}

fn compare_results(what: &str, spec: Spec, got: &Results, expected: &Results) -> Result<()> {
    compare_values(&format!("{what}'s out"), spec.dtype, &got[0], &expected[0])?;
    compare(&format!("{what}'s lse"), &got[1], &expected[1], tolerance(spec.dtype), 1.0)
}

/// Twice the stated tolerance, since the CPU may use its own share.
fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::F16 => 8e-3,
        DType::BF16 => 6e-2,
        _ => 1e-4,
    }
}

fn rms(values: &[f32]) -> f32 {
    let squares = values.iter().filter(|x| x.is_finite()).map(|x| x * x);
    (squares.sum::<f32>() / values.len() as f32).sqrt()
}

fn compare(what: &str, got: &[f32], expected: &[f32], tolerance: f32, floor: f32) -> Result<()> {
    let agrees = |(&got, &expected): (&f32, &f32)| {
        let is_near = (got - expected).abs() <= tolerance * (expected.abs() + floor);
        got == expected || (expected.is_finite() && is_near) || (got.is_nan() && expected.is_nan())
    };
    got.iter().zip(expected).position(|pair| !agrees(pair)).map_or(Ok(()), |i| {
        Err(Error::SelfCheck(format!("{what}[{i}] is {}, but should be {}", got[i], expected[i])))
    })
}
