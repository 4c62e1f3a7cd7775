//! WGSL source. WGSL has no imports, so a kernel is a list of files, to be joined after a prelude
//! of constants.

const ADDRESS: &str = include_str!("../wgsl/address.wgsl");
const ATTEND: &str = include_str!("../wgsl/attend.wgsl");
const DECODE_BODY: &str = include_str!("../wgsl/decode.wgsl");
const FORMATS: &str = include_str!("../wgsl/formats.wgsl");
const LOAD: &str = include_str!("../wgsl/load.wgsl");
const OUTPUT: &str = include_str!("../wgsl/output.wgsl");
const RESULT: &str = include_str!("../wgsl/result.wgsl");
const SOFTMAX: &str = include_str!("../wgsl/softmax.wgsl");
const WORK: &str = include_str!("../wgsl/work.wgsl");

/// Tiled flash attention.
pub const PREFILL: &[&str] =
    &[ADDRESS, FORMATS, SOFTMAX, WORK, LOAD, ATTEND, include_str!("../wgsl/prefill.wgsl")];

/// Split-key attention for one token, on a device with subgroups.
pub const DECODE_WITH_SUBGROUPS: &[&str] = &decode(include_str!("../wgsl/subgroups.wgsl"));

/// Split-key attention for one token, on any device.
pub const DECODE: &[&str] = &decode(include_str!("../wgsl/baseline.wgsl"));

/// Turns the states that attention leaves into its result.
pub const REDUCE: &[&str] =
    &[ADDRESS, FORMATS, SOFTMAX, WORK, OUTPUT, RESULT, include_str!("../wgsl/reduce.wgsl")];

/// Joins partial results that the caller gives.
pub const MERGE: &[&str] =
    &[ADDRESS, FORMATS, SOFTMAX, OUTPUT, RESULT, include_str!("../wgsl/merge.wgsl")];

/// Writes new keys or values to a paged cache.
pub const APPEND: &[&str] = &[ADDRESS, FORMATS, OUTPUT, include_str!("../wgsl/append.wgsl")];

/// Copies part of a tensor that no one binding holds.
pub const STAGE: &[&str] = &[ADDRESS, FORMATS, include_str!("../wgsl/stage.wgsl")];

const fn decode(threads: &'static str) -> [&'static str; 8] {
    [ADDRESS, FORMATS, SOFTMAX, WORK, LOAD, ATTEND, threads, DECODE_BODY]
}
