//! Which tiles fit a device, and how prefill shares out its workgroup memory.
//!
//! The sizes here mirror the `var<workgroup>` declarations of the shaders.

use heedful_hal::{
    DeviceError,
    wgpu::{Matrices, WgpuLimits},
};

use crate::{DType, KvFormat, Role, Spec, Tile};

/// The attention kernels' inputs and their one output.
pub const ATTEND_BINDINGS: usize = 8;

/// The workgroup of the kernels in which each thread makes one word.
pub const WORD_THREADS: usize = 128;

/// That of latent attention.
const MAX_HEAD_DIM: usize = 576;

/// A `vec4<f32>`.
pub const QUAD_BYTES: usize = 16;

/// A thread takes 4 rows and 4 keys, so these have 64 to 256 threads.
const PREFILL_TILES: [Tile; 6] = [
    Tile::new(32, 64),
    Tile::new(64, 64),
    Tile::new(16, 128),
    Tile::new(32, 32),
    Tile::new(64, 32),
    Tile::new(16, 64),
];

/// The subgroups of the matrix kernel, each of which has one matrix's rows, and the keys of its tile.
const MATRIX_BANDS: [usize; 2] = [4, 2];
const MATRIX_KEYS: usize = 32;

/// Its registers hold this many columns of the output, and its workgroups this much memory.
const MAX_MATRIX_COLUMNS: usize = 256;
const MAX_MATRIX_BYTES: usize = 48 << 10;

/// Decode has a thread for each key.
const DECODE_KEYS: [usize; 3] = [128, 64, 256];

/// Each row of a group takes 12 of a decode thread's registers. Larger groups fill prefill's tile.
const MAX_DECODE_ROWS: usize = 8;

/// A token alone pays in registers for the room that others might share.
const MAX_DECODE_TOKENS: usize = 4;

/// Each quad of the output that a prefill thread holds takes 16 registers.
const COMFORTABLE_COLUMNS: usize = 4;
const MAX_COLUMNS: usize = 9;

/// More workgroup memory than this would leave too few workgroups on a core to hide latency.
const MAX_WORKGROUP_BYTES: usize = 32 << 10;

/// Slices of K that are shallower than this would spend their time at barriers.
const MIN_DEPTH_OCTS: usize = 4;

/// A row's top rank and its NaN flag.
const ROW_BYTES: usize = 8;

pub fn octs(dim: usize) -> usize {
    dim.div_ceil(8)
}

/// The quads of one row's softmax state.
fn state_quads(spec: &Spec) -> usize {
    2 * octs(spec.v_head_dim) + 1
}

/// The states of one token's rows for one split.
pub fn slot_bytes(spec: &Spec) -> usize {
    spec.q_heads * state_quads(spec) * QUAD_BYTES
}

/// Whether workgroup memory holds Q, and whether K and V, as f16. That takes half the room, and is
/// done only where it is exact.
pub fn held_as_f16(spec: &Spec, limits: &WgpuLimits) -> [bool; 2] {
    let fits = |dtype, format| {
        let is_short = matches!(dtype, DType::F16 | DType::F8E4M3 | DType::F8E5M2 | DType::I8);
        limits.f16 && is_short && format == KvFormat::Elements
    };
    let kv = fits(spec.k_dtype, spec.k_format) && fits(spec.v_dtype, spec.v_format);
    [fits(spec.dtype, KvFormat::Elements), kv]
}

/// The marks of `visibility.wgsl`, and the flag of `non_finite.wgsl`.
fn mark_bytes(spec: &Spec, keys: usize) -> usize {
    let is_sparse = spec.key_ranges.is_some() || spec.key_lists.is_some() || spec.mask || spec.bias;
    2 * QUAD_BYTES + if is_sparse { keys * size_of::<u32>() } else { QUAD_BYTES }
}

/// How much of Q, K and V prefill has in workgroup memory at a time.
#[derive(Debug, Clone, Copy)]
pub struct Slices {
    pub q_is_resident: bool,
    pub depth_octs: usize,
    pub v_keys: usize,
}

