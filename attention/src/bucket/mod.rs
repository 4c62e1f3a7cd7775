//! Shape buckets: the few sizes that programs are compiled for, and that every step is rounded to.
//!
//! A [`Ladder`] lists sizes along one axis. A [`BucketSet`] crosses ladders into buckets, always
//! covers its limits, and picks the bucket that is cheapest by its [`CostModel`].
//!
//! ```
//! use heedful::{Bucket, bucket::{BucketSet, Ladder}};
//!
//! // At most 64 sequences, 2,000 new tokens and 100,000 keys in a step.
//! let limits = Bucket::new(64, 2000, 2000, 100_000);
//! let keys = Ladder::exponential(4096, 4096, 100_000, 3)?;
//! let buckets = BucketSet::builder(limits)
//!     .decode(&Ladder::linear(1, 32, 64)?, &keys)
//!     .mixed(&Ladder::linear(256, 512, 2000)?, &keys)
//!     .build()?;
//! assert_eq!(buckets.select(&Bucket::new(5, 5, 1, 900))?, Bucket::new(8, 8, 1, 4096));
//! # Ok::<(), heedful::Error>(())
//! ```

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
