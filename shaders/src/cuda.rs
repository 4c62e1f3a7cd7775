//! CUDA C++ source. A program is [`BASE`], a prelude of constants and types, and one kernel.

macro_rules! files {
    ($($name:literal),+) => { concat!($(include_str!(concat!("../cuda/", $name)), "\n"),+) };
}

/// The inline PTX and the element types, which need no prelude.
pub const BASE: &str = files!("ptx.cuh", "elements.cuh");
/// Prefill and decode on tensor cores.
pub const TENSOR_CORE: &str = files!("step.cuh", "tiles.cuh", "tensor_core.cu");
/// Prefill and decode for any types and head sizes.
pub const GENERAL: &str = files!("step.cuh", "tiles.cuh", "general.cu");
/// Joins the splits that decode leaves.
pub const REDUCE: &str = files!("step.cuh", "reduce.cu");
/// Merges the caller's partial results.
pub const MERGE: &str = files!("merge.cu");
/// Writes new keys or values to a paged cache.
pub const APPEND: &str = files!("append.cu");
