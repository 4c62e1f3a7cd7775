//! Crosses ladders into the buckets for decode, prefill and mixed steps.

use super::{BucketSet, CostModel, Ladder, MAX_BUCKETS};
use crate::{Bucket, Result, error::ensure};

/// Buckets are counted before repeats are dropped, so the limit here has room for some.
const MAX_ADDED: usize = 4 * MAX_BUCKETS;

/// The parts of a [`BucketSet`]. Start one with [`BucketSet::builder`].
///
/// Ladders of sequences, tokens and keys are cut off at the limits, and end exactly on them.
#[derive(Debug, Clone)]
#[must_use]
pub struct BucketSetBuilder {
    limits: Bucket,
    costs: CostModel,
    buckets: Vec<Bucket>,
}

impl BucketSet {
    /// Starts a set for steps whose [`shape`](crate::Batch::shape) is within `limits`.
    ///
    /// With nothing added, the set has one bucket, which is the limits themselves.
    pub fn builder(limits: Bucket) -> BucketSetBuilder {
        BucketSetBuilder { limits, costs: CostModel::default(), buckets: Vec::new() }
    }
}

impl BucketSetBuilder {
    /// Ranks the buckets by `costs`, rather than by the default.
    pub fn costs(self, costs: CostModel) -> Self {
        Self { costs, ..self }
    }

    /// Adds buckets as they are, such as those of a [vllm-gaudi file](super::read_gaudi_file).
    pub fn buckets(mut self, buckets: impl IntoIterator<Item = Bucket>) -> Self {
        let room = MAX_ADDED + 1 - self.buckets.len();
        self.buckets.extend(buckets.into_iter().take(room));
        self
    }

    /// Adds buckets for steps of one new token a sequence. `keys` counts the whole batch's.
    pub fn decode(self, seqs: &Ladder, keys: &Ladder) -> Self {
        let seqs = up_to(seqs, self.limits.seqs.min(self.limits.tokens));
        let keys = up_to(keys, self.limits.keys);
        self.buckets(cross(&seqs, &keys).map(|(seqs, keys)| Bucket::new(seqs, seqs, 1, keys)))
    }

    /// Adds buckets for any mix of prompts and decodes, packed in one row of `tokens`.
    pub fn mixed(self, tokens: &Ladder, keys: &Ladder) -> Self {
        let limits = self.limits;
        let (tokens, keys) = (up_to(tokens, limits.tokens), up_to(keys, limits.keys));
        self.buckets(cross(&tokens, &keys).map(|(tokens, keys)| one_row(&limits, tokens, keys)))
    }

    /// Adds buckets for prompts that are packed in one row of `tokens`.
    ///
    /// `context` counts the keys that all of them have cached already. Give it a 0 for new prompts.
    pub fn merged_prefill(self, tokens: &Ladder, context: &Ladder) -> Self {
        let limits = self.limits;
        let bucket = |(tokens, context)| one_row(&limits, tokens, context + tokens);
        self.buckets(cross(&up_to(tokens, limits.tokens), context.values()).map(bucket))
    }

    /// Adds buckets for prompts that each have one of `rows` rows, padded to `query_len`.
    ///
    /// `context` counts one row's cached keys. A rectangle may have more tokens than the limit,
    /// which counts real ones, so `rows` is not extended to the limit of sequences.
    pub fn padded_prefill(self, rows: &Ladder, query_len: &Ladder, context: &Ladder) -> Self {
        let limits = self.limits;
        let rows = up_to(rows, rows.values().last().map_or(0, |&most| most.min(limits.seqs)));
        let query_len = up_to(query_len, limits.query_len.min(limits.tokens));
        self.buckets(cross(&rows, &query_len).flat_map(|(rows, query_len)| {
            context.values().iter().map(move |context| {
                let keys = rows.saturating_mul(context + query_len).min(limits.keys);
                Bucket::new(rows, rows.saturating_mul(query_len), query_len, keys)
            })
        }))
    }

    /// Makes the set. If no bucket covers the limits, one that does is added.
    pub fn build(self) -> Result<BucketSet> {
        ensure!(
            self.buckets.len() <= MAX_ADDED,
            "more than {MAX_ADDED} buckets were added, but a set holds at most {MAX_BUCKETS}: take \
             shorter ladders"
        );
        BucketSet::new(self.limits, self.buckets, self.costs)
    }
}

fn one_row(limits: &Bucket, tokens: usize, keys: usize) -> Bucket {
    Bucket::new(limits.seqs.min(tokens), tokens, tokens, keys.min(limits.keys))
}

/// The ladder's values between 0 and `limit`, and then `limit` itself.
fn up_to(ladder: &Ladder, limit: usize) -> Vec<usize> {
    let below = ladder.values().iter().copied().filter(|&value| value < limit);
    below.chain([limit]).filter(|&value| value > 0).collect()
}

fn cross<'a>(a: &'a [usize], b: &'a [usize]) -> impl Iterator<Item = (usize, usize)> + 'a {
    a.iter().flat_map(move |&a| b.iter().map(move |&b| (a, b)))
}
