//! The CUDA device: one stream, and programs that NVRTC compiles at run time.
//!
//! Building needs no toolkit. Contexts, streams and pointers cross this API as raw handles, so the
//! host program may use any CUDA binding.

mod builder;
mod compiler;
mod device;
mod disk_cache;
mod driver;
mod flags;
mod graph;
mod library;
mod limits;
mod memory;
mod nvrtc;
mod program;
mod queue;
mod staging;
mod sys;
mod target;

pub use builder::CudaBuilder;
pub use device::Cuda;
pub use graph::CudaGraph;
pub use limits::CudaLimits;
pub use memory::{CudaBuffer, CudaMemory};
pub use program::{CudaProgram, CudaSource};
pub use target::CudaTarget;
