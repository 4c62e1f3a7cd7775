//! Any workload's tensors on a device.

use heedful::{Attention, Backend, Result, Runtime, ensure, hal::DeviceKind};
use heedful_conformance::Comparison;

use super::{
    Workload, attention::LoadedAttention, host_memory, linear::LoadedLinear, timing::Timed,
    workload::Work,
};

/// Room for threads' stacks, plans and the like.
const SPARE_BYTES: u128 = 32 << 20;

/// A workload with random inputs in a device's memory. Each layer has tensors of its own, as in a
/// model, so that a layer does not find its keys or states in the processor's cache.
pub struct LoadedWorkload<D: Backend>(Box<dyn Timed<D>>);

impl<D: Backend> LoadedWorkload<D> {
    /// Refuses a workload that the device cannot serve or hold, without allocating for it.
    pub fn admit(runtime: &Runtime<D>, workload: &Workload) -> Result<()> {
        Attention::new(runtime, workload.spec())?;
        let on_host = runtime.device().info().kind != DeviceKind::Accelerator;
        let [tensors, host] = workload.memory();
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
    pub fn new(runtime: &Runtime<D>, workload: &Workload) -> Result<Self> {
        Self::admit(runtime, workload)?;
        Ok(Self(match &workload.work {
            Work::Attention(work) => Box::new(LoadedAttention::new(runtime, work)?),
            Work::Linear(work) => Box::new(LoadedLinear::new(runtime, work)?),
        }))
    }

    /// Plans once, runs every layer, and waits for the device. This is what is timed.
    pub fn run(&mut self) -> Result<()> {
        self.0.run()
    }

    /// The first part of [`run`](Self::run). It replaces the last plans.
    pub fn plan(&mut self) -> Result<()> {
        self.0.plan()
    }

    /// Queues every layer with the last plans. It neither allocates nor waits, so a CUDA graph can
    /// capture it.
    pub fn run_layers(&mut self) -> Result<()> {
        self.0.run_layers()
    }

    /// Compares samples of the output with the reference, after a [`run`](Self::run). A wrong
    /// result is an [`Error::SelfCheck`](heedful::Error::SelfCheck).
    pub fn verify(&mut self) -> Result<Comparison> {
        self.0.verify()
    }
}
