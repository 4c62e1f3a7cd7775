//! Which kernel serves a spec, and the tiles that fit it.

use heedful_hal::{DeviceError, cuda::CudaLimits};

use super::stored::Stored;
use crate::{DType, Phase, Spec, Tile};

pub const WARP: usize = 32;
/// That of latent attention.
const MAX_HEAD_DIM: usize = 576;
const MAX_WARPS: usize = 8;
/// Warps that have rows of their own.
const MAX_ROW_WARPS: usize = 4;
/// Beyond this a warp's output would not fit its registers.
const MAX_WARP_COLUMNS: usize = 256;
/// The shared memory that the driver keeps for itself in each block.
const RESERVED_BYTES: usize = 1 << 10;
/// Decode's blocks are small, and must be many to keep enough loads in flight.
const DECODE_BYTES: usize = 40 << 10;
const MAX_CANDIDATES: usize = 5;

/// The two attention kernels. Each serves both prefill and decode, with different tiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    TensorCore,
    General,
}

impl Family {
    pub fn of(spec: &Spec) -> Self {
        let fits = |stored: Stored| {
            // Neither 16-bit type holds the other. Narrow codes are widened to f16.
            let converts = stored.dtype == spec.dtype || stored.is_narrow();
            // A product of matrices takes 16 elements, which must have one scale.
            let multiple = if stored.groups() > 1 { 16 * stored.groups() } else { 8 };
            converts && stored.dim.is_multiple_of(multiple)
        };
        match spec.dtype.size() == 2 && Stored::both(spec).into_iter().all(fits) {
            true => Self::TensorCore,
            false => Self::General,
        }
    }
}

/// A kernel with a tile, and so the shape of its block.
#[derive(Debug, Clone, Copy)]
pub struct Tiling<'a> {
    spec: &'a Spec,
    pub family: Family,
    tile: Tile,
}

impl<'a> Tiling<'a> {
    pub fn new(spec: &'a Spec, tile: Tile) -> Self {
        Self { spec, family: Family::of(spec), tile }
    }

    /// Whether V's groups are given one scale as they are widened.
    pub fn folds_v(&self) -> bool {
        self.family == Family::TensorCore && Stored::both(self.spec)[1].groups() > 1
    }

    /// How many warps share each row, and the columns of the output that each of them has.
    pub fn column_warps(&self) -> (usize, usize) {
        let dim = self.spec.v_head_dim;
        if self.family == Family::General || dim <= MAX_WARP_COLUMNS {
            return (1, dim.next_multiple_of(16));
        }
        // Whole cache lines keep the swizzle the same for every warp.
        let warps = dim.div_ceil(MAX_WARP_COLUMNS).next_power_of_two();
        (warps, dim.div_ceil(warps).next_multiple_of(64))
    }

    fn row_warps(&self) -> usize {
        match self.family {
            Family::TensorCore => MAX_ROW_WARPS.min(self.tile.rows / 16),
            Family::General => MAX_ROW_WARPS,
        }
    }

    pub fn threads(&self) -> usize {
        WARP * self.row_warps() * self.column_warps().0
    }

    /// The kernels assert at compile time that they agree with this.
    pub fn shared_bytes(&self) -> usize {
        let Self { spec, tile: Tile { rows, keys }, family } = *self;
        let tile = |rows: usize, row_bytes: usize| (rows * row_bytes).next_multiple_of(128);
        let elements = |rows, dtype: DType, dim: usize| {
            let bytes = dim.next_multiple_of(16) * dtype.size();
            tile(rows, if bytes.is_multiple_of(128) { bytes } else { bytes | 16 })
        };
        let (mut bytes, mut widened) = (elements(rows, spec.dtype, spec.head_dim), 0);
        for stored in Stored::both(spec) {
            if stored.is_narrow() {
                bytes += tile(keys, stored.bytes().next_multiple_of(16) | 16);
                widened = widened.max(tile(keys, (2 * stored.dim.next_multiple_of(16)) | 16));
            } else {
                bytes += elements(keys, stored.dtype, stored.dim);
            }
            bytes += stored.groups() * keys * size_of::<f32>();
        }
        let listed = if spec.key_lists.is_some() { keys } else { 0 };
        let weights = if family == Family::General { rows * keys } else { 0 };
        let folded = if self.folds_v() { keys } else { 0 };
        bytes + widened + (folded + listed + weights) * size_of::<u32>()
    }

