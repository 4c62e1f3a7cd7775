//! WGSL source, the pipelines that it compiles to, and their launches.

use std::sync::{Mutex, PoisonError};

use pollster::block_on;
use wgpu::{BufferBindingType, BufferUsages};

use super::{
    Gpu, WgpuLimits, WgpuMemory,
    limits::{PARAMS_BYTES, VECTOR_BYTES},
    memory::locate,
};
use crate::{DeviceError, Launch, View, ViewMut};

/// A WGSL module with one compute entry point.
///
/// Its bindings are runtime-sized storage arrays in group 0, numbered from 0: the inputs, which
/// are `read`, then the outputs, which are `read_write`. It declares a `struct Params` of at most
/// 128 bytes, and the device adds a variable `params` of that type.
///
/// Compiling runs one workgroup on parameters and bindings that are all zeros.
#[derive(Debug, Clone)]
pub struct WgslSource {
    name: String,
    code: String,
    inputs: usize,
    outputs: usize,
    trusted: bool,
}

impl WgslSource {
    /// A module with this many inputs and outputs. Errors and profilers show `name`.
    pub fn new(name: &str, code: impl Into<String>, inputs: usize, outputs: usize) -> Self {
        Self { name: name.into(), code: code.into(), inputs, outputs, trusted: false }
    }

    /// Leaves out the zeroing of workgroup memory, and the counter that wgpu adds to each loop,
    /// which keeps drivers from unrolling it. Bounds are still checked.
    ///
    /// # Safety
    ///
    /// Every loop must end, and the program must write workgroup memory before it reads it.
    #[must_use]
    pub unsafe fn trusted(self) -> Self {
        Self { trusted: true, ..self }
    }

    /// The whole module, as a device with these limits compiles it.
    pub fn module(&self, limits: &WgpuLimits) -> String {
        let Self { code, inputs, outputs, .. } = self;
        if limits.immediates {
            format!("{code}\nvar<immediate> params: Params;\n")
        } else {
            let binding = inputs + outputs;
            format!("{code}\n@group(0) @binding({binding}) var<uniform> params: Params;\n")
        }
    }
}

/// A compute pipeline.
#[derive(Debug)]
pub struct WgpuProgram {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
    inputs: usize,
    outputs: usize,
}

impl WgpuProgram {
    pub(super) fn new(gpu: &Gpu, source: &WgslSource) -> Result<Self, DeviceError> {
        let WgslSource { ref name, inputs, outputs, .. } = *source;
        let (bindings, limit) = (inputs.saturating_add(outputs), gpu.limits.bindings);
        if bindings > limit {
            let message = format!("{name} has {bindings} bindings, but the limit is {limit}");
            return Err(DeviceError::Unsupported(message));
        }
        let module = parse(gpu, source)?;
        let program = gpu.guard(0, || {
            let layout = bind_group_layout(gpu, inputs, outputs);
            let immediate_size = if gpu.limits.immediates { PARAMS_BYTES as u32 } else { 0 };
            let pipeline_layout =
                gpu.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                    label: None,
                    bind_group_layouts: &[Some(&layout)],
                    immediate_size,
                });
            let pipeline = gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(name),
                layout: Some(&pipeline_layout),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: !source.trusted,
                },
                cache: None,
            });
            Self { pipeline, layout, inputs, outputs }
        });
        program.map_err(|error| match error {
            DeviceError::Invalid(log) => DeviceError::Compile(log),
            other => other,
        })
    }
}

fn parse(gpu: &Gpu, source: &WgslSource) -> Result<wgpu::ShaderModule, DeviceError> {
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: Some(&source.name),
        source: wgpu::ShaderSource::Wgsl(source.module(&gpu.limits).into()),
    };
    let mut checks = wgpu::ShaderRuntimeChecks::checked();
    checks.force_loop_bounding = !source.trusted;
    let mut log = Vec::new();
    let module = gpu.guard(0, || {
        // SAFETY: the only check that may be off is on loops, and whoever turned it off has
        // promised that they end.
        let module = unsafe { gpu.device.create_shader_module_trusted(descriptor, checks) };
        log = block_on(module.get_compilation_info()).messages;
        module
    });
    module.map_err(|error| match error {
        DeviceError::Invalid(summary) => DeviceError::Compile(
            log.into_iter().fold(summary, |text, entry| text + "\n" + &entry.message),
        ),
        other => other,
    })
}

