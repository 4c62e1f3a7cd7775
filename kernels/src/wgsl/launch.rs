//! Launches that fit any device: long grids are folded, and large tensors are taken by windows.

use std::ops::Range;

use bytemuck::{NoUninit, Pod, Zeroable};
use heedful_hal::{
    Device, DeviceError, Handover, Launch, View, ViewMut,
    wgpu::{Binding, WgpuLimits, WgpuMemory, WgslSource},
};

use super::tiling::WORD_THREADS;
use crate::{Compiled, DType, Operand};

/// Windows resets a GPU that spends two seconds on a dispatch. This many multiply-adds take a third
/// of a second at 100 GFLOP/s, and still give a large GPU hundreds of workgroups.
pub const MAX_MULTIPLY_ADDS: usize = 1 << 34;

/// The most elements that one launch of an append or a merge reads, so that it is short.
pub const MAX_READS: usize = 1 << 28;

/// A device that these kernels run on.
pub trait WgslDevice:
    Device<Source = WgslSource, Memory = WgpuMemory, Limits = WgpuLimits>
{
}

impl<D: Device<Source = WgslSource, Memory = WgpuMemory, Limits = WgpuLimits>> WgslDevice for D {}

/// A program on its device.
pub struct Kernel<'a, D: WgslDevice> {
    pub device: &'a D,
    program: &'a D::Program,
}

impl<'a, D: WgslDevice> Kernel<'a, D> {
    pub fn new<S>(device: &'a D, compiled: &'a Compiled<D, S>) -> Self {
        Self { device, program: &compiled.program }
    }

    /// Queues at least `groups` workgroups, of which the kernel must ignore the rest. The device
    /// may keep them until [`hand_over`](Self::hand_over).
    ///
    /// # Safety
    ///
    /// As for [`Device::launch`].
    pub unsafe fn launch(
        &self,
        groups: usize,
        inputs: &[View<'_, WgpuMemory>],
        output: ViewMut<'_, WgpuMemory>,
        params: &impl NoUninit,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_to(groups, inputs, &mut [output], params) }
    }

    /// The same, with any number of outputs.
    ///
    /// # Safety
    ///
    /// As for [`Device::launch`].
    pub unsafe fn launch_to(
        &self,
        groups: usize,
        inputs: &[View<'_, WgpuMemory>],
        outputs: &mut [ViewMut<'_, WgpuMemory>],
        params: &impl NoUninit,
    ) -> Result<(), DeviceError> {
        let width = self.device.limits().grid_axis as usize;
        let grid = [groups.min(width) as u32, groups.div_ceil(width) as u32, 1];
        let mut launch = Launch::new(grid, inputs, outputs, params);
        launch.handover = Handover::WithNext;
        // SAFETY: the caller vouches for the program on these arguments.
        unsafe { self.device.launch(self.program, launch) }
    }

    /// Ends an operation's launches, so that together they cost at most one submit.
    pub fn hand_over(&self, handover: Handover) -> Result<(), DeviceError> {
        let mut launch = Launch::new([0; 3], &[], &mut [], &());
        launch.handover = handover;
        // SAFETY: an empty grid runs nothing.
        unsafe { self.device.launch(self.program, launch) }
    }

    /// Writes `rows` rows of `output` with a kernel built on `output.wgsl`, a window at a time.
    ///
    /// # Safety
    ///
    /// With the parameters that `params` makes, the kernel must stay inside `inputs`, and name
    /// only distinct rows of `output`.
    pub unsafe fn write_rows<P: NoUninit>(
        &self,
        rows: usize,
        inputs: &[View<'_, WgpuMemory>],
        output: &mut Output<'_>,
        params: impl Fn(WidePlacement, RowThreads) -> P,
    ) -> Result<(), DeviceError> {
        let (row_threads, threads) = (output.row_threads, rows * output.row_threads);
        let mut done = 0;
        while let Some(window) = Window::at(output.view.as_view(), done, self.device.limits()) {
            let shares = RowThreads {
                end: window.end(),
                row_threads: row_threads as u32,
                threads: threads as u32,
            };
            let params = params(window.placement(0, output.strides), shares);
            let view = output.view.reborrow().slice(window.bytes.clone())?;
            // SAFETY: `output.wgsl` drops each word that is outside the window, and changes only
            // the bytes of its own row. The caller vouches for the rest.
            unsafe { self.launch(threads.div_ceil(WORD_THREADS), inputs, view, &params) }?;
            done = window.bytes.end;
        }
        Ok(())
    }
}

/// A tensor that is written. Its strides are in bytes.
pub struct Output<'a> {
    view: ViewMut<'a, WgpuMemory>,
    strides: [usize; 3],
    /// Unless it is in parts, the most words that one row touches.
    row_threads: usize,
}

impl<'a> Output<'a> {
    pub fn new(operand: Operand<ViewMut<'a, WgpuMemory>>, dtype: DType) -> Self {
        let strides = operand.strides.map(|stride| stride * dtype.size());
        let start = operand.view.as_view().byte_range().start;
        let is_aligned = strides.iter().chain([&start]).all(|bytes| bytes.is_multiple_of(4));
        let lead = if is_aligned { 0 } else { 4 - dtype.size() };
        let row_threads = (lead + operand.shape[3] * dtype.size()).div_ceil(4);
        Self { view: operand.view, strides, row_threads }
    }

    /// Gives each row a thread for each of `parts`, if it has parts, and not for each word.
    pub fn in_parts(self, parts: Option<usize>) -> Self {
        Self { row_threads: parts.unwrap_or(self.row_threads), ..self }
    }

    /// Attention's outputs, each with the `writes_lse` of `result.wgsl`.
    pub fn results(
        out: Operand<ViewMut<'a, WgpuMemory>>,
        lse: Option<Operand<ViewMut<'a, WgpuMemory>>>,
        dtype: DType,
    ) -> [Option<(Self, u32)>; 2] {
        [Some((Self::new(out, dtype), 0)), lse.map(|lse| (Self::new(lse, DType::F32), 1))]
    }
}

/// The parameters that say how a launch of [`Kernel::write_rows`] shares out its rows.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowThreads {
    end: u32,
    row_threads: u32,
    threads: u32,
}

/// The low words, then the high words, of a tensor's address and its three strides.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct WidePlacement([[u32; 4]; 2]);

/// As much of a view as one binding holds.
pub struct Window {
    /// Counted from the start of the view.
    pub bytes: Range<usize>,
    lead: usize,
}

impl Window {
    /// The window that starts at byte `start` of `view`, or `None` at its end.
    pub fn at(view: View<'_, WgpuMemory>, start: usize, limits: &WgpuLimits) -> Option<Self> {
        let Binding { lead, held, .. } =
            Binding::of(view.slice(start..view.byte_len()).ok()?, limits);
        (held > 0).then_some(Self { bytes: start..start + held, lead })
    }

    /// Where the window ends in its binding.
    pub fn end(&self) -> u32 {
        (self.lead + self.bytes.len()) as u32
    }

    /// Places a tensor that starts at byte `origin` of the view. That may be before the binding.
    pub fn placement(&self, origin: usize, strides: [usize; 3]) -> WidePlacement {
        let address = ((self.lead + origin) as u64).wrapping_sub(self.bytes.start as u64);
        let [a, b, c] = strides.map(|stride| stride as u64);
        WidePlacement([0, 32].map(|shift| [address, a, b, c].map(|value| (value >> shift) as u32)))
    }
}
