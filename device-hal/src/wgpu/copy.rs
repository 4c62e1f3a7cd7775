//! Copies within one memory, at any offset and of any length.
//!
//! wgpu lets no command read and write one buffer, so the bytes pass through a spare one.

use super::{
    gpu::Gpu,
    memory::{Binding, WgpuMemory},
    program::{WgpuProgram, WgslSource},
    submit::Submitter,
};
use crate::{DeviceError, Handover, Launch, View, ViewMut};

const THREADS: usize = 64;
const WORD: usize = 4;

/// Bounds the spare buffer.
const STEP_BYTES: usize = 4 << 20;

/// A thread makes one word of the target, and keeps the bytes of it that the copy leaves out.
const COPY_BYTES: &str = "
    struct Params { source_at: u32, target_at: u32, bytes: u32 }
    @group(0) @binding(0) var<storage, read> source: array<u32>;
    @group(0) @binding(1) var<storage, read_write> words: array<u32>;

    @compute @workgroup_size(THREADS)
    fn main(@builtin(global_invocation_id) thread: vec3u) {
        let index = params.target_at / 4u + thread.x;
        if 4u * index >= params.target_at + params.bytes {
            return;
        }
        var word = words[index];
        for (var byte = 0u; byte < 4u; byte++) {
            // A byte before the target wraps to far past its end.
            let offset = 4u * index + byte - params.target_at;
            if offset < params.bytes {
                let at = params.source_at + offset;
                word = insertBits(word, source[at / 4u] >> (at % 4u * 8u), 8u * byte, 8u);
            }
        }
        words[index] = word;
    }";

pub(super) fn source() -> WgslSource {
    WgslSource::new("copy bytes", format!("const THREADS = {THREADS}u;{COPY_BYTES}"), 1, 1)
}

/// `program` is that of [`source`].
pub(super) fn within(
    gpu: &Gpu,
    submitter: &Submitter,
    program: &WgpuProgram,
    mut memory: ViewMut<'_, WgpuMemory>,
    bytes: usize,
    copies: &[(usize, usize)],
) -> Result<(), DeviceError> {
    for &start in copies.iter().flat_map(|(from, to)| [from, to]) {
        memory.as_view().slice(start..start.saturating_add(bytes))?;
    }
    if copies.is_empty() {
        return Ok(());
    }
    let limits = &gpu.limits;
    let grid_bytes = (limits.grid_axis as usize * THREADS - 1) * WORD;
    let most = STEP_BYTES.min(limits.binding_bytes).min(grid_bytes);
    let mut spare = WgpuMemory::zeroed(gpu, bytes.min(most))?;
    for &(from, to) in copies {
        let mut done = 0;
        while done < bytes {
            let rest = |start: usize| memory.as_view().slice(start + done..start + bytes);
            let [source, target] = [rest(from)?, rest(to)?].map(|view| Binding::of(view, limits));
            let step = most.min(source.held).min(target.held);
            let [from, to] = [from, to].map(|start| start + done..start + done + step);
            let held = ViewMut::new(&mut spare).slice(0..step)?;
            copy(gpu, submitter, program, memory.as_view().slice(from)?, held)?;
            let held = View::new(&spare).slice(0..step)?;
            copy(gpu, submitter, program, held, memory.reborrow().slice(to)?)?;
            done += step;
        }
    }
    submitter.push(gpu, None, Handover::BeforeUse)
}

/// Copies between views of one length, each of which one binding holds.
fn copy(
    gpu: &Gpu,
    submitter: &Submitter,
    program: &WgpuProgram,
    source: View<'_, WgpuMemory>,
    target: ViewMut<'_, WgpuMemory>,
) -> Result<(), DeviceError> {
    let [source_at, target_at] =
        [source, target.as_view()].map(|view| Binding::of(view, &gpu.limits).lead);
    let groups = (target_at % WORD + source.byte_len()).div_ceil(WORD * THREADS);
    let params = [source_at, target_at, source.byte_len()].map(|value| value as u32);
    let (inputs, outputs) = (&[source], &mut [target]);
    let mut launch = Launch::new([groups as u32, 1, 1], inputs, outputs, &params);
    launch.handover = Handover::WithNext;
    submitter.launch(gpu, program, launch)
}
