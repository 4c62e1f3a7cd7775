//! What WGSL programs may assume of a device.

/// The most that a program takes as parameters. Any device can bind a uniform at a multiple of it.
pub(super) const PARAMS_BYTES: usize = 256;

/// The size of a `vec4<u32>`. Bindings start at a multiple of it, and allocations end at one.
pub(super) const VECTOR_BYTES: usize = 16;

/// The features and sizes that WGSL programs may assume.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct WgpuLimits {
    /// Whether subgroup operations exist. A subgroup's size may differ from program to program.
    pub subgroups: bool,
    /// Whether programs may `enable f16`.
    pub f16: bool,
    /// Whether `unpack2x16float` keeps subnormals, which WGSL lets it flush to zero.
    pub unpacks_subnormals: bool,
    /// Workgroup memory.
    pub workgroup_bytes: usize,
    /// Invocations in a workgroup that has one axis.
    pub workgroup_threads: usize,
    /// Workgroups along each axis of a grid.
    pub grid_axis: u32,
    /// Inputs and outputs of one program, together.
    pub bindings: usize,
    /// The size of one binding. It is at most 2 GiB, so a `u32` can count its bytes.
    pub binding_bytes: usize,
    /// Whether the owner asked for [a program for each shape](super::WgpuBuilder::static_shapes).
    pub static_shapes: bool,
    pub(super) binding_alignment: usize,
    pub(super) buffer_bytes: usize,
}

impl WgpuLimits {
    pub(super) fn of(device: &wgpu::Device) -> Self {
        let (features, limits) = (device.features(), device.limits());
        let alignment = (limits.min_storage_buffer_offset_alignment as usize).max(VECTOR_BYTES);
        let aligned = |bytes: u64| (bytes.min(1 << 31) as usize / alignment).max(1) * alignment;
        let threads = limits.max_compute_invocations_per_workgroup;
        Self {
            subgroups: features.contains(wgpu::Features::SUBGROUP),
            f16: features.contains(wgpu::Features::SHADER_F16),
            unpacks_subnormals: true,
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            workgroup_threads: threads.min(limits.max_compute_workgroup_size_x) as usize,
            grid_axis: limits.max_compute_workgroups_per_dimension,
            bindings: limits.max_storage_buffers_per_shader_stage as usize,
            binding_bytes: aligned(
                limits.max_storage_buffer_binding_size.min(limits.max_buffer_size),
            ),
            static_shapes: false,
            binding_alignment: alignment,
            buffer_bytes: aligned(limits.max_buffer_size),
        }
    }
}
