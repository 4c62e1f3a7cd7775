//! What a case can require besides its expected values.

use heedful::{Feature, Spec};
use strum::{Display, VariantArray};

/// Something that a case requires of a device besides its expected values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Check {
    /// The results are as exact as their types allow. This is for probes in which every score
    /// is 0, so that `out` is a mean and `lse` is the log of a count.
    Exact,
    /// Each sequence has the same bits alone, and with the batch reversed.
    BatchMates,
    /// The bits are the same with the pages in another order and in the other layout.
    PageOrder,
    /// The bits are the same in the smallest bucket that fits.
    Bucket,
    /// The bits are the same with every tensor packed and contiguous.
    Layout,
    /// The bits are the same from a plan that has run other batches, and without `lse`.
    Refill,
    /// As many new tokens as the case has are appended to its cache correctly.
    Append,
    /// Partial results of the case's shape are merged correctly.
    Merge,
    /// One plan of the case's shape is right for several layers, whose inputs all differ.
    Layers,
    /// With `invariant`, the bits are the same in pieces of any length, down to one token, and
    /// with old keys dropped.
    Cuts,
    /// NaN or an infinity in a key reaches no row that does not see it.
    HiddenKeys,
}

impl Check {
    /// What a spec must have for the check to make sense.
    pub(crate) fn needs(self) -> Option<Feature> {
        match self {
            Self::PageOrder | Self::Append => Some(Feature::Paged),
            Self::Cuts => Some(Feature::Invariant),
            _ => None,
        }
    }

    pub(crate) fn suits(self, spec: &Spec) -> bool {
        self.needs().is_none_or(|needed| spec.features().any(|feature| feature == needed))
    }
}
