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

use super::{
    device::Wgpu,
    dispatch::Params,
    driver_check,
    gpu::Faults,
    limits::{Matrices, WgpuLimits},
    memory::WgpuMemory,
};
use crate::DeviceError;

/// Runs on the caller's device, with the features and limits that it was opened with.
///
/// Each call submits its work to `queue` before it returns, so that is ordered with the caller's
/// own. The device's callbacks are left as they are, so a lost device shows at the next wait.
pub fn adopt_device(device: wgpu::Device, queue: wgpu::Queue) -> Result<Wgpu, DeviceError> {
    adopt(device, queue, None)
}

/// As [`adopt_device`], and also uses cooperative matrices, whose sizes only `adapter` knows.
///
/// For those the device needs the features `EXPERIMENTAL_COOPERATIVE_MATRIX`, `SUBGROUP` and
/// `SHADER_F16`, and 32 KiB or more of workgroup memory.
pub fn adopt_device_of(
    adapter: &wgpu::Adapter,
    device: wgpu::Device,
    queue: wgpu::Queue,
) -> Result<Wgpu, DeviceError> {
    if adapter.get_info() != device.adapter_info() {
        return Err(DeviceError::Invalid("the device was not opened on this adapter".into()));
    }
    let matrices = Matrices::of(adapter, device.features());
    adopt(device, queue, matrices)
}

fn adopt(
    device: wgpu::Device,
    queue: wgpu::Queue,
    matrices: Option<Matrices>,
) -> Result<Wgpu, DeviceError> {
    let limits = WgpuLimits { matrices, ..WgpuLimits::of(device.features(), &device.limits()) };
    let wgpu = Wgpu::start(device, queue, Faults::default(), limits)?;
    wgpu.submitter.share_queue(&wgpu.gpu);
    driver_check::run(&wgpu.gpu, &wgpu.submitter)?;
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

/// Runs `work`, and adds all that this thread launched in it to `encoder`. Nothing is submitted, so
/// one submit can hold a whole step, with the caller's own passes between its layers.
///
/// A copy to or from the host, a compile or a wait within `work` is an error. So is a later copy to
/// memory that the work uses, as when a plan is refilled, until `encoder` is submitted or dropped.
///
/// ```no_run
/// # use heedful_hal::{DeviceError, wgpu::{Wgpu, v31::{self, wgpu}}};
/// # fn project(_: &mut wgpu::CommandEncoder, _: usize) {}
/// # fn attend(_: usize) -> Result<(), DeviceError> { Ok(()) }
/// # let heedful = Wgpu::new()?;
/// let (device, queue) = v31::handles(&heedful);
/// let mut encoder = device.create_command_encoder(&Default::default());
/// for layer in 0..32 {
///     project(&mut encoder, layer);
///     v31::record(&heedful, &mut encoder, || attend(layer))?;
/// }
/// queue.submit([encoder.finish()]);
/// # Ok::<(), DeviceError>(())
/// ```
pub fn record<T, E: From<DeviceError>>(
    device: &Wgpu,
    encoder: &mut wgpu::CommandEncoder,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let (result, dispatches) = device.submitter.record(work)?;
    if !dispatches.is_empty() {
        let gpu = &device.gpu;
        // When the encoder will run is unknown, so its parameters get memory of their own.
        gpu.guard(0, || Params::new(gpu, dispatches.len()).encode(gpu, &dispatches, encoder))?;
        device.recorded.add(gpu, encoder, dispatches)?;
    }
    result
}

/// The device and the queue that `device` runs on.
///
/// From now on each call submits its work before it returns, as on an adopted device.
pub fn handles(device: &Wgpu) -> (&wgpu::Device, &wgpu::Queue) {
    device.submitter.share_queue(&device.gpu);
    (&device.gpu.device, &device.gpu.queue)
}

/// The buffers that hold `memory`, in order. The last may have up to 15 bytes of padding.
pub fn buffers(memory: &WgpuMemory) -> impl Iterator<Item = &wgpu::Buffer> {
    memory.parts.iter().map(|part| &part.buffer)
}
