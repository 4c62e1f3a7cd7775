//! CUDA C++ source. A program is [`BASE`], a prelude of constants and types, and one kernel.

macro_rules! files {
    ($($name:literal),+) => { concat!($(include_str!(concat!("../cuda/", $name)), "\n"),+) };
}

macro_rules! attention {
    ($name:literal) => {
        files!(
            "step.cuh",
            "state.cuh",
            "keys.cuh",
            "tiles.cuh",
            "streams.cuh",
            "softmax.cuh",
            "non_finite.cuh",
            "attend.cuh",
            $name
        )
    };
}

/// The inline PTX, the element types and the formats of K and V, which need no prelude.
pub const BASE: &str = files!("ptx.cuh", "elements.cuh", "formats.cuh");
/// Prefill and decode on tensor cores.
pub const TENSOR_CORE: &str = attention!("tensor_core.cu");
/// Prefill and decode for any types and head sizes.
pub const GENERAL: &str = attention!("general.cu");
/// Finds the tiles that a mask or a bias hides.
pub const SURVEY: &str = files!("step.cuh", "keys.cuh", "survey.cu");
/// Finds the entries that a key list repeats.
pub const REPEATS: &str = files!("step.cuh", "keys.cuh", "repeats.cu");
/// Joins the splits of a row's keys.
pub const REDUCE: &str = files!("step.cuh", "state.cuh", "reduce.cu");
/// Merges the caller's partial results.
pub const MERGE: &str = files!("merge.cu");
/// Writes new keys or values to a paged cache.
pub const APPEND: &str = files!("append.cu");
/// The gated delta rule.
pub const DELTA: &str = files!("recurrent.cuh", "delta.cu");
/// The causal convolution that comes before it.
pub const CONVOLUTION: &str = files!("recurrent.cuh", "convolution.cu");
