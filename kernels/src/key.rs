//! Everything that is compiled into a program.

use std::sync::Arc;

use heedful_hal::Device;
use serde::{Deserialize, Serialize};

use crate::{Bucket, Spec};

/// The job that a program does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub enum Role {
    /// Attends for sequences with many new tokens, or for all of them on a device with one kernel.
    Prefill,
    /// Attends for sequences with few new tokens, a split of the keys at a time.
    Decode,
    /// Finds what a dense mask shows each token, before attention reads it.
    Survey,
    /// Joins the results of key splits.
    Reduce,
    /// Joins partial results that the caller gives.
    Merge,
    /// Writes new keys to their slots.
    AppendKeys,
    /// Writes new values to their slots.
    AppendValues,
}

/// A kernel's blocking. Only its back end gives the numbers a meaning.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(deny_unknown_fields)]
pub struct Tile {
    /// Query rows that are worked on together.
    pub rows: usize,
    /// Keys that are worked on together.
    pub keys: usize,
}

impl Tile {
    /// A tile of this size.
    pub const fn new(rows: usize, keys: usize) -> Self {
        Self { rows, keys }
    }
}

/// Tuned tiles for one spec. Each is one of the back end's candidates; `None` is its default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tiles {
    /// The tile for [`Role::Prefill`].
    pub prefill: Option<Tile>,
    /// The tile for [`Role::Decode`].
    pub decode: Option<Tile>,
}

/// The name of a program in the cache, and all that its source may depend on besides the device.
///
/// It has no room for a string, a float, a pointer or a true length, so it cannot hold a layer's
/// identity. A back end leaves at zero what it does not compile in, and so shares more programs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[must_use]
pub struct KernelKey<S = Spec> {
    /// The program's job.
    pub role: Role,
    /// The kind of layer, in the spec of its operator.
    pub spec: S,
    /// The blocking.
    pub tile: Tile,
    /// The axes of the bucket that the device needs static. The others are zero.
    pub bucket: Bucket,
    /// Tells apart a back end's programs that agree in everything else.
    pub variant: u32,
}

impl<S> KernelKey<S> {
    /// A key with no tile, no static axes and variant 0.
    pub fn new(role: Role, spec: S) -> Self {
        Self { role, spec, tile: Tile::default(), bucket: Bucket::default(), variant: 0 }
    }

    /// The same key with another spec, which may be of another type.
    pub fn with_spec<T>(self, spec: T) -> KernelKey<T> {
        let Self { role, spec: _, tile, bucket, variant } = self;
        KernelKey { role, spec, tile, bucket, variant }
    }

    /// Compiles in a tile.
    pub fn with_tile(self, tile: Tile) -> Self {
        Self { tile, ..self }
    }

    /// Compiles in the axes of `bucket` that are not zero.
    pub fn with_bucket(self, bucket: Bucket) -> Self {
        Self { bucket, ..self }
    }

    /// Sets the variant.
    pub fn with_variant(self, variant: u32) -> Self {
        Self { variant, ..self }
    }
}

/// A program from the cache, with the key that it was compiled for.
pub struct Compiled<D: Device, S = Spec> {
    /// What was compiled in.
    pub key: KernelKey<S>,
    /// The program.
    pub program: Arc<D::Program>,
}
