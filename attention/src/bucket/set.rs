//! A fixed set of buckets that covers its limits, and the choice among them.

use std::sync::Arc;

use super::{CostModel, MAX_BUCKETS, cost::dense_pairs};
use crate::{Bucket, Result, error::ensure, limits::check_bucket};

/// The buckets that a server compiles for. Every shape within its limits has one.
///
/// It never changes, so a shape's bucket does not depend on the shapes before it. Clones are cheap.
///
/// ```
/// use heedful::{Bucket, bucket::{BucketSet, Ladder}};
///
/// let (seqs, keys) = (Ladder::new([8, 64])?, Ladder::new([4096])?);
/// let set = BucketSet::builder(Bucket::new(64, 64, 1, 4096)).decode(&seqs, &keys).build()?;
/// // Five decodes, with 900 keys between them.
/// assert_eq!(set.select(&Bucket::new(5, 5, 1, 900))?, Bucket::new(8, 8, 1, 4096));
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct BucketSet {
    limits: Bucket,
    costs: CostModel,
    /// The cheapest first.
    buckets: Arc<[Bucket]>,
    /// The buckets' distinct `tokens`, rising: the sizes of appends and merges.
    token_capacities: Arc<[usize]>,
}

/// A set that serves only the empty batch.
impl Default for BucketSet {
    fn default() -> Self {
        let (limits, costs) = Default::default();
        Self { limits, costs, buckets: [limits].into(), token_capacities: [0].into() }
    }
}

impl BucketSet {
    pub(super) fn new(limits: Bucket, mut buckets: Vec<Bucket>, costs: CostModel) -> Result<Self> {
        check_bucket(&limits)?;
        // Costs that were deserialized have not been through this.
        CostModel::new(costs.per_token, costs.per_pair, costs.per_launch).map(drop)?;
        if !buckets.iter().any(|bucket| bucket.covers(&limits)) {
            buckets.push(limits);
        }
        buckets.iter().try_for_each(check_bucket)?;
        // Real pairs cost the same in any bucket, so they play no part in the order.
        buckets.sort_unstable_by(|a, b| {
            let by_size = || (dense_pairs(a), a).cmp(&(dense_pairs(b), b));
            costs.cost(a, 0).total_cmp(&costs.cost(b, 0)).then_with(by_size)
        });
        buckets.dedup();
        ensure!(
            buckets.len() <= MAX_BUCKETS,
            "the set has more than {MAX_BUCKETS} buckets, which is the limit: take shorter ladders"
        );
        let mut tokens: Vec<_> = buckets.iter().map(|bucket| bucket.tokens).collect();
        tokens.sort_unstable();
        tokens.dedup();
        Ok(Self { limits, costs, buckets: buckets.into(), token_capacities: tokens.into() })
    }

    /// The same buckets, ranked by other `costs`.
    pub fn with_costs(&self, costs: CostModel) -> Result<Self> {
        Self::new(self.limits, self.buckets.to_vec(), costs)
    }

    /// The largest shape that the set serves.
    pub fn limits(&self) -> Bucket {
        self.limits
    }

    /// What the buckets are ranked by.
    pub fn costs(&self) -> CostModel {
        self.costs
    }

    /// The buckets, cheapest first.
    pub fn buckets(&self) -> &[Bucket] {
        &self.buckets
    }

    /// The cheapest bucket that covers `shape`. A shape beyond the limits is an error.
    pub fn select(&self, shape: &Bucket) -> Result<Bucket> {
        let limits = &self.limits;
        for (axis, size, limit) in [
            ("sequences", shape.seqs, limits.seqs),
            ("new tokens", shape.tokens, limits.tokens),
            ("new tokens in one sequence", shape.query_len, limits.query_len),
            ("keys", shape.keys, limits.keys),
        ] {
            ensure!(
                size <= limit,
                "the batch has {size} {axis}, but the bucket set's limit is {limit}"
            );
        }
        // Some bucket covers the limits, so the search cannot fail.
        Ok(*self.buckets.iter().find(|bucket| bucket.covers(shape)).unwrap_or(limits))
    }

    /// A padded rectangle's slots outnumber its real tokens, so these may pass the limits.
    pub(crate) fn token_capacity(&self, tokens: usize) -> Result<usize> {
        let capacities = &self.token_capacities;
        let largest = capacities[capacities.len() - 1];
        ensure!(
            tokens <= largest,
            "there are {tokens} tokens, but the bucket set's largest bucket holds {largest}"
        );
        Ok(capacities[capacities.partition_point(|&capacity| capacity < tokens)])
    }
}
