//! The wgpu device: WGSL programs on any Vulkan, Metal or DirectX 12 adapter.
//!
//! Only [`v31`] names wgpu's own types, so that a later version of wgpu can stand beside it.

mod builder;
mod copy;
mod device;
mod dispatch;
mod driver_check;
mod gpu;
mod limits;
mod memory;
mod program;
mod recorded;
mod submit;
mod target;
mod transfer;
pub mod v31;

pub use builder::WgpuBuilder;
pub use device::Wgpu;
pub use limits::{Matrices, WgpuLimits};
pub use memory::{Binding, WgpuMemory};
pub use program::{WgpuProgram, WgslSource};
pub use target::WgpuTarget;
