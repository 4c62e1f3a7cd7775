//! One serving step, as a workloads file describes it and a report repeats it.

mod file;
mod row;
#[cfg(test)]
pub(super) mod tests;

use std::path::Path;

use heedful::{
    AnySpec, Attention, Backend, Bucket, Mask, Result, Runtime, Spec, ensure, hal::DeviceKind,
};
use serde::Serialize;

use super::{
    LoadedWorkload,
    attention::{AttentionWork, LoadedAttention},
    host_memory,
    linear::{LinearWork, LoadedLinear},
    sizes,
};

/// Room for threads' stacks, plans and the like.
const SPARE_BYTES: u128 = 32 << 20;

/// The layers and sequences of one step, checked and of a size that can be timed.
///
/// `docs/benchmarking.md` explains its keys in a workloads file.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Workload {
    /// The name that reports and `--only` use.
    pub name: String,
    /// The name of the workload in the same file that this one's speed is compared with.
    pub beside: Option<String>,
    /// The ratio of speeds that this one should reach, beside the other.
    pub at_least: Option<f64>,
    #[serde(flatten)]
    pub(super) work: Work,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub(super) enum Work {
    Attention(Box<AttentionWork>),
    Linear(LinearWork),
}

/// The same expression, whichever work a workload has.
macro_rules! either {
    ($workload:expr, $work:ident => $value:expr) => {
        match &$workload.work {
            Work::Attention($work) => $value,
            Work::Linear($work) => $value,
        }
    };
}

impl Workload {
    /// `layers` layers of one kind of attention, on sequences given as `[new tokens, keys]`.
    ///
    /// Each feature that `spec` turns on gets plausible values.
    pub fn new(
        name: &str,
        spec: Spec,
        mask: Mask,
        layers: usize,
        seqs: &[[usize; 2]],
    ) -> Result<Self> {
        let work = AttentionWork::new(spec, mask, layers, seqs)?.completed()?;
        Ok(Self::named(name, Work::Attention(work.into())))
    }

    pub(super) fn named(name: &str, work: Work) -> Self {
        Self { name: name.into(), beside: None, at_least: None, work }
    }

    /// The kind of layer.
    pub fn spec(&self) -> AnySpec {
        either!(self, work => work.spec().into())
    }

    /// How many layers a step runs.
    pub fn layers(&self) -> usize {
        either!(self, work => work.layers)
    }

    /// The smallest bucket that would hold the step.
    pub fn shape(&self) -> Bucket {
        sizes::shape(self.seqs())
    }

    /// The useful floating-point operations of one layer.
    pub fn operations(&self) -> u64 {
        either!(self, work => work.operations())
    }

    /// The bytes that one layer must touch, each counted once.
    pub fn bytes(&self) -> u64 {
        either!(self, work => work.bytes())
    }

    /// Writes one layer's inputs as a case file, for another library to run.
    pub fn save_case(&self, path: &Path) -> Result<()> {
        either!(self, work => work.case()?.write(path))
    }

    /// Refuses a workload that the device cannot serve or hold, without allocating for it.
    pub fn admit<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
        Attention::new(runtime, self.spec())?;
        let on_host = runtime.device().info().kind != DeviceKind::Accelerator;
        let [tensors, host] = either!(self, work => [work.tensor_bytes(), work.host_bytes()]);
        let needed = if on_host { tensors } else { 0 } + host + SPARE_BYTES;
        let available = host_memory::available_bytes().map_or(u128::MAX, u128::from);
        ensure!(
            needed <= available,
            "the step takes {needed} bytes of memory, but only {available} are free: use fewer \
             layers or shorter seqs"
        );
        Ok(())
    }

    /// Allocates and fills the tensors, and compiles the programs.
    pub fn load<D: Backend>(&self, runtime: &Runtime<D>) -> Result<Box<dyn LoadedWorkload>> {
        self.admit(runtime)?;
        Ok(match &self.work {
            Work::Attention(work) => Box::new(LoadedAttention::new(runtime, work)?),
            Work::Linear(work) => Box::new(LoadedLinear::new(runtime, work)?),
        })
    }

    fn seqs(&self) -> &[[usize; 2]] {
        either!(self, work => &work.seqs)
    }
}
