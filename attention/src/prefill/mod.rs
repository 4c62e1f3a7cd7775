//! Selective merged prefill: groups waiting prompts, and lays each group out in the cheaper way.
//!
//! Padded prefill runs `[rows, longest]`. Merged prefill runs `[1, sum of lengths]`, with prompts
//! that cannot see each other. Results are the same to the bit; only the cost differs.
//!
//! ```
//! use heedful::{Bucket, bucket::{BucketSet, Ladder}, prefill::{self, Layout, Prompt}};
//!
//! let (tokens, no_context) = (Ladder::linear(128, 128, 1024)?, Ladder::new([0])?);
//! let buckets = BucketSet::builder(Bucket::new(8, 1024, 1024, 1024))
//!     .merged_prefill(&tokens, &no_context)
//!     .padded_prefill(&Ladder::new([2, 4])?, &tokens, &no_context)
//!     .build()?;
//! let groups = prefill::group(&[400, 30, 70].map(Prompt::new), &buckets)?;
//! assert_eq!((groups[0].layout(), groups[0].shape()), (Layout::Merged, [1, 512]));
//! assert_eq!(groups[0].last_token_indices(), [399, 429, 499]);
//! # Ok::<(), heedful::Error>(())
//! ```

mod group;
mod select;

pub use group::Group;
pub use select::{group, group_as};

/// A prompt that waits for prefill, or the next chunk of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Prompt {
    tokens: usize,
    context: usize,
}

impl Prompt {
    /// A prompt of `tokens` new tokens, with nothing cached.
    pub fn new(tokens: usize) -> Self {
        Self { tokens, context: 0 }
    }

    /// Puts the new tokens after `context` tokens that are in the cache already.
    pub fn after(self, context: usize) -> Self {
        Self { context, ..self }
    }

    fn seq_len(&self) -> usize {
        self.context.saturating_add(self.tokens)
    }
}

/// How a group's tokens lie in the engine's tensors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// All the prompts end to end in one row, with the padding after the last.
    Merged,
    /// Each prompt at the start of a row of its own.
    Padded,
}
