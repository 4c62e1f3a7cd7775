//! Launching a program with parameters that stay on the caller's stack.
//!
//! A launch on host memory borrows its outputs, so it has ended when it returns. Its parameter
//! block therefore need only hold an address, and the parameters may borrow the inputs.

use std::time::Duration;

use heedful_hal::{
    Device, DeviceError, Launch, ViewMut,
    cpu::{Block, CpuLimits, CpuSource},
};

/// Multiply-adds that a core does in about a microsecond.
const WORK_PER_MICROSECOND: usize = 35_000;

/// A device that runs CPU programs on host memory.
pub trait CpuDevice: Device<Source = CpuSource, Memory = [u8], Limits = CpuLimits> {}

impl<D: Device<Source = CpuSource, Memory = [u8], Limits = CpuLimits>> CpuDevice for D {}

/// How large a launch is.
#[derive(Debug, Clone, Copy, Default)]
pub struct Size {
    pub blocks: usize,
    /// The most threads that are worth waking for it.
    pub threads: usize,
}

impl Size {
    /// `work` is its multiply-adds, or as many as would take the same time.
    pub fn new(limits: &CpuLimits, blocks: usize, work: usize) -> Self {
        Self { blocks, threads: useful_threads(work, limits.wake_time) }
    }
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
/// As for [`Device::launch`].
pub unsafe fn launch<D: CpuDevice, P: Sync>(
    device: &D,
    program: &D::Program,
    size: Size,
    outputs: &mut [ViewMut<'_>],
    params: &P,
) -> Result<(), DeviceError> {
    if size.blocks == 0 {
        return Ok(());
    }
    let address = std::ptr::from_ref(params).expose_provenance();
    let launch = Launch::new([check_blocks(size.blocks)?, 1, 1], &[], outputs, &address);
    // SAFETY: the contract is the caller's, and `params` outlives the launch.
    unsafe { device.launch(program, Launch { useful_threads: size.threads, ..launch }) }
}

/// # Safety
///
/// The block is one of a [`launch`] whose parameters were a `P`.
pub unsafe fn params_of<'a, P>(block: &Block<'a>) -> &'a P {
    // SAFETY: `launch` stored the address of a `P` that is borrowed until all blocks have ended.
    unsafe { &*std::ptr::with_exposed_provenance(bytemuck::pod_read_unaligned(block.params)) }
}
