//! What WGSL programs may assume of a device.

/// The most that a program takes as parameters. Any device can bind a uniform at a multiple of it.
pub(super) const PARAMS_BYTES: usize = 256;

/// The size of a `vec4<u32>`. Bindings start at a multiple of it, and allocations end at one.
pub(super) const VECTOR_BYTES: usize = 16;

/// The features and sizes that WGSL programs may assume.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WgpuLimits {
    /// Whether subgroup operations exist. A subgroup's size may differ from program to program.
    pub subgroups: bool,
    /// Whether programs may `enable f16`.
    pub f16: bool,
    /// Whether `unpack2x16float` keeps subnormals, which WGSL lets it flush to zero.
    pub unpacks_subnormals: bool,
    /// The cooperative matrices that programs may use, if any. They need subgroups and f16.
    pub matrices: Option<Matrices>,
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

/// Square matrices of f16 that a subgroup multiplies together, with sums in f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Matrices {
    /// Their rows and columns: 8 or 16.
    pub side: usize,
    /// The most threads that a subgroup may have.
    pub subgroup_threads: usize,
}

impl Matrices {
    pub(super) const FEATURES: wgpu::Features = wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX
        .union(wgpu::Features::SUBGROUP)
        .union(wgpu::Features::SHADER_F16);

    /// The largest that `adapter` has, if a device with `features` can use them.
    pub(super) fn of(adapter: &wgpu::Adapter, features: wgpu::Features) -> Option<Self> {
        use wgpu::CooperativeScalarType::{F16, F32};
        let offered = adapter.cooperative_matrix_properties();
        let is_offered = |&side: &u32| {
            offered.iter().any(|kind| {
                [kind.m_size, kind.n_size, kind.k_size] == [side; 3]
                    && (kind.ab_type, kind.cr_type) == (F16, F32)
                    && !kind.saturating_accumulation
            })
        };
        let side = [16, 8].into_iter().find(is_offered)? as usize;
        let subgroup_threads = adapter.get_info().subgroup_max_size as usize;
        features.contains(Self::FEATURES).then_some(Self { side, subgroup_threads })
    }

    /// The start of a module that uses them. It declares `SIDE`, `SUBGROUP_THREADS`, and the types
    /// `LeftMatrix`, `RightMatrix` and `SumMatrix`.
    pub fn prelude(self) -> String {
        let Self { side, subgroup_threads } = self;
        format!(
            "enable f16;\nenable wgpu_cooperative_matrix;\n\
             const SIDE = {side}u;\nconst SUBGROUP_THREADS = {subgroup_threads}u;\n\
             alias LeftMatrix = coop_mat{side}x{side}<f16, A>;\n\
             alias RightMatrix = coop_mat{side}x{side}<f16, B>;\n\
             alias SumMatrix = coop_mat{side}x{side}<f32, C>;\n"
        )
    }
}

impl WgpuLimits {
    /// Only the adapter knows its matrices, so these have none.
    pub(super) fn of(features: wgpu::Features, limits: &wgpu::Limits) -> Self {
        let alignment = (limits.min_storage_buffer_offset_alignment as usize).max(VECTOR_BYTES);
        let aligned = |bytes: u64| (bytes.min(1 << 31) as usize / alignment).max(1) * alignment;
        let threads = limits.max_compute_invocations_per_workgroup;
        Self {
            subgroups: features.contains(wgpu::Features::SUBGROUP),
            f16: features.contains(wgpu::Features::SHADER_F16),
            unpacks_subnormals: true,
            matrices: None,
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
