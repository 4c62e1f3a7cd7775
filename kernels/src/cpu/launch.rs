//! Launching a program with parameters that stay on the caller's stack.
//!
//! A launch on host memory borrows its outputs, so it has ended when it returns. Its parameter
//! block therefore need only hold an address.

use std::time::Duration;

use heedful_hal::{DeviceError, Launch, View, ViewMut, cpu::Block};

use super::CpuDevice;

/// Multiply-adds that a core does in about a microsecond.
const WORK_PER_MICROSECOND: usize = 35_000;

/// How large a launch is.
#[derive(Debug, Clone, Copy, Default)]
pub struct Size {
    pub blocks: usize,
    /// Its multiply-adds, or as many as would take the same time.
    pub work: usize,
}

/// How many threads `work` multiply-adds can keep busy for longer than it takes to wake them.
pub fn useful_threads(work: usize, wake_time: Duration) -> usize {
    work / WORK_PER_MICROSECOND / (wake_time.as_micros() as usize).max(1)
}

/// Refuses a number of blocks that no grid holds.
pub fn check_blocks(blocks: usize) -> Result<u32, DeviceError> {
    u32::try_from(blocks).map_err(|_| {
        let limit = u32::MAX;
        DeviceError::Unsupported(format!(
            "the batch needs {blocks} blocks of work, but the limit is {limit}: split the batch"
        ))
    })
}

/// Runs `program`, whose blocks get `params` from [`params_of`].
///
/// # Safety
///
/// As for [`Device::launch`](heedful_hal::Device::launch).
pub unsafe fn launch<D: CpuDevice, P: Sync>(
    device: &D,
    program: &D::Program,
    size: Size,
    inputs: &[View<'_>],
    outputs: &mut [ViewMut<'_>],
    params: &P,
) -> Result<(), DeviceError> {
    if size.blocks == 0 {
        return Ok(());
    }
    let address = std::ptr::from_ref(params).expose_provenance();
    let mut launch = Launch::new([check_blocks(size.blocks)?, 1, 1], inputs, outputs, &address);
    launch.useful_threads = useful_threads(size.work, device.limits().wake_time);
    // SAFETY: the contract is the caller's, and `params` outlives the launch.
    unsafe { device.launch(program, launch) }
}

/// # Safety
///
/// The block is one of a [`launch`] whose parameters were a `P`.
pub unsafe fn params_of<'a, P>(block: &Block<'a>) -> &'a P {
    // SAFETY: `launch` stored the address of a `P` that is borrowed until all blocks have ended.
    unsafe { &*std::ptr::with_exposed_provenance(bytemuck::pod_read_unaligned(block.params)) }
}