impl Slices {
    /// The largest slices that fit, if any do.
    pub fn fit(spec: &Spec, tile: Tile, limits: &WgpuLimits) -> Option<Self> {
        let [q_quad, kv_quad] = held_as_f16(spec, limits).map(|half| QUAD_BYTES >> u8::from(half));
        let (k_octs, v_quads) = (octs(spec.head_dim), 2 * octs(spec.v_head_dim));
        let fixed = tile.rows / 4 * (tile.keys + 1) * QUAD_BYTES
            + tile.rows * ROW_BYTES
            + mark_bytes(spec, tile.keys);
        let room = limits.workgroup_bytes.min(MAX_WORKGROUP_BYTES).checked_sub(fixed)?;

        let fit = |q_is_resident: bool, deepest: usize| {
            let depth_octs = k_octs.div_ceil(k_octs.div_ceil(deepest));
            let q_octs = if q_is_resident { k_octs } else { depth_octs };
            let kv_quads = room.checked_sub(tile.rows * (2 * q_octs + 1) * q_quad)? / kv_quad;
            let v_keys = 1 << (kv_quads / v_quads).min(tile.keys).checked_ilog2()?;
            let holds_keys = tile.keys * (2 * depth_octs + 1) <= kv_quads;
            holds_keys.then_some(Self { q_is_resident, depth_octs, v_keys })
        };
        let depths = || (MIN_DEPTH_OCTS.min(k_octs)..=k_octs).rev();
        [true, false]
            .into_iter()
            .find_map(|resident| depths().find_map(|depth| fit(resident, depth)))
    }
}

/// The tile of `matrix.wgsl`, if that can serve `spec`. No other kernel is given this tile.
///
/// Its weights are f16, which is too coarse for the tolerance of f32 queries.
pub fn matrix_tile(spec: &Spec, limits: &WgpuLimits) -> Option<Tile> {
    let Matrices { side, subgroup_threads } = limits.matrices?;
    let [k_dim, v_dim] = [spec.head_dim, spec.v_head_dim].map(|dim| dim.next_multiple_of(side));
    let fits = |&Tile { rows, keys }: &Tile| {
        let (threads, k_pitch, key_pitch) = (rows / side * subgroup_threads, k_dim + 8, keys + 8);
        let halves = rows * (k_pitch + key_pitch) + (keys * k_pitch).max(v_dim * key_pitch);
        let flags = rows * ROW_BYTES + mark_bytes(spec, keys) + QUAD_BYTES;
        // The products, and at most these sizes, exponents and peaks.
        let words = rows * (keys + 4) + threads + 2 * keys + 3 * rows;
        let bytes = 2 * halves + words * size_of::<f32>() + flags;
        // Each key needs a thread to stage it, and each thread a key to score.
        (keys..=limits.workgroup_threads.min(rows / 4 * keys)).contains(&threads)
            && bytes <= limits.workgroup_bytes.min(MAX_MATRIX_BYTES)
    };
    let serves = spec.dtype != DType::F32 && v_dim <= MAX_MATRIX_COLUMNS;
    MATRIX_BANDS
        .into_iter()
        .map(|bands| Tile::new(bands * side, MATRIX_KEYS))
        .find(fits)
        .filter(|_| serves)
}

/// The tiles that fit the device, the default first. Prefill's last is always the plain kernel's.
/// Decode has none if prefill does its work.
pub fn candidates(spec: &Spec, role: Role, limits: &WgpuLimits) -> Vec<Tile> {
    match role {
        Role::Prefill => prefill_candidates(spec, limits),
        // The two kernels round differently, so one must serve every cut of an invariant prompt.
        // With key lists that is so anyway, since each token is alone.
        Role::Decode if spec.invariant && spec.key_lists.is_none() => Vec::new(),
        Role::Decode => {
            let tiles = DECODE_KEYS.map(|keys| Tile::new(spec.group_size(), keys));
            tiles.into_iter().filter(|&tile| decode_fits(spec, tile, limits)).collect()
        }
        _ => Vec::new(),
    }
}

