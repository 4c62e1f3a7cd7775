//! What CUDA programs may assume of a GPU.

/// What CUDA programs may assume.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CudaLimits {
    /// The compute capability, as in `sm_90`.
    pub sm: u32,
    /// The most shared memory that a block may ask for.
    pub shared_bytes: usize,
    /// Whether a program should have its grid compiled in, as on hardware with static shapes.
    /// Otherwise one program serves every grid.
    pub static_shapes: bool,
}
