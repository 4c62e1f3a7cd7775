//! Device memory, which may take several buffers and be larger than one binding.

use std::ops::Range;

use wgpu::BufferUsages;

use super::{
    gpu::Gpu,
    limits::{VECTOR_BYTES, WgpuLimits},
};
use crate::{DeviceError, Memory, View};

/// More than any GPU holds.
const MAX_ALLOCATION: u64 = 1 << 40;

/// One or more wgpu buffers, addressed as one run of bytes. The default has none.
#[derive(Debug, Default)]
pub struct WgpuMemory {
    pub(super) parts: Vec<Part>,
    len: usize,
}

#[derive(Debug)]
pub(super) struct Part {
    /// Where the buffer lies in the memory. It may have padding after that.
    pub bytes: Range<usize>,
    pub buffer: wgpu::Buffer,
}

/// How a view appears to a program: bindings start only at aligned offsets, and have a size limit.
///
/// A launch takes only views that one binding holds whole. A program may read all of a binding,
/// but must leave the bytes outside the view as they are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Binding {
    /// The bytes of the binding that come before the view.
    pub lead: usize,
    /// How many of the view's bytes the binding holds.
    pub held: usize,
    /// The binding's size: a multiple of 16, or of 4 at the end of a buffer that the caller made.
    pub size: usize,
}

impl Binding {
    /// The binding that holds the start of `view`, and as much more of it as it can.
    pub fn of(view: View<'_, WgpuMemory>, limits: &WgpuLimits) -> Self {
        locate(view, limits).map(|(_, binding)| binding).unwrap_or_default()
    }

    /// Whether two views have a buffer in common. A launch cannot then read one and write the other.
    pub fn share_a_buffer(a: View<'_, WgpuMemory>, b: View<'_, WgpuMemory>) -> bool {
        pieces(a).any(|(buffer, _)| pieces(b).any(|(other, _)| buffer == other))
    }
}

/// `None` for an empty view, which needs no memory.
pub(super) fn locate<'a>(
    view: View<'a, WgpuMemory>,
    limits: &WgpuLimits,
) -> Option<(wgpu::BufferBinding<'a>, Binding)> {
    let (buffer, bytes) = pieces(view).next()?;
    let lead = bytes.start % limits.binding_alignment;
    let held = bytes.len().min(limits.binding_bytes - lead);
    let offset = (bytes.start - lead) as u64;
    let size = ((lead + held).next_multiple_of(VECTOR_BYTES) as u64).min(buffer.size() - offset);
    let range = wgpu::BufferBinding { buffer, offset, size: wgpu::BufferSize::new(size) };
    Some((range, Binding { lead, held, size: size as usize }))
}

/// The ranges of buffers that make up `view`, in order. None is empty.
pub(super) fn pieces(
    view: View<'_, WgpuMemory>,
) -> impl Iterator<Item = (&wgpu::Buffer, Range<usize>)> {
    let Range { start, end } = view.byte_range();
    view.memory().parts.iter().filter_map(move |Part { bytes, buffer }| {
        let (start, end) = (start.max(bytes.start), end.min(bytes.end));
        (start < end).then(|| (buffer, start - bytes.start..end - bytes.start))
    })
}

/// Refuses at once what a driver that commits memory lazily would grant a buffer at a time.
fn could_hold(gpu: &Gpu, bytes: usize) -> bool {
    match gpu.device.adapter_info().device_type {
        wgpu::DeviceType::Cpu => memmap2::MmapMut::map_anon(bytes).is_ok(),
        _ => bytes as u64 <= MAX_ALLOCATION,
    }
}

impl WgpuMemory {
    pub(super) fn zeroed(gpu: &Gpu, len: usize) -> Result<Self, DeviceError> {
        if len > gpu.limits.buffer_bytes && !could_hold(gpu, len) {
            return Err(DeviceError::OutOfMemory { bytes: len });
        }
        let part = |start: usize| {
            let bytes = start..len.min(start.saturating_add(gpu.limits.buffer_bytes));
            let descriptor = wgpu::BufferDescriptor {
                label: Some("heedful"),
                size: bytes.len().next_multiple_of(VECTOR_BYTES) as u64,
                usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
                mapped_at_creation: false,
            };
            Ok(Part { bytes, buffer: gpu.guard(len, || gpu.device.create_buffer(&descriptor))? })
        };
        let parts = (0..len).step_by(gpu.limits.buffer_bytes).map(part);
        Ok(Self { parts: parts.collect::<Result<_, DeviceError>>()?, len })
    }

    pub(super) fn adopt(
        buffers: impl IntoIterator<Item = wgpu::Buffer>,
    ) -> Result<Self, DeviceError> {
        let mut memory = Self { parts: Vec::new(), len: 0 };
        for (index, buffer) in buffers.into_iter().enumerate() {
            let invalid = |fault| Err(DeviceError::Invalid(format!("buffer {index} {fault}")));
            let (size, usage) = (buffer.size(), buffer.usage());
            if !usage.contains(BufferUsages::STORAGE) {
                return invalid(format!("has {usage:?}, but must have STORAGE"));
            }
            if !size.is_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT) {
                return invalid(format!("has {size} bytes, but must have a multiple of 4"));
            }
            let start = memory.len;
            let Some(end) = usize::try_from(size).ok().and_then(|size| start.checked_add(size))
            else {
                return invalid(format!("has {size} bytes, which this host cannot address"));
            };
            memory.len = end;
            memory.parts.push(Part { bytes: start..end, buffer });
        }
        Ok(memory)
    }
}

impl Memory for WgpuMemory {
    fn byte_len(&self) -> usize {
        self.len
    }
}
