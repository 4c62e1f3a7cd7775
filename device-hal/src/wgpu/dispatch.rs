//! A launch that has been checked and bound, and its encoding as wgpu's commands.

use std::ops::Range;

use wgpu::BufferUsages;

use super::{
    gpu::Gpu,
    limits::{PARAMS_BYTES, VECTOR_BYTES, WgpuLimits},
    memory::{WgpuMemory, locate, pieces},
    program::WgpuProgram,
};
use crate::{DeviceError, Launch, View, ViewMut};

/// It keeps its buffers alive, so it may be encoded after their owners have dropped them.
pub(super) struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    /// Where its views lie.
    views: Vec<(wgpu::Buffer, Range<usize>)>,
    grid: [u32; 3],
    params: [u8; PARAMS_BYTES],
}

impl Dispatch {
    /// `None` if the grid is empty. The bindings are made now, so that a bad one fails its own
    /// call and not a later submit.
    pub fn new(
        gpu: &Gpu,
        spares: &Spares,
        program: &WgpuProgram,
        launch: &Launch<'_, '_, WgpuMemory>,
    ) -> Result<Option<Self>, DeviceError> {
        if launch.grid.contains(&0) {
            return Ok(None);
        }
        check_shape(program, launch, &gpu.limits)?;
        let mut params = [0; PARAMS_BYTES];
        params[..launch.params.len()].copy_from_slice(launch.params);
        let ranges = ranges(launch, spares, &gpu.limits)?;
        let bindings = gpu.guard(0, || bind_group(gpu, &program.layout, ranges))?;
        let outputs = launch.outputs.iter().map(ViewMut::as_view);
        let views = launch.inputs.iter().copied().chain(outputs).flat_map(pieces);
        let views = views.map(|(buffer, bytes)| (buffer.clone(), bytes)).collect();
        let pipeline = program.pipeline.clone();
        Ok(Some(Self { pipeline, bindings, views, grid: launch.grid, params }))
    }

    /// Whether it reads or writes any of these bytes.
    pub fn uses(&self, buffer: &wgpu::Buffer, bytes: &Range<usize>) -> bool {
        let overlaps = |own: &Range<usize>| own.start < bytes.end && bytes.start < own.end;
        self.views.iter().any(|(own, range)| own == buffer && overlaps(range))
    }

    /// One workgroup, whose parameters and memory are all zeros.
    pub fn on_zeros(
        gpu: &Gpu,
        spares: &Spares,
        program: &WgpuProgram,
    ) -> Result<Option<Self>, DeviceError> {
        let inputs = vec![View::new(&spares.input); program.inputs];
        let mut memory = (0..program.outputs).map(|_| spare(gpu)).collect::<Result<Vec<_>, _>>()?;
        let mut outputs: Vec<_> = memory.iter_mut().map(ViewMut::new).collect();
        Self::new(gpu, spares, program, &Launch::new([1; 3], &inputs, &mut outputs, &()))
    }
}

/// Uniform memory for the parameters of a batch of dispatches: one buffer, unless it would be
/// larger than the device allows.
pub(super) struct Params {
    buffers: Vec<(wgpu::Buffer, wgpu::BindGroup)>,
    per_buffer: usize,
}

impl Params {
    pub fn new(gpu: &Gpu, dispatches: usize) -> Self {
        let per_buffer = dispatches.min(gpu.limits.buffer_bytes / PARAMS_BYTES).max(1);
        let buffer = |_| {
            let buffer = gpu.device.create_buffer(&wgpu::BufferDescriptor {
                label: Some("heedful parameters"),
                size: (per_buffer * PARAMS_BYTES) as u64,
                usage: BufferUsages::UNIFORM | BufferUsages::COPY_DST,
                mapped_at_creation: false,
            });
            let size = wgpu::BufferSize::new(PARAMS_BYTES as u64);
            let range = wgpu::BufferBinding { buffer: &buffer, offset: 0, size };
            let binding = bind_group(gpu, &gpu.params_layout, [range]);
            (buffer, binding)
        };
        Self { buffers: (0..dispatches.div_ceil(per_buffer)).map(buffer).collect(), per_buffer }
    }

    pub fn capacity(&self) -> usize {
        self.buffers.len() * self.per_buffer
    }

