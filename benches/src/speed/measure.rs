//! Checking and then timing one workload.

use std::time::Duration;

use heedful::{Backend, Result, Runtime};
use heedful_conformance::Comparison;

use super::{Ceilings, Step, Timing, Workload, timing::time};

/// The version of the JSON lines that `heedful bench` prints, and [`Baseline`](super::Baseline)
/// reads.
pub const FORMAT_VERSION: u32 = 1;

/// How fast one workload ran.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Measurement {
    /// The workload's name.
    pub name: String,
    /// The useful operations of one layer.
    pub operations: u64,
    /// The bytes that one layer must touch.
    pub bytes: u64,
    /// The time of one layer, with its share of the step's planning.
    pub timing: Timing,
    /// How near the sampled rows were to the reference.
    pub accuracy: Comparison,
}

impl Measurement {
    /// Billions of useful operations a second.
    pub fn gflops(&self) -> f64 {
        1e-6 * self.operations as f64 / self.timing.median_ms
    }

    /// Billions of bytes a second.
    pub fn gbytes_per_s(&self) -> f64 {
        1e-6 * self.bytes as f64 / self.timing.median_ms
    }

    /// The share that it reached of whichever ceiling binds it. A workload that fits in the
    /// processor's cache can pass 1.
    pub fn fraction_of_limit(&self, ceilings: &Ceilings) -> f64 {
        ceilings.floor_ms(self.operations, self.bytes) / self.timing.median_ms
    }
}

/// Checks one step of `workload`, then repeats it for about `budget`.
///
/// A wrong result is not timed: it is an [`SelfCheck`](heedful::Error::SelfCheck) error.
pub fn measure<D: Backend>(
    runtime: &Runtime<D>,
    workload: &Workload,
    budget: Duration,
) -> Result<Measurement> {
    let mut step = Step::new(runtime, workload)?;
    let warm_up = time(|| step.run())?;
    let accuracy = step.verify()?;
    let mut timing = Timing::of(|| step.run(), warm_up, budget)?;
    timing.median_ms /= workload.layers as f64;
    let (operations, bytes) = (workload.operations(), workload.bytes());
    Ok(Measurement { name: workload.name.clone(), operations, bytes, timing, accuracy })
}
