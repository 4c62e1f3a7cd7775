//! The device layer under Heedful: allocate, copy, compile and launch.
//!
//! Nothing here knows a head, a page or a mask. Implement [`Device`] to bring up new hardware;
//! the `heedful` crate validates every call before it reaches this unchecked layer.

mod cache;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod error;
mod memory;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod target;
#[cfg(feature = "wgpu")]
pub mod wgpu;

pub use cache::{CacheStats, ProgramCache};
pub use device::{Device, DeviceInfo, DeviceKind, Handover, Launch};
pub use error::{DeviceError, by_name, reserve, warn};
pub use memory::{Memory, View, ViewMut};