fn bind_group_layout(gpu: &Gpu, inputs: usize, outputs: usize) -> wgpu::BindGroupLayout {
    let storage =
        (0..inputs + outputs).map(|i| BufferBindingType::Storage { read_only: i < inputs });
    let params = (!gpu.limits.immediates).then_some(BufferBindingType::Uniform);
    let entry = |(ty, binding)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let entries: Vec<_> = storage.chain(params).zip(0..).map(entry).collect();
    let descriptor = wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries };
    gpu.device.create_bind_group_layout(&descriptor)
}

/// The buffers that launches need, made once.
pub(super) struct Launcher {
    /// Carries the parameters on a device without immediates. The queue orders each write before
    /// the dispatch that is submitted next, so the lock is held across both.
    params: Option<Mutex<wgpu::Buffer>>,
    /// Stand in for an empty input and an empty output, which wgpu cannot bind.
    spares: [WgpuMemory; 2],
}

impl Launcher {
    pub fn new(gpu: &Gpu) -> Result<Self, DeviceError> {
        let descriptor = wgpu::BufferDescriptor {
            label: Some("heedful parameters"),
            size: PARAMS_BYTES as u64,
            usage: BufferUsages::UNIFORM | BufferUsages::COPY_DST,
            mapped_at_creation: false,
        };
        let uniform = || Mutex::new(gpu.device.create_buffer(&descriptor));
        let params = gpu.guard(PARAMS_BYTES, || (!gpu.limits.immediates).then(uniform))?;
        Ok(Self { params, spares: [spare(gpu)?, spare(gpu)?] })
    }

    pub fn spare_word(&self) -> View<'_, WgpuMemory> {
        View::new(&self.spares[0]).slice(0..4).expect("a spare holds many words")
    }

    /// Runs one workgroup on zeros.
    pub fn rehearse(&self, gpu: &Gpu, program: &WgpuProgram) -> Result<(), DeviceError> {
        let inputs = vec![View::new(&self.spares[0]); program.inputs];
        let mut memory = (0..program.outputs).map(|_| spare(gpu)).collect::<Result<Vec<_>, _>>()?;
        let mut outputs: Vec<_> = memory.iter_mut().map(ViewMut::new).collect();
        self.launch(gpu, program, Launch::new([1; 3], &inputs, &mut outputs, &()))
    }

    pub fn launch(
        &self,
        gpu: &Gpu,
        program: &WgpuProgram,
        launch: Launch<'_, '_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        check_shape(program, &launch, &gpu.limits)?;
        let mut params = [0; PARAMS_BYTES];
        params[..launch.params.len()].copy_from_slice(launch.params);
        let mut ranges = self.ranges(&launch, &gpu.limits)?;
        let uniform = self.params.as_ref();
        let uniform = uniform.map(|buffer| buffer.lock().unwrap_or_else(PoisonError::into_inner));
        ranges.extend(uniform.as_ref().map(|buffer| buffer.as_entire_buffer_binding()));
        let entry = |(range, binding)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(range),
        };
        let entries: Vec<_> = ranges.into_iter().zip(0..).map(entry).collect();

        gpu.guard(0, || {
            let layout = &program.layout;
            let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
            let mut encoder = gpu.device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(&program.pipeline);
            pass.set_bind_group(0, &gpu.device.create_bind_group(&descriptor), &[]);
            match &uniform {
                Some(buffer) => gpu.queue.write_buffer(buffer, 0, &params),
                None => pass.set_immediates(0, &params),
            }
            let [x, y, z] = launch.grid;
            pass.dispatch_workgroups(x, y, z);
            drop(pass);
            gpu.queue.submit([encoder.finish()]);
        })
    }

    fn ranges<'a>(
        &'a self,
        launch: &'a Launch<'_, '_, WgpuMemory>,
        limits: &WgpuLimits,
    ) -> Result<Vec<wgpu::BufferBinding<'a>>, DeviceError> {
        let [spare_input, spare_output] = &self.spares;
        let inputs = launch.inputs.iter().map(|&view| (view, spare_input));
        let outputs = launch.outputs.iter().map(|view| (view.as_view(), spare_output));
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
}

fn spare(gpu: &Gpu) -> Result<WgpuMemory, DeviceError> {
    WgpuMemory::zeroed(gpu, 16 * VECTOR_BYTES)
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
