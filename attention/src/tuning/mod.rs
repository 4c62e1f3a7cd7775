//! Tiles that were timed on one device, and the files that keep them.
//!
//! The defaults are good without any of this. `heedful tune` writes a file; to use it:
//!
//! ```no_run
//! use heedful::{Runtime, tuning::Tuning};
//!
//! let runtime = Runtime::cpu()?;
//! let runtime = runtime.with_tuning(Tuning::load("heedful-tuning.json", runtime.device())?);
//! # Ok::<(), heedful::Error>(())
//! ```

mod file;

use std::collections::BTreeMap;

use heedful_kernels::{Kernels, Role, Tile, Tiles};

use crate::{Backend, Spec};

/// The best tile for each spec and role. The default holds none, and leaves the back end's.
///
/// A tile can change a result's rounding. So it is never chosen by bucket, which would make a
/// sequence's bits depend on its batch-mates.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tuning {
    tiles: BTreeMap<Spec, Tiles>,
}

impl Tuning {
    /// Chooses the tiles of one spec. A device uses a tile only if it is one of its
    /// [candidates](Kernels::tile_candidates).
    pub fn set(&mut self, spec: Spec, tiles: Tiles) {
        self.tiles.insert(spec, tiles);
    }

    /// The tiles that `device` will use for `spec`. `None` stands for its default.
    pub fn tiles<D: Backend>(&self, device: &D, spec: &Spec) -> Tiles {
        let mut tiles = self.tiles.get(spec).copied().unwrap_or_default();
        let offered =
            |role, tile: &Tile| D::Source::tile_candidates(device, spec, role).contains(tile);
        tiles.prefill = tiles.prefill.filter(|tile| offered(Role::Prefill, tile));
        tiles.decode = tiles.decode.filter(|tile| offered(Role::Decode, tile));
        tiles
    }
}
