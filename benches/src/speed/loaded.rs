//! A workload's tensors on a device.

use heedful::{Error, Result};
use heedful_conformance::Comparison;

/// A workload with random inputs in a device's memory. Each layer has tensors of its own, as in a
/// model, so that a layer does not find its keys or states in the processor's cache.
pub trait LoadedWorkload {
    /// Replaces the last plans.
    fn plan(&mut self) -> Result<()>;

    /// Queues every layer with the last plans. It neither allocates nor waits, so a CUDA graph can
    /// capture it.
    fn run_layers(&mut self) -> Result<()>;

    /// Waits for the device.
    fn sync(&self) -> Result<()>;

    /// Samples of the output beside the reference's, after a [`run`](Self::run).
    fn compare(&mut self) -> Result<Comparison>;

    /// Plans once, runs every layer, and waits for the device. This is what is timed.
    fn run(&mut self) -> Result<()> {
        self.plan()?;
        self.run_layers()?;
        self.sync()
    }

    /// Like [`compare`](Self::compare), but a wrong result is an [`Error::SelfCheck`].
    fn verify(&mut self) -> Result<Comparison> {
        let comparison @ Comparison { actual, expected, .. } = self.compare()?;
        if comparison.passed() {
            return Ok(comparison);
        }
        Err(Error::SelfCheck(format!(
            "the result is wrong: an element is {actual:?}, but the reference has {expected:?}"
        )))
    }
}

pub(super) fn unplanned() -> Error {
    Error::Invalid("the step has no plans: call plan before run_layers".into())
}
