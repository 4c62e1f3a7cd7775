//! The ways in which a call can lie in memory.

use strum::{Display, VariantArray};

/// A way to put a call on a device that must not change its results.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Staging {
    /// Each sequence ends a row of its own.
    PaddedLeft,
    /// Each sequence starts a row of its own.
    PaddedRight,
    /// Sequences lie last to first over two rows, with gaps between them.
    Scattered,
    /// Tensors other than a cache are stored as `[rows, heads, tokens, dim]`.
    HeadsFirst,
    /// Eight unused elements follow each step along each axis.
    Strided,
    /// One unused element follows each step along each axis.
    OddStrides,
    /// Each tensor starts one element past an aligned address.
    Misaligned,
    /// One buffer holds each token's Q, K and V, or each page's K and V, side by side.
    Fused,
    /// V is a view of K's memory, if it equals the start of each of K's heads.
    Latent,
    /// A mask or a bias is broadcast over the tokens, if it is the same for all.
    Broadcast,
    /// The plan's bucket is far larger than the batch, so that small batches share programs.
    RoomyBucket,
    /// Only `out` is asked for, so `lse` is neither written nor compared.
    NoLse,
    /// A cache starts with 4 GiB of pages that are never used, so that offsets pass 32 bits.
    FarPages,
}

impl Staging {
    /// Those that leave a tensor strided, misaligned or sharing its buffer.
    pub(crate) const STRIDES: &[Self] = &[
        Self::HeadsFirst,
        Self::Strided,
        Self::OddStrides,
        Self::Misaligned,
        Self::Fused,
        Self::Latent,
        Self::Broadcast,
    ];
}