    /// The registers that a lane's scores, outputs and scales take.
    fn registers(&self) -> usize {
        let [k, v] = Stored::both(self.spec).map(Stored::groups);
        let score_copies = if k > 1 { 2 } else { 1 };
        let per_row = self.column_warps().1 + score_copies * self.tile.keys;
        let scales = if k + v > 0 { self.tile.keys / 4 } else { 0 };
        self.tile.rows / self.row_warps() * per_row / WARP + scales
    }

    /// How many of those leave enough for everything else, and how many are still worth a try,
    /// although a few may spill.
    fn register_limits(&self) -> [usize; 2] {
        match self.family {
            Family::TensorCore => [160, 192],
            Family::General => [40, 80],
        }
    }

    fn fits(&self, limits: &CudaLimits) -> bool {
        // Each key of a tile needs a thread to find its address.
        (self.tile.keys..=MAX_WARPS * WARP).contains(&self.threads())
            && self.registers() <= self.register_limits()[1]
            && self.shared_bytes() <= limits.shared_bytes
    }
}

/// Every tile that fits, the likeliest to be fast first.
fn ranked(limits: &CudaLimits, spec: &Spec, phase: Phase) -> Vec<Tile> {
    let (rows, keys): (&[usize], _) = match (Family::of(spec), phase) {
        (Family::TensorCore, Phase::Prefill) => (&[128, 64, 32, 16], [64, 32, 16]),
        (Family::TensorCore, Phase::Decode) => (&[64, 32, 16], [32, 16, 64]),
        (Family::General, _) => (&[32, 16, 8, 4], [32, 16, 8]),
    };
    let most_rows = match phase {
        Phase::Prefill => rows[0],
        Phase::Decode => spec.group_size().next_power_of_two().max(rows[rows.len() - 1]),
    };
    let all = rows.iter().flat_map(|&rows| keys.map(|keys| Tile::new(rows, keys)));
    let fits = |tile: &Tile| tile.rows <= most_rows && Tiling::new(spec, *tile).fits(limits);
    let mut tiles = Vec::from_iter(all.filter(fits));

    // Fewer rows mean reading K and V again, so it is mostly the keys that give way to a budget.
    let largest = tiles.first().map_or(0, |tile| tile.rows);
    let (budget, least_rows) = match phase {
        // Two blocks share a multiprocessor, so that one computes while the other waits.
        Phase::Prefill => ((limits.shared_bytes - RESERVED_BYTES) / 2, largest / 2),
        Phase::Decode => (DECODE_BYTES, largest),
    };
    tiles.sort_by_key(|&tile| {
        let tiling = Tiling::new(spec, tile);
        let may_spill = tiling.registers() > tiling.register_limits()[0];
        let is_over = tile.rows < least_rows || tiling.shared_bytes() > budget;
        (may_spill, is_over, phase == Phase::Prefill && !is_over && tile.keys < 32)
    });
    tiles
}

/// The tiles worth trying on this GPU, the default first.
pub fn candidates(limits: &CudaLimits, spec: &Spec, phase: Phase) -> Vec<Tile> {
    let mut tiles = ranked(limits, spec, phase);
    if spec.invariant {
        // A tile's keys decide the rounding, so both phases must have as many.
        let keys = ranked(limits, spec, Phase::Decode).first().map(|tile| tile.keys);
        tiles.retain(|tile| Some(tile.keys) == keys);
    }
    tiles.truncate(MAX_CANDIDATES);
    tiles
}

/// The tuned tile if there is one, and otherwise the default.
pub fn choose(
    limits: &CudaLimits,
    spec: &Spec,
    phase: Phase,
    tuned: Option<Tile>,
) -> Result<Tile, DeviceError> {
    let candidates = candidates(limits, spec, phase);
    match tuned {
        Some(tile) if candidates.contains(&tile) => Ok(tile),
        Some(tile) => Err(DeviceError::Invalid(format!(
            "the tuned {phase:?} tile is {tile:?}, but must be one of {candidates:?}"
        ))),
        None => candidates.first().copied().ok_or_else(|| {
            DeviceError::Unsupported(format!(
                "heads of {} and {} do not fit this GPU's {} bytes of shared memory",
                spec.head_dim, spec.v_head_dim, limits.shared_bytes
            ))
        }),
    }
}

/// Refuses heads that a thread's registers have no room for.
pub fn check_heads(spec: &Spec) -> Result<(), DeviceError> {
    for (name, dim) in [("head_dim", spec.head_dim), ("v_head_dim", spec.v_head_dim)] {
        if dim > MAX_HEAD_DIM {
            let message = format!("{name} is {dim}, but the limit on CUDA is {MAX_HEAD_DIM}");
            return Err(DeviceError::Unsupported(message));
        }
    }
    Ok(())
}
