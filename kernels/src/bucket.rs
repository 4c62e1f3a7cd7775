//! The capacities that a step's programs and scratch memory are made for.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Upper bounds on a batch's shape.
///
/// A bucket fixes launch geometry and scratch sizes; true lengths stay data, and never does a
/// bucket change a result. Decode has `query_len == 1`, padded prefill has
/// `tokens == seqs * query_len`, and merged prefill has `tokens == query_len`.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(deny_unknown_fields)]
pub struct Bucket {
    /// Sequences in the batch.
    pub seqs: usize,
    /// New tokens, summed over the batch.
    pub tokens: usize,
    /// New tokens of any one sequence.
    pub query_len: usize,
    /// Keys, new ones included, summed over the batch.
    pub keys: usize,
}

impl Bucket {
    /// A bucket with these capacities.
    pub fn new(seqs: usize, tokens: usize, query_len: usize, keys: usize) -> Self {
        Self { seqs, tokens, query_len, keys }
    }

    /// Whether a batch of the given shape fits.
    pub fn covers(&self, shape: &Bucket) -> bool {
        self.seqs >= shape.seqs
            && self.tokens >= shape.tokens
            && self.query_len >= shape.query_len
            && self.keys >= shape.keys
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seqs, tokens, query_len, keys } = self;
        write!(f, "(seqs {seqs}, tokens {tokens}, query_len {query_len}, keys {keys})")
    }
}
