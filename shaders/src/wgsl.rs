//! WGSL source. WGSL has no imports, so a kernel is a list of files, to be joined after a prelude
//! of constants.

macro_rules! files {
    ($($name:literal),+) => {
        &[$(include_str!(concat!("../wgsl/", $name, ".wgsl"))),+]
    };
}

/// The files named, and then what all attention kernels share.
macro_rules! attention {
    ($($name:literal),+) => {
        files!(
            $($name),+, "address", "dtypes", "formats", "softmax", "work", "inputs", "load",
            "attend", "visibility", "scores", "non_finite"
        )
    };
}

/// Tiled flash attention.
pub const PREFILL: &[&str] = attention!("prefill");

/// The same, on cooperative matrices.
pub const MATRIX_PREFILL: &[&str] = attention!("matrix", "halves");

/// Split-key attention for one token, on a device with subgroups.
pub const DECODE_WITH_SUBGROUPS: &[&str] = attention!("decode", "subgroups");

/// Split-key attention for one token, on any device.
pub const DECODE: &[&str] = attention!("decode", "baseline");

/// Turns the states that attention leaves into its result.
pub const REDUCE: &[&str] =
    files!("address", "dtypes", "softmax", "work", "output", "result", "join", "reduce");

/// Joins partial results that the caller gives.
pub const MERGE: &[&str] =
    files!("address", "dtypes", "softmax", "output", "result", "join", "merge");

/// Writes new keys or values to a paged cache of plain elements.
pub const APPEND: &[&str] = files!("address", "dtypes", "exact", "output", "slots", "append");

/// Writes new keys or values to a paged cache of blocks, or with scales.
pub const QUANTIZE: &[&str] =
    files!("address", "dtypes", "formats", "exact", "output", "slots", "quantize");

/// Drops the entries that copies of key lists repeat.
pub const REPEATS: &[&str] = files!("address", "dtypes", "repeats");

/// Copies part of a tensor that has no binding.
pub const STAGE: &[&str] = files!("address", "dtypes", "work", "stage");

/// Copies a stage to part of a tensor that has no binding.
pub const UNSTAGE: &[&str] = files!("address", "dtypes", "output", "unstage");

/// The gated delta rule.
pub const DELTA: &[&str] = files!("address", "dtypes", "recurrent", "delta");

/// The causal convolution that comes before it.
pub const CONVOLUTION: &[&str] = files!("address", "dtypes", "recurrent", "convolution");
