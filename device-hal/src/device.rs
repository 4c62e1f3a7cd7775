//! The [`Device`] trait.

use std::ops::DerefMut;

use crate::{DeviceError, Memory, View, ViewMut};

/// Something that holds memory and runs programs.
///
/// Work is ordered as on one queue: each call sees the effects of the calls before it. A device
/// may return before the work is done; only [`read`](Self::read) and [`sync`](Self::sync) wait.
///
/// # Duties
///
/// The trait is safe to implement, but kernels index memory without checks on the strength of what
/// it says. A device that breaks one of these can make them read or write out of bounds, even if
/// it has no `unsafe` of its own but for passing on a launch:
///
/// - [`limits`](Self::limits) is true of the hardware that runs the programs, and never changes.
/// - A buffer from [`alloc`](Self::alloc) has the size that was asked for, shares no byte with
///   other memory, and always dereferences to the same bytes.
/// - [`write`](Self::write) and [`copy_within`](Self::copy_within) store just the bytes that they
///   are given, just where they are told, or fail. Kernels trust the indices that are written so.
/// - [`compile`](Self::compile) gives the program of its source, and [`launch`](Self::launch) runs
///   that program once for each block, on the views and parameters that it is given.
/// - Memory that queued work uses stays valid until that work is done.
///
/// `heedful` checks what can be checked from outside: the size of the buffers that it allocates,
/// and the bounds of each view whenever it is used.
pub trait Device: Send + Sync + Sized + 'static {
    /// What [`compile`](Self::compile) takes: WGSL, CUDA C++, a function pointer, a graph.
    type Source;
    /// A compiled program, ready to launch.
    type Program: Send + Sync;
    /// Memory that the device can address, ours or the caller's.
    type Memory: Memory + ?Sized;
    /// Memory that this device allocated. It may be dropped while work on it is still queued.
    type Buffer: DerefMut<Target = Self::Memory> + Send + Sync;
    /// What a writer of `Source` must know: instruction sets, features and sizes.
    type Limits;

    /// Describes the device to people, and to files that depend on it.
    fn info(&self) -> &DeviceInfo;

    /// Describes the device to the code that generates its programs.
    fn limits(&self) -> &Self::Limits;

    /// Allocates exactly `bytes` zeroed bytes. Zero is a valid size.
    fn alloc(&self, bytes: usize) -> Result<Self::Buffer, DeviceError>;

    /// Copies `data` to `target`, which has the same length. Any offset and length is valid.
    fn write(&self, target: ViewMut<'_, Self::Memory>, data: &[u8]) -> Result<(), DeviceError>;

    /// Waits for earlier work, then copies `source` to `data`, which has the same length.
    fn read(&self, source: View<'_, Self::Memory>, data: &mut [u8]) -> Result<(), DeviceError>;

    /// Copies `bytes` bytes from the first offset of each pair to the second, within `memory`.
    ///
    /// Any offset and length is valid. No target overlaps a source or another target. The default
    /// goes through the host, and so waits; a device that can should queue the copies instead.
    fn copy_within(
        &self,
        mut memory: ViewMut<'_, Self::Memory>,
        bytes: usize,
        copies: &[(usize, usize)],
    ) -> Result<(), DeviceError> {
        let mut data = Vec::new();
        for &(from, to) in copies {
            let source = memory.as_view().slice(from..from.saturating_add(bytes))?;
            data.resize(bytes, 0);
            self.read(source, &mut data)?;
            self.write(memory.reborrow().slice(to..to.saturating_add(bytes))?, &data)?;
        }
        Ok(())
    }

    /// Does all the work that a launch needs first, so that the first launch is like any other.
    fn compile(&self, source: &Self::Source) -> Result<Self::Program, DeviceError>;

    /// Queues one run of `program`, without allocating device memory or waiting.
    ///
    /// # Safety
    ///
    /// Given this grid, these views and these parameters, the program must stay inside the views,
    /// write only to the outputs, and never write the same byte from two blocks.
    unsafe fn launch(
        &self,
        program: &Self::Program,
        launch: Launch<'_, '_, Self::Memory>,
    ) -> Result<(), DeviceError>;

    /// Waits until all queued work is done, and reports its faults.
    fn sync(&self) -> Result<(), DeviceError>;

    /// How many calls to [`compile`](Self::compile) were served from a cache on disk.
    fn disk_hits(&self) -> u64 {
        0
    }
}

/// One run of a program: a grid of independent blocks, views and a parameter block.
#[derive(Debug)]
pub struct Launch<'a, 'm, M: Memory + ?Sized> {
    /// Blocks along each axis. If any is zero, nothing runs.
    pub grid: [u32; 3],
    /// Memory that the program reads, in its binding order.
    pub inputs: &'a [View<'a, M>],
    /// Memory that the program writes and may read. It is bound after the inputs.
    pub outputs: &'a mut [ViewMut<'m, M>],
    /// Plain data that is passed by value.
    pub params: &'a [u8],
    /// A hint: the work is too small to repay waking more host threads than this.
    pub useful_threads: usize,
    /// A hint for a device that gives its driver several launches at a time.
    pub handover: Handover,
}

/// How long a device may keep a launch from its driver. The order of work never changes.
///
/// A launch with an empty grid runs nothing, but its hint applies to the launches being kept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Handover {
    /// It should start now.
    #[default]
    Now,
    /// Another launch follows at once.
    WithNext,
    /// It is short, and may wait until anything could observe it.
    BeforeUse,
}

impl<'a, 'm, M: Memory + ?Sized> Launch<'a, 'm, M> {
    /// A launch that may use the whole device.
    pub fn new(
        grid: [u32; 3],
        inputs: &'a [View<'a, M>],
        outputs: &'a mut [ViewMut<'m, M>],
        params: &'a impl bytemuck::NoUninit,
    ) -> Self {
        let params = bytemuck::bytes_of(params);
        Self { grid, inputs, outputs, params, useful_threads: usize::MAX, handover: Handover::Now }
    }
}

/// The sort of hardware behind a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceKind {
    /// The host's own cores.
    Cpu,
    /// A GPU or another accelerator.
    Accelerator,
    /// An accelerator's interface served by software. Its timings say nothing of real hardware.
    Emulated,
}

/// A device's description.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The family, such as `cpu`, `wgpu` or `cuda`.
    pub backend: String,
    /// The hardware's own name.
    pub name: String,
    /// The sort of hardware.
    pub kind: DeviceKind,
    /// What else decides the code that runs: a driver's version, or a CPU's SIMD level.
    pub driver: String,
    /// Limits and features worth showing to a person, as names and values.
    pub details: Vec<(String, String)>,
}

impl DeviceInfo {
    /// A description with no details.
    pub fn new(backend: &str, name: &str, kind: DeviceKind, driver: &str) -> Self {
        let (backend, name, driver) = (backend.into(), name.into(), driver.into());
        Self { backend, name, kind, driver, details: Vec::new() }
    }

    /// Adds a detail.
    #[must_use]
    pub fn with_detail(mut self, name: &str, value: impl ToString) -> Self {
        self.details.push((name.into(), value.to_string()));
        self
    }
}