    /// Adds one pass to `encoder`, which must be submitted before this is used again.
    pub fn encode(&self, gpu: &Gpu, dispatches: &[Dispatch], encoder: &mut wgpu::CommandEncoder) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (some, (buffer, binding)) in dispatches.chunks(self.per_buffer).zip(&self.buffers) {
            let params: Vec<_> = some.iter().map(|dispatch| dispatch.params).collect();
            gpu.queue.write_buffer(buffer, 0, params.as_flattened());
            for (index, Dispatch { pipeline, bindings, grid, .. }) in some.iter().enumerate() {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, bindings, &[]);
                pass.set_bind_group(1, binding, &[(index * PARAMS_BYTES) as u32]);
                pass.dispatch_workgroups(grid[0], grid[1], grid[2]);
            }
        }
    }
}

/// Stand-ins for an empty input and an empty output, which wgpu cannot bind.
pub(super) struct Spares {
    input: WgpuMemory,
    output: WgpuMemory,
}

impl Spares {
    pub fn new(gpu: &Gpu) -> Result<Self, DeviceError> {
        Ok(Self { input: spare(gpu)?, output: spare(gpu)? })
    }

    pub fn word(&self) -> View<'_, WgpuMemory> {
        View::new(&self.input).slice(0..4).expect("a spare holds many words")
    }
}

fn spare(gpu: &Gpu) -> Result<WgpuMemory, DeviceError> {
    WgpuMemory::zeroed(gpu, 16 * VECTOR_BYTES)
}

fn bind_group<'a>(
    gpu: &Gpu,
    layout: &wgpu::BindGroupLayout,
    ranges: impl IntoIterator<Item = wgpu::BufferBinding<'a>>,
) -> wgpu::BindGroup {
    let entry = |(range, binding)| wgpu::BindGroupEntry {
        binding,
        resource: wgpu::BindingResource::Buffer(range),
    };
    let entries: Vec<_> = ranges.into_iter().zip(0..).map(entry).collect();
    let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
    gpu.device.create_bind_group(&descriptor)
}

fn ranges<'a>(
    launch: &'a Launch<'_, '_, WgpuMemory>,
    spares: &'a Spares,
    limits: &WgpuLimits,
) -> Result<Vec<wgpu::BufferBinding<'a>>, DeviceError> {
    let inputs = launch.inputs.iter().map(|&view| (view, &spares.input));
    let outputs = launch.outputs.iter().map(|view| (view.as_view(), &spares.output));
    let bind = |(view, spare): (View<'a, _>, &'a WgpuMemory)| match locate(view, limits) {
        None => Ok(spare.parts[0].buffer.as_entire_buffer_binding()),
        Some((range, binding)) if binding.held == view.byte_len() => Ok(range),
        Some((_, binding)) => Err(DeviceError::Unsupported(format!(
            "a view has {} bytes, but one binding holds only {} of them",
            view.byte_len(),
            binding.held
        ))),
    };
    let ranges = inputs.chain(outputs).map(bind).collect::<Result<Vec<_>, _>>()?;
    let (inputs, outputs) = ranges.split_at(launch.inputs.len());
    if outputs.iter().any(|output| inputs.iter().any(|input| input.buffer == output.buffer)) {
        let message = "an input and an output lie in one buffer, but wgpu needs them apart";
        return Err(DeviceError::Unsupported(message.into()));
    }
    Ok(ranges)
}

fn check_shape(
    program: &WgpuProgram,
    launch: &Launch<'_, '_, WgpuMemory>,
    limits: &WgpuLimits,
) -> Result<(), DeviceError> {
    let (given, wanted) =
        ([launch.inputs.len(), launch.outputs.len()], [program.inputs, program.outputs]);
    let (grid, axis, params) = (launch.grid, limits.grid_axis, launch.params.len());
    Err(DeviceError::Invalid(if given != wanted {
        format!("a launch has {given:?} inputs and outputs, but its program has {wanted:?}")
    } else if params > PARAMS_BYTES {
        format!("a launch has {params} bytes of parameters, but the limit is {PARAMS_BYTES}")
    } else if grid.iter().any(|&size| size > axis) {
        format!("a launch's grid is {grid:?}, but the limit of each axis is {axis}")
    } else {
        return Ok(());
    }))
}
