//! CUDA devices that work on PyTorch's streams.

mod checks;
mod graphs;

use std::{
    any::Any,
    path::PathBuf,
    ptr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use heedful::{
    PlanCache, Runtime,
    dynamic::{AnyDevice, DeviceName},
    hal::cuda::Cuda,
};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::{
    error::Result,
    library::ask,
    step::{Plans, StepRecord},
};

/// They are never closed, since a captured graph may use their programs at any time.
static GPUS: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

/// One GPU, in the primary context that PyTorch uses too.
struct Gpu {
    name: DeviceName,
    plans: Arc<Plans>,
    /// The device has one stream at a time. A call holds this only while it queues its work.
    state: Mutex<State>,
}

struct State {
    graphs: Vec<graphs::Captured>,
    /// The graphs' plans of linear attention, each with its spec and batch.
    state_plans: Vec<Box<dyn Any + Send>>,
    checks: checks::Checks,
}

fn gpus() -> MutexGuard<'static, Vec<&'static Gpu>> {
    GPUS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The GPUs on which a graph has captured this step.
pub fn with_graphs_of(step: &StepRecord) -> Vec<DeviceName> {
    let mut open = gpus().clone();
    open.retain(|gpu| gpu.state().graphs.iter().any(|kept| kept.belongs_with(step)));
    open.into_iter().map(|gpu| gpu.name).collect()
}

impl Gpu {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn named(py: Python<'_>, name: DeviceName) -> Result<&'static Self> {
        let find = |gpus: &[&'static Self]| gpus.iter().copied().find(|gpu| gpu.name == name);
        if let Some(gpu) = find(&gpus()) {
            return Ok(gpu);
        }
        // Python may let another thread run, so the lock is not held across this.
        let dirs: Vec<PathBuf> = ask(py, "nvrtc_dirs", ())?.extract()?;
        let mut gpus = gpus();
        if find(&gpus).is_none() {
            let builder = Cuda::builder().index(name.index);
            let cuda =
                dirs.into_iter().fold(builder, |builder, dir| builder.nvrtc_dir(dir)).build()?;
            let checks = checks::Checks::new(&cuda)?;
            let state = State { graphs: Vec::new(), state_plans: Vec::new(), checks }.into();
            let plans = PlanCache::new(&Runtime::new(AnyDevice::new(cuda))).into();
            gpus.push(Box::leak(Box::new(Self { name, plans, state })));
        }
        Ok(find(&gpus).expect("it has just been opened"))
    }
}

/// PyTorch's current stream on a GPU.
#[derive(Clone, Copy)]
pub struct Stream {
    gpu: &'static Gpu,
    /// A `CUstream`.
    handle: usize,
    pub is_captured: bool,
}

impl Stream {
    pub fn current(py: Python<'_>, device: DeviceName) -> Result<Self> {
        let (handle, is_captured) = ask(py, "current_stream", (device.index,))?.extract()?;
        Ok(Self { gpu: Gpu::named(py, device)?, handle, is_captured })
    }

    pub fn plans(self) -> Arc<Plans> {
        Arc::clone(&self.gpu.plans)
    }

    /// Sends the GPU's work here, and reports any fault that earlier work has found in its inputs.
    pub fn enter(self) -> Result<Queue> {
        let state = self.gpu.state();
        let runtime = self.gpu.plans.runtime();
        let cuda: &Cuda = runtime.device().downcast_ref().expect("it was opened as one");
        cuda.check_flags()?;
        // SAFETY: the handle is PyTorch's current stream on this GPU, so it lives until the call
        // returns, and the queue leaves it before then. The lock keeps other threads out.
        unsafe { cuda.set_stream(ptr::with_exposed_provenance_mut(self.handle)) }?;
        Ok(Queue { runtime, cuda, state, is_captured: self.is_captured })
    }
}

/// A GPU, while one call queues its work.
pub struct Queue {
    runtime: &'static Runtime<AnyDevice>,
    cuda: &'static Cuda,
    state: MutexGuard<'static, State>,
    is_captured: bool,
}

impl Queue {
    /// Nothing can be allocated or sent from the host while a graph is being captured.
    pub fn check_uncaptured(&self, fault_and_cure: &str) -> Result<()> {
        if self.is_captured {
            let message = format!("a CUDA graph is being captured, but {fault_and_cure}");
            return Err(PyRuntimeError::new_err(message).into());
        }
        Ok(())
    }

    pub fn check_may_prepare(&self) -> Result<()> {
        self.check_uncaptured(
            "this call is new: make it once before, with the same shapes and plan",
        )
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // The caller may destroy its stream next. A driver that fails here fails the next call too.
        let _ = self.cuda.leave_stream();
    }
}
