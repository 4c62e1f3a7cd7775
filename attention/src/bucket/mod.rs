//! Shape buckets: the few sizes that programs are compiled for, and that every step is rounded to.
//!
//! A [`Ladder`] lists sizes along one axis. A [`BucketSet`] crosses ladders into buckets, always
//! covers its limits, and picks the bucket that is cheapest by its [`CostModel`].

mod builder;
mod cost;
mod file;
mod fit;
mod gaudi;
mod ladder;
mod set;

pub use builder::BucketSetBuilder;
pub use cost::CostModel;
pub use gaudi::{read_gaudi_file, write_gaudi_file};
pub use ladder::Ladder;
pub use set::BucketSet;

/// The most values in a ladder, and the most buckets in a set.
pub const MAX_BUCKETS: usize = 1 << 16;
