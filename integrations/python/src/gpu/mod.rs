//! A CUDA device that works on PyTorch's streams.

mod plans;
mod slots;

use std::{
    path::PathBuf,
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
};

use heedful::{Runtime, hal::cuda::Cuda};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::error::Result;

/// One GPU, in the primary context that PyTorch uses too.
#[pyclass(frozen, module = "heedful._native")]
pub struct Gpu {
    pub index: usize,
    /// The device has one stream at a time. A call holds this only while it queues its work.
    state: Mutex<State>,
}

pub struct State {
    pub runtime: Runtime<Cuda>,
    plans: Vec<plans::Planned>,
    slots: slots::Slots,
}

#[pymethods]
impl Gpu {
    #[new]
    fn new(index: usize, nvrtc_dirs: Vec<PathBuf>) -> Result<Self> {
        let builder = Cuda::builder().index(index);
        let cuda = nvrtc_dirs.into_iter().fold(builder, |builder, dir| builder.nvrtc_dir(dir));
        let (runtime, (plans, slots)) = (Runtime::new(cuda.build()?), Default::default());
        Ok(Self { index, state: Mutex::new(State { runtime, plans, slots }) })
    }
}

pub struct Stream<'a> {
    pub gpu: &'a Gpu,
    /// A `CUstream`.
    pub handle: usize,
}

impl<'a> Stream<'a> {
    /// The GPU, with its work going to this stream. It is called without the GIL.
    pub fn enter(&self) -> Result<MutexGuard<'a, State>> {
        let state = self.gpu.state.lock().unwrap_or_else(PoisonError::into_inner);
        let stream = ptr::with_exposed_provenance_mut(self.handle);
        // SAFETY: the handle is PyTorch's current stream on this GPU, and PyTorch never destroys a
        // stream. The lock keeps other threads out, and PyTorch waits before it starts a capture.
        unsafe { state.runtime.device().set_stream(stream) }?;
        Ok(state)
    }
}

impl State {
    /// Nothing can be allocated or sent from the host while a graph is being captured.
    pub fn check_uncaptured(&self, fault_and_cure: &str) -> Result<()> {
        if self.runtime.device().is_captured()? {
            let message = format!("a CUDA graph is being captured, but {fault_and_cure}");
            return Err(PyRuntimeError::new_err(message).into());
        }
        Ok(())
    }
}

const NOT_WARMED_UP: &str = "this call is new: make it once before, with the same shapes and plan";
