//! Checking and then timing workloads.

use std::time::Duration;

use heedful::{Backend, Result, Runtime};
use heedful_conformance::Comparison;

use super::{Ceilings, Ratio, Timing, Workload, ceilings::over_f32, timing::take_turns};
use crate::time;

/// The version of the JSON lines that `heedful bench` prints, and [`Baseline`](super::Baseline)
/// reads.
pub const FORMAT_VERSION: u32 = 1;

/// How fast one workload ran.
#[derive(Debug, Clone, PartialEq)]
pub struct Measurement {
    /// The workload's name.
    pub name: String,
    /// The workload's [`fingerprint`](Workload::fingerprint).
    pub fingerprint: String,
    /// The useful operations of one layer.
    pub operations: u64,
    /// The bytes that one layer must touch.
    pub bytes: u64,
    /// The time of one layer, with its share of the step's planning.
    pub timing: Timing,
    /// How near the sampled rows were to the reference.
    pub accuracy: Comparison,
    /// Its speed over that of the first workload, if they were timed [in turns](measure_in_turns).
    pub ratio: Option<Ratio>,
    /// Its compute ceiling over that of f32.
    pub(super) over_f32: f64,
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
        let Ceilings { gflops, gbytes_per_s } = self.own_ceilings(ceilings);
        f64::max(self.gflops() / gflops, self.gbytes_per_s() / gbytes_per_s)
    }

    /// Whether the CPU multiplied it in the format that was chosen, and not in f32.
    pub fn has_narrow_products(&self) -> bool {
        self.over_f32 > 1.0
    }

    /// The device's `ceilings` as they bind it: 16-bit products have twice the rate of f32, and AMX
    /// 16 times, over the number of bf16 products that one of its own takes.
    pub fn own_ceilings(&self, ceilings: &Ceilings) -> Ceilings {
        Ceilings { gflops: ceilings.gflops * self.over_f32, ..*ceilings }
    }
}

/// Checks one step of each workload, and then has their steps take turns for about `budget` each.
///
/// A wrong result is not timed: it is a [`SelfCheck`](heedful::Error::SelfCheck) error.
/// All of them are in memory at once. One that fails leaves the others to be timed.
pub fn measure_in_turns<D: Backend>(
    runtime: &Runtime<D>,
    workloads: &[Workload],
    budget: Duration,
) -> Vec<Result<Measurement>> {
    let (mut steps, mut warm_ups) = (Vec::new(), Vec::new());
    let prepare = |workload: &Workload| -> Result<_> {
        let mut step = workload.load(runtime)?;
        let warm_up = time(|| step.run())?;
        let accuracy = step.verify()?;
        steps.push((step, workload.layers()));
        warm_ups.push(warm_up);
        Ok((steps.len() - 1, accuracy))
    };
    let prepared = Vec::from_iter(workloads.iter().map(prepare));
    let samples = take_turns(|turn| steps[turn].0.run(), &warm_ups, budget);

    let layer_ms = |turn: usize| -> Result<Vec<f64>> {
        let (times, layers) = (&samples.as_ref().map_err(Clone::clone)?[turn], steps[turn].1);
        Ok(times.iter().map(|time| 1e3 * time.as_secs_f64() / layers as f64).collect())
    };
    let finish = |(workload, ready): (&Workload, &Result<_>)| {
        let (turn, accuracy) = ready.clone()?;
        let (own, has_ratio) = (layer_ms(turn)?, turn > 0 && prepared[0].is_ok());
        Ok(Measurement {
            name: workload.name.clone(),
            fingerprint: workload.fingerprint(),
            operations: workload.operations(),
            bytes: workload.bytes(),
            timing: Timing::of(own.clone()),
            accuracy,
            over_f32: over_f32(runtime.device(), workload),
            ratio: if has_ratio { Some(Ratio::of(&own, &layer_ms(0)?)) } else { None },
        })
    };
    workloads.iter().zip(&prepared).map(finish).collect()
}
