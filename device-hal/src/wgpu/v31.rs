//! Sharing a device, its queue and its buffers with a program that uses wgpu 31.
//!
//! ```no_run
//! use heedful_hal::{DeviceError, View, wgpu::v31::{self, wgpu}};
//!
//! fn share(device: wgpu::Device, qkv: wgpu::Buffer) -> Result<(), DeviceError> {
//!     let device = v31::adopt_device(device.clone(), device.queue())?;
//!     let qkv = v31::adopt_buffers([qkv])?;
//!     let q = View::new(&qkv).slice(0..4096)?;
//!     Ok(())
//! }
//! ```

/// The version of wgpu that this module's types come from.
pub use wgpu;

use super::{Faults, Wgpu, WgpuMemory, driver_check};
use crate::DeviceError;

/// Runs on the caller's device, with the features and limits that it was opened with.
///
/// Launches are submitted to `queue` at once, so they are ordered with the caller's own work.
/// The device's callbacks are left as they are, so a lost device shows at the next wait.
pub fn adopt_device(device: wgpu::Device, queue: wgpu::Queue) -> Result<Wgpu, DeviceError> {
    let wgpu = Wgpu::start(device, queue, Faults::default())?;
    driver_check::run(&wgpu)?;
    Ok(wgpu)
}

/// The caller's buffers, end to end, as one memory. Nothing is copied.
///
/// Each must have `STORAGE` usage, and a size that is a multiple of 4. Reading and writing from
/// the host need `COPY_SRC` and `COPY_DST` as well.
pub fn adopt_buffers(
    buffers: impl IntoIterator<Item = wgpu::Buffer>,
) -> Result<WgpuMemory, DeviceError> {
    WgpuMemory::adopt(buffers)
}

/// The device and the queue that `device` runs on.
pub fn handles(device: &Wgpu) -> (&wgpu::Device, &wgpu::Queue) {
    (&device.gpu.device, &device.gpu.queue)
}

/// The buffers that hold `memory`, in order. The last may have up to 15 bytes of padding.
pub fn buffers(memory: &WgpuMemory) -> impl Iterator<Item = &wgpu::Buffer> {
    memory.parts.iter().map(|part| &part.buffer)
}
