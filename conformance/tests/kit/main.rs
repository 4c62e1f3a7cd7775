//! The kit itself, and what it shows of the library that does not depend on the SIMD level.

mod case_files;
mod faults;
mod faulty_device;
mod large_offsets;
mod linear;
mod long_sums;
mod reference;
mod refusals;
mod self_check;
mod verdicts;

use heedful_conformance::HostTensor;

fn tensor(shape: &[usize], values: &[f32]) -> HostTensor {
    HostTensor::from_f32(heedful::DType::F32, shape, values).unwrap()
}
