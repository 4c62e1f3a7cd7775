//! Small known cases that an accelerator must get right before it serves.
//!
//! A driver's faults are silent and depend on the program, so the cases use the model's own spec.

mod case;

use case::attend;
use heedful_hal::DeviceKind;

use crate::{Attention, Backend, Cpu, DType, DeviceTensor, Error, Result, Runtime, Spec};

/// A cache holds whole pages, so larger ones would make the check as large as a real step.
const MAX_PAGE_SIZE: usize = 1024;

/// Mesa 22.3 ends a thread's loops after 65,535 turns. Attention shares its work out too well to
/// be sure of that many, but a merge visits its states one by one.
const MERGED_STATES: usize = 70_000;

/// Compares the device with the CPU on `spec`, using programs that `runtime` does not count.
pub(crate) fn run<D: Backend>(runtime: &Runtime<D>, spec: &Spec) -> Result<()> {
    let info = runtime.device().info();
    if info.kind == DeviceKind::Cpu {
        return Ok(());
    }
    let runtime = runtime.with_tuning(runtime.tuning().clone());
    for check in [check_long_loop, check_attention] {
        match check(&runtime, spec) {
            // What a device declines, it cannot get wrong.
            Ok(()) | Err(Error::Unsupported(_)) => {}
            Err(Error::SelfCheck(fault)) => {
                return Err(Error::SelfCheck(format!(
                    "{} failed its self-check: {fault}. Its driver ({}) is likely at fault: \
                     install a newer one, or use another device",
                    info.name, info.driver
                )));
            }
            Err(other) => return Err(other),
        }
    }
    Ok(())
}

fn check_long_loop<D: Backend>(runtime: &Runtime<D>, _: &Spec) -> Result<()> {
    let (device, spec) = (runtime.device(), Spec::new(1, 1, 1, DType::F32));
    let plan = Attention::new(runtime, spec)?.plan_merge(1)?;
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

fn check_attention<D: Backend>(runtime: &Runtime<D>, spec: &Spec) -> Result<()> {
    let mut spec = *spec;
    spec.page_size = spec.page_size.map(|size| size.min(MAX_PAGE_SIZE));
    spec.key_ranges = spec.key_ranges.map(|most| most.max(case::KEY_RANGES));
    let [out, lse] = attend(runtime, spec)?;
    let [cpu_out, cpu_lse] = attend(&Runtime::new(Cpu::builder().threads(1).build()?), spec)?;
    // Twice the stated tolerance, since the CPU may use its own share.
    let tolerance = match spec.dtype {
        DType::F32 => 1e-4,
        DType::F16 => 8e-3,
        DType::BF16 => 6e-2,
        other => return Err(Error::Unsupported(format!("no tolerance is stated for {other}"))),
    };
    let rms = (cpu_out.iter().map(|x| x * x).sum::<f32>() / cpu_out.len() as f32).sqrt();
    compare("attention's out", &out, &cpu_out, tolerance, rms)?;
    compare("attention's lse", &lse, &cpu_lse, tolerance, 1.0)
}

fn compare(what: &str, got: &[f32], expected: &[f32], tolerance: f32, floor: f32) -> Result<()> {
    let agrees = |(&got, &expected): (&f32, &f32)| {
        let is_near = (got - expected).abs() <= tolerance * (expected.abs() + floor);
        got == expected || (expected.is_finite() && is_near)
    };
    got.iter().zip(expected).position(|pair| !agrees(pair)).map_or(Ok(()), |i| {
        Err(Error::SelfCheck(format!("{what}[{i}] is {}, but should be {}", got[i], expected[i])))
    })
}
