//! Where a call runs.

use pyo3::prelude::*;

use crate::{
    array::Location,
    gpu::{Gpu, Stream},
    runtime::Runtime,
};

/// Python's `heedful._places.Place`.
#[derive(FromPyObject)]
pub enum Place<'py> {
    Cpu(Bound<'py, Runtime>),
    /// With the handle of the stream that PyTorch is using on it.
    Gpu(Bound<'py, Gpu>, usize),
}

/// A [`Place`] that can be used without the GIL.
pub enum Device<'a> {
    Cpu(&'a Runtime),
    Gpu(Stream<'a>),
}

impl Place<'_> {
    pub fn device(&self) -> Device<'_> {
        match self {
            Self::Cpu(runtime) => Device::Cpu(runtime.get()),
            Self::Gpu(gpu, handle) => Device::Gpu(Stream { gpu: gpu.get(), handle: *handle }),
        }
    }

    /// Where the call's arrays must be.
    pub fn location(&self) -> Location {
        match self {
            Self::Cpu(_) => Location::Host,
            Self::Gpu(gpu, _) => Location::Gpu(gpu.get().index),
        }
    }
}
