//! WGSL source, and the pipelines that it compiles to.

use pollster::block_on;
use wgpu::BufferBindingType;

use super::gpu::Gpu;
use crate::DeviceError;

const PARAMS: &str = "@group(1) @binding(0) var<uniform> params: Params;";

/// A WGSL module with one compute entry point.
///
/// Its bindings are runtime-sized storage arrays in group 0, numbered from 0: the inputs, which
/// are `read`, then the outputs, which are `read_write`. It declares a `struct Params` of at most
/// 256 bytes, and the device adds a variable `params` of that type.
///
/// Compiling runs one workgroup on parameters and bindings that are all zeros.
#[derive(Debug, Clone)]
pub struct WgslSource {
    name: String,
    code: String,
    inputs: usize,
    outputs: usize,
    trusted: bool,
    subgroups: bool,
}

impl WgslSource {
    /// A module with this many inputs and outputs. Errors and profilers show `name`.
    pub fn new(name: &str, code: impl Into<String>, inputs: usize, outputs: usize) -> Self {
        Self {
            name: name.into(),
            code: code.into(),
            inputs,
            outputs,
            trusted: false,
            subgroups: false,
        }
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

    /// Says that the module uses subgroups. The code itself must not `enable` them, since wgpu
    /// rejects that directive.
    #[must_use]
    pub fn with_subgroups(self) -> Self {
        Self { subgroups: true, ..self }
    }

    /// The whole module, as wgpu is given it.
    pub fn module(&self) -> String {
        format!("{}\n{PARAMS}\n", self.code)
    }

    /// The whole module in standard WGSL: [`module`](Self::module), after `enable subgroups;` if it
    /// uses them.
    pub fn text(&self) -> String {
        let directive = if self.subgroups { "enable subgroups;\n" } else { "" };
        directive.to_owned() + &self.module()
    }
}

/// A compute pipeline.
#[derive(Debug)]
pub struct WgpuProgram {
    pub(super) pipeline: wgpu::ComputePipeline,
    pub(super) layout: wgpu::BindGroupLayout,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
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
            let storage = |i| BufferBindingType::Storage { read_only: i < inputs };
            let layout = bind_group_layout(&gpu.device, (0..bindings).map(storage));
            let pipeline_layout =
                gpu.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                    label: None,
                    bind_group_layouts: &[Some(&layout), Some(&gpu.params_layout)],
                    immediate_size: 0,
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
        source: wgpu::ShaderSource::Wgsl(source.module().into()),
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

/// One uniform buffer holds many launches' parameters, so its offset is dynamic.
pub(super) fn bind_group_layout(
    device: &wgpu::Device,
    buffers: impl IntoIterator<Item = BufferBindingType>,
) -> wgpu::BindGroupLayout {
    let entry = |(ty, binding)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset: ty == BufferBindingType::Uniform,
            min_binding_size: None,
        },
        count: None,
    };
    let entries: Vec<_> = buffers.into_iter().zip(0..).map(entry).collect();
    let descriptor = wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries };
    device.create_bind_group_layout(&descriptor)
}
