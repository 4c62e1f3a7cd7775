//! Timing workloads against the ceilings of a device.
//!
//! A [`Workload`] is the shape of one serving step. [`measure_in_turns`] fills it with random inputs, checks
//! the device's result against the reference, and then times it.

mod attention;
mod baseline;
mod ceilings;
mod host_memory;
mod linear;
mod loaded;
mod measure;
mod roofline;
mod sizes;
mod sweep;
mod timing;
mod tuner;
mod workload;

pub use baseline::{Baseline, Change, Verdict};
pub use ceilings::Ceilings;
pub use host_memory::{asks_for_huge_pages, disable_huge_pages};
pub use loaded::LoadedWorkload;
pub use measure::{FORMAT_VERSION, Measurement, measure_in_turns};
pub use roofline::roofline_svg;
pub use sweep::{Point, Size, sweep, sweep_svg};
pub use timing::{Ratio, Timing};
pub use tuner::{Choice, tune};
pub use workload::Workload;
