//! Copies between the host and the device, at any offset and of any length.

use std::{ops::Range, sync::mpsc};

use wgpu::BufferUsages;

use super::{
    gpu::Gpu,
    memory::{Binding, WgpuMemory, pieces},
    program::{WgpuProgram, WgslSource},
    submit::Submitter,
};
use crate::{DeviceError, Launch, View, ViewMut};

/// wgpu copies only whole words.
const WORD: usize = 4;

/// Bounds the mappable memory that one copy takes.
const STEP_BYTES: usize = 32 << 20;

const PATCH_WORD: &str = "
    struct Params { index: u32, mask: u32, bits: u32 }
    @group(0) @binding(0) var<storage, read_write> words: array<u32>;

    @compute @workgroup_size(1)
    fn main() {
        words[params.index] = (words[params.index] & ~params.mask) | params.bits;
    }";

pub(super) fn patch_source() -> WgslSource {
    WgslSource::new("patch a word", PATCH_WORD, 0, 1)
}

/// `program` is that of [`patch_source`].
pub(super) fn write(
    gpu: &Gpu,
    submitter: &Submitter,
    program: &WgpuProgram,
    mut target: ViewMut<'_, WgpuMemory>,
    data: &[u8],
) -> Result<(), DeviceError> {
    check_lengths(data.len(), target.byte_len())?;
    let start = target.as_view().byte_range().start;
    let head = (start.next_multiple_of(WORD) - start).min(data.len());
    let tail = data.len() - (data.len() - head) % WORD;
    for edge in [0..head, tail..data.len()].into_iter().filter(|edge| !edge.is_empty()) {
        patch(gpu, submitter, program, target.reborrow().slice(edge.clone())?, &data[edge])?;
    }

    let mut rest = &data[head..tail];
    for (buffer, bytes) in steps(gpu, target.as_view().slice(head..tail)?) {
        let (step, later) = rest.split_at(bytes.len());
        gpu.guard(step.len(), || gpu.queue.write_buffer(buffer, bytes.start as u64, step))?;
        rest = later;
        if !rest.is_empty() {
            // Lets wgpu free this step's staging memory as soon as the copy is done.
            gpu.guard(0, || gpu.queue.submit([]))?;
        }
    }
    Ok(())
}

/// Writes bytes that lie within one word.
fn patch(
    gpu: &Gpu,
    submitter: &Submitter,
    program: &WgpuProgram,
    target: ViewMut<'_, WgpuMemory>,
    data: &[u8],
) -> Result<(), DeviceError> {
    let lead = Binding::of(target.as_view(), &gpu.limits).lead;
    let (mut mask, mut bits) = ([0; WORD], [0; WORD]);
    mask[lead % WORD..][..data.len()].fill(0xff);
    bits[lead % WORD..][..data.len()].copy_from_slice(data);
    let params = [(lead / WORD) as u32, u32::from_le_bytes(mask), u32::from_le_bytes(bits)];
    let outputs = &mut [target];
    submitter.launch(gpu, program, Launch::new([1; 3], &[], outputs, &params))
}

pub(super) fn read(
    gpu: &Gpu,
    source: View<'_, WgpuMemory>,
    data: &mut [u8],
) -> Result<(), DeviceError> {
    check_lengths(source.byte_len(), data.len())?;
    let mut done = 0;
    for (buffer, bytes) in steps(gpu, source) {
        read_step(gpu, buffer, bytes.start, &mut data[done..done + bytes.len()])?;
        done += bytes.len();
    }
    if data.is_empty() { gpu.wait() } else { Ok(()) }
}

fn read_step(
    gpu: &Gpu,
    buffer: &wgpu::Buffer,
    start: usize,
    data: &mut [u8],
) -> Result<(), DeviceError> {
    let lead = start % WORD;
    let size = (lead + data.len()).next_multiple_of(WORD) as u64;
    let (sender, mapped) = mpsc::channel();
    let staging = gpu.guard(data.len(), || {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let staging = gpu.device.create_buffer(&descriptor);
        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(buffer, (start - lead) as u64, &staging, 0, size);
        gpu.queue.submit([encoder.finish()]);
        staging.map_async(wgpu::MapMode::Read, .., move |result| drop(sender.send(result)));
        staging
    })?;
    gpu.wait()?;
    // Another thread's wait may be the one that runs the callback.
    if mapped.recv() != Ok(Ok(())) {
        return Err(gpu.faults.lose("its memory can no longer be read"));
    }
    let bytes = staging.get_mapped_range(..).map_err(|error| gpu.faults.lose(error))?;
    data.copy_from_slice(&bytes[lead..lead + data.len()]);
    Ok(())
}

/// Cuts `view` into ranges of buffers that are each small enough to stage.
fn steps<'a>(
    gpu: &Gpu,
    view: View<'a, WgpuMemory>,
) -> impl Iterator<Item = (&'a wgpu::Buffer, Range<usize>)> {
    let step = STEP_BYTES.min(gpu.limits.buffer_bytes / 2);
    pieces(view).flat_map(move |(buffer, Range { start, end })| {
        (start..end).step_by(step).map(move |start| (buffer, start..end.min(start + step)))
    })
}

fn check_lengths(from: usize, to: usize) -> Result<(), DeviceError> {
    if from == to {
        return Ok(());
    }
    Err(DeviceError::Invalid(format!("cannot copy {from} bytes to a range of {to}")))
}
