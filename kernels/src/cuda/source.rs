//! Turns a key into a program: a prelude of constants and types, between fixed files.

use heedful_hal::cuda::CudaSource;
use heedful_shaders::cuda as shaders;

use super::{
    params,
    policy::{self, policy},
    program::Program,
    stored::{Stored, type_name},
    tiling::{Family, Tiling},
};
use crate::{Bucket, KernelKey};

/// Threads in a block of any kernel but attention's own.
pub const THREADS: usize = 128;
/// A bit for each value of a list's entries, so that one pass serves about 250,000.
const REPEATS_BYTES: usize = 32 << 10;

pub fn generate(key: &KernelKey) -> CudaSource {
    let KernelKey { spec, tile, .. } = key;
    let (program, tiling) = (Program::of(key), Tiling::new(spec, *tile));
    let (entry, kernel) = match (program, tiling.family) {
        (Program::Attend { .. }, Family::TensorCore) => {
            ("attend_tensor_core", shaders::TENSOR_CORE)
        }
        (Program::Attend { .. }, Family::General) => ("attend_general", shaders::GENERAL),
        (Program::Survey(_), _) => ("survey_masks", shaders::SURVEY),
        (Program::Repeats, _) => ("mark_repeats", shaders::REPEATS),
        (Program::Reduce, _) => ("reduce", shaders::REDUCE),
        (Program::Merge, _) => ("merge", shaders::MERGE),
        (Program::Append, _) => ("append", shaders::APPEND),
    };
    let (threads, shared_bytes) = match program {
        Program::Attend { .. } => (tiling.threads(), tiling.shared_bytes()),
        // Two pointers for each row.
        Program::Survey(_) => (THREADS, tile.rows * 2 * size_of::<u64>()),
        Program::Repeats => (THREADS, REPEATS_BYTES),
        Program::Reduce | Program::Merge | Program::Append => (THREADS, 0),
    };
    let [k, v] = Stored::both(spec);
    let (column_warps, warp_columns) = tiling.column_warps();

    let types = [("Q", type_name(spec.dtype)), ("K", k.name()), ("V", v.name())];
    let numbers = [
        ("Q_HEADS", spec.q_heads),
        ("KV_HEADS", spec.kv_heads),
        ("HEAD_DIM", spec.head_dim),
        ("V_DIM", spec.v_head_dim),
        ("PAGE_SIZE", spec.page_size.unwrap_or(0)),
        ("INDEX_BLOCK", spec.key_lists.map_or(0, |lists| lists.index_block)),
        ("TILE_ROWS", tile.rows),
        ("TILE_KEYS", tile.keys),
        ("SPAN_KEYS", policy::span_keys(spec)),
        ("COLUMN_WARPS", column_warps),
        ("WARP_COLUMNS", warp_columns),
        ("THREADS", threads),
        ("SHARED_BYTES", shared_bytes),
        ("CAPACITY", capacity(key)),
    ];
    let switches = [
        ("JOINS_SPANS", matches!(program, Program::Attend { joins_spans: true, .. })),
        ("IS_INVARIANT", spec.invariant),
        ("SCALES_LATE", params::scales_late(spec)),
        ("FOLDS_V", tiling.folds_v()),
        ("HAS_RANGES", spec.key_ranges.is_some()),
        ("HAS_SOFTCAP", spec.softcap),
        ("HAS_SINKS", spec.sinks),
        ("HAS_ALIBI", spec.alibi),
        ("HAS_MASK", spec.mask),
        ("HAS_BIAS", spec.bias),
    ];
    let text = Prelude::default().types(types).numbers(numbers).switches(switches).before(kernel);
    CudaSource::new(text, entry, threads as u32).with_shared_bytes(shared_bytes)
}

#[derive(Default)]
pub struct Prelude(String);

impl Prelude {
    pub fn types<const N: usize>(self, types: [(&str, String); N]) -> Self {
        self.with(types.map(|(name, of)| format!("using {name} = {of};\n")))
    }

    pub fn numbers<const N: usize>(self, numbers: [(&str, usize); N]) -> Self {
        self.with(numbers.map(|(name, value)| format!("constexpr int {name} = {value};\n")))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.with([format!("constexpr float {name} = {value:e}f;\n")])
    }

    pub fn switches<const N: usize>(self, switches: [(&str, bool); N]) -> Self {
        self.with(switches.map(|(name, value)| format!("constexpr bool {name} = {value};\n")))
    }

    /// The whole source.
    pub fn before(self, kernel: &str) -> String {
        [shaders::BASE, &self.0, kernel].concat()
    }

    fn with(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.0.extend(lines);
        self
    }
}

/// The items or tokens that a program takes: any number, unless its key holds a bucket.
fn capacity(key: &KernelKey) -> usize {
    let KernelKey { spec, tile, bucket, .. } = key;
    match Program::of(key).phase() {
        _ if *bucket == Bucket::default() => i32::MAX as usize,
        Some(phase) => policy(spec, tile.rows, tile.rows).bounds(spec, bucket, phase).items,
        None => bucket.tokens,
    }
}