fn prefill_candidates(spec: &Spec, limits: &WgpuLimits) -> Vec<Tile> {
    let v_quads = 2 * octs(spec.v_head_dim);
    let columns = |tile: &Tile| v_quads.div_ceil(tile.keys / 4);
    let fits = |tile: &Tile| {
        tile.rows / 4 * (tile.keys / 4) <= limits.workgroup_threads
            && columns(tile) <= MAX_COLUMNS
            && Slices::fit(spec, *tile, limits).is_some()
    };
    let mut tiles: Vec<_> = PREFILL_TILES.into_iter().filter(fits).collect();
    let has_idle_threads = |tile: &Tile| v_quads < tile.keys / 4;
    tiles.sort_by_key(|tile| (columns(tile).max(COMFORTABLE_COLUMNS), has_idle_threads(tile)));
    let matrix = matrix_tile(spec, limits);
    matrix.into_iter().chain(tiles.into_iter().filter(|&tile| Some(tile) != matrix)).collect()
}

fn decode_fits(spec: &Spec, Tile { rows, keys }: Tile, limits: &WgpuLimits) -> bool {
    let (row_quads, slices) = (rows.div_ceil(4), keys / octs(spec.v_head_dim));
    let queries = rows * 2 * octs(spec.head_dim);
    let quads = queries + keys * row_quads + (slices * state_quads(spec)).max(keys);
    rows <= MAX_DECODE_ROWS
        && slices > 0
        && keys <= limits.workgroup_threads
        && quads * QUAD_BYTES + 4 * row_quads * ROW_BYTES + mark_bytes(spec, keys)
            <= limits.workgroup_bytes
}

/// The rows that decode has room for: those of one token, or of a few that may share a prefix.
pub fn decode_rows(spec: &Spec, tile: Tile, limits: &WgpuLimits) -> usize {
    let may_share = spec.page_size.is_some() && spec.key_lists.is_none();
    let tokens = 2..=if may_share { MAX_DECODE_TOKENS } else { 0 };
    let fits = |&rows: &usize| decode_fits(spec, Tile::new(rows, tile.keys), limits);
    tokens.map(|tokens| tokens * tile.rows).rfind(fits).unwrap_or(tile.rows)
}

/// The tuned tile, or else the default.
pub fn choose(
    spec: &Spec,
    role: Role,
    tuned: Option<Tile>,
    limits: &WgpuLimits,
) -> Result<Option<Tile>, DeviceError> {
    let candidates = candidates(spec, role, limits);
    match tuned {
        Some(tile) if !candidates.contains(&tile) => Err(DeviceError::Unsupported(format!(
            "the tuned {role:?} tile is {tile:?}, but this device has {candidates:?}: tune again"
        ))),
        _ => Ok(tuned.or(candidates.first().copied())),
    }
}

pub fn no_tile_fits(spec: &Spec, limits: &WgpuLimits) -> DeviceError {
    DeviceError::Unsupported(format!(
        "heads of {} and {} fit no tile in {} bytes of workgroup memory; WebGPU's default of 16384 \
         is enough",
        spec.head_dim, spec.v_head_dim, limits.workgroup_bytes
    ))
}

/// Refuses heads that a thread's registers have no room for, and a device that cannot serve any.
pub fn check_limits(spec: &Spec, limits: &WgpuLimits) -> Result<(), DeviceError> {
    for (name, dim) in [("head_dim", spec.head_dim), ("v_head_dim", spec.v_head_dim)] {
        if dim > MAX_HEAD_DIM {
            let message = format!("{name} is {dim}, but the limit on wgpu is {MAX_HEAD_DIM}");
            return Err(DeviceError::Unsupported(message));
        }
    }
    check_device(limits)
}

/// Refuses a device that falls short of WebGPU's defaults in what every kernel needs.
pub fn check_device(limits: &WgpuLimits) -> Result<(), DeviceError> {
    for (name, value, least) in [
        ("storage bindings", limits.bindings, ATTEND_BINDINGS),
        ("threads in a workgroup", limits.workgroup_threads, WORD_THREADS),
    ] {
        if value < least {
            let message = format!("the device allows {value} {name}, but the kernels need {least}");
            return Err(DeviceError::Unsupported(message));
        }
    }
    Ok(())
}
