//! Which kernel serves a spec, and the tiles that fit it.

use heedful_hal::{DeviceError, cuda::CudaLimits};

use crate::{DType, Role, Spec, Tile};

pub const WARP: usize = 32;
const WARPS_IN_A_BLOCK: usize = 4;
/// Beyond this a warp's output would not fit its registers.
const MAX_TENSOR_CORE_DIM: usize = 256;
/// A default tile stays within the shared memory of the smallest GPU, so that on the larger ones
/// two blocks share a multiprocessor.
const DEFAULT_SHARED_BYTES: usize = 99 << 10;
/// Decode's blocks are small, and must be many to keep enough loads in flight.
const DEFAULT_DECODE_SHARED_BYTES: usize = 40 << 10;

/// The two attention kernels. Each serves both prefill and decode, with different tiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    TensorCore,
    General,
}

impl Family {
    pub fn of(spec: &Spec) -> Self {
        // Both 16-bit types hold every 8-bit float exactly, but neither holds the other.
        let converts = |stored: DType| stored == spec.dtype || stored.size() == 1;
        let fits = |dim: usize| dim.is_multiple_of(8) && dim <= MAX_TENSOR_CORE_DIM;
        let types = spec.dtype.size() == 2 && converts(spec.k_dtype) && converts(spec.v_dtype);
        if types && fits(spec.head_dim) && fits(spec.v_head_dim) {
            Self::TensorCore
        } else {
            Self::General
        }
    }

    /// The types of K and V in shared memory.
    pub fn staged(self, spec: &Spec) -> [DType; 2] {
        match self {
            Self::TensorCore => [spec.dtype; 2],
            Self::General => [spec.k_dtype, spec.v_dtype],
        }
    }

    pub fn threads(self, tile: Tile) -> usize {
        let least_rows_of_a_warp = if self == Self::TensorCore { 16 } else { 1 };
        WARP * (tile.rows / least_rows_of_a_warp).min(WARPS_IN_A_BLOCK)
    }

    /// The kernels assert at compile time that they agree with this.
    pub fn shared_bytes(self, spec: &Spec, tile: Tile) -> usize {
        let row_bytes = |dtype: DType, dim: usize| {
            let chunks = dim.next_multiple_of(16) * dtype.size() / 16;
            16 * if chunks.is_multiple_of(8) { chunks } else { chunks | 1 }
        };
        let [k, v] = self.staged(spec);
        let stage = tile.keys * (row_bytes(k, spec.head_dim) + row_bytes(v, spec.v_head_dim));
        let weights = if self == Self::General { tile.rows * tile.keys * 4 } else { 0 };
        tile.rows * row_bytes(spec.dtype, spec.head_dim) + 2 * stage + weights
    }

    /// Whether a lane's scores and outputs leave it registers for everything else.
    fn fits_registers(self, spec: &Spec, tile: Tile) -> bool {
        let per_lane = tile.rows * (spec.v_head_dim + tile.keys) / self.threads(tile);
        per_lane <= if self == Self::TensorCore { 160 } else { 80 }
    }

    /// Tiles as rows and keys, the likeliest to be fast first.
    fn preferences(self, spec: &Spec, role: Role) -> Vec<(usize, usize)> {
        let group = spec.group_size().next_power_of_two();
        match (self, role) {
            (Self::TensorCore, Role::Prefill) => {
                vec![(128, 64), (128, 32), (64, 64), (64, 32), (64, 128)]
            }
            (Self::General, Role::Prefill) => {
                vec![(32, 32), (32, 16), (16, 32), (16, 16), (16, 8), (8, 8)]
            }
            (Self::TensorCore, _) => [32, 16, 64].map(|keys| (group.clamp(16, 64), keys)).into(),
            (Self::General, _) => {
                let mut rows = [32, 16, 8].map(|most| group.min(most)).to_vec();
                rows.dedup();
                rows.into_iter().flat_map(|rows| [32, 16, 8].map(|keys| (rows, keys))).collect()
            }
        }
    }
}

/// The tiles that can run `role` on this GPU, the default first.
pub fn candidates(limits: &CudaLimits, spec: &Spec, role: Role) -> Vec<Tile> {
    let family = Family::of(spec);
    let bytes = |tile: &Tile| family.shared_bytes(spec, *tile);
    let all = family.preferences(spec, role).into_iter().map(|(rows, keys)| Tile::new(rows, keys));
    let mut tiles: Vec<_> = all
        .filter(|tile| family.fits_registers(spec, *tile) && bytes(tile) <= limits.shared_bytes)
        .collect();
    // Fewer rows would have decode read K and V again, so only the keys give way to its budget.
    let rows = tiles.first().map(|tile| tile.rows);
    tiles.sort_by_key(|tile| {
        let is_small = Some(tile.rows) == rows && bytes(tile) <= DEFAULT_DECODE_SHARED_BYTES;
        (bytes(tile) > DEFAULT_SHARED_BYTES, role == Role::Decode && !is_small)
    });
    tiles
}

/// The tuned tile if there is one, and otherwise the default.
pub fn choose(
    limits: &CudaLimits,
    spec: &Spec,
    role: Role,
    tuned: Option<Tile>,
) -> Result<Tile, DeviceError> {
    let candidates = candidates(limits, spec, role);
    match tuned {
        Some(tile) if candidates.contains(&tile) => Ok(tile),
        Some(tile) => Err(DeviceError::Invalid(format!(
            "the tuned {role:?} tile is {tile:?}, but must be one of {candidates:?}"
        ))),
        None => candidates.first().copied().ok_or_else(|| {
            DeviceError::Unsupported(format!(
                "heads of {} and {} do not fit this GPU's {} bytes of shared memory",
                spec.head_dim, spec.v_head_dim, limits.shared_bytes
            ))
        }),
    }
}
