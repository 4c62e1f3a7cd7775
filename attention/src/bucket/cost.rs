//! What it costs an engine to run a batch in a bucket.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Bucket, Result, Spec, error::ensure};

/// The width of the model that the default costs describe.
const DEFAULT_HIDDEN_SIZE: f64 = 4096.0;

/// A pass reads every weight once, however few its tokens. This is an estimate of that.
const TOKENS_PER_LAUNCH: f64 = 64.0;

/// The price of one pass through the model, in any unit. It ranks buckets and groups prompts.
///
/// The default is [`for_spec`](Self::for_spec) on a model that is 4,096 wide.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct CostModel {
    pub(super) per_token: f64,
    pub(super) per_pair: f64,
    pub(super) per_launch: f64,
    pub(super) dense: bool,
}

impl CostModel {
    /// Prices for each token of a bucket, real or padding, in the engine's other layers; for each
    /// query-key pair in attention; and for each pass.
    ///
    /// Only real pairs are paid for, as on Heedful's own devices, unless it is [`dense`](Self::dense).
    pub fn new(per_token: f64, per_pair: f64, per_launch: f64) -> Result<Self> {
        let prices = [("per_token", per_token), ("per_pair", per_pair), ("per_launch", per_launch)];
        for (name, price) in prices {
            // The upper bound keeps any total finite.
            ensure!(
                (0.0..=1e100).contains(&price),
                "{name} is {price}, but must be from 0 to 1e100"
            );
        }
        Ok(Self { per_token, per_pair, per_launch, dense: false })
    }

    /// An estimate by arithmetic, in which a token costs 1 and a pass costs 64.
    ///
    /// A transformer layer of width `w = q_heads * head_dim` does about `12 w²` multiply-adds on a
    /// token outside attention, and `q_heads * (head_dim + v_head_dim)` on a pair inside it.
    pub fn for_spec(spec: &Spec) -> Self {
        let [heads, k_dim, v_dim] =
            [spec.q_heads, spec.head_dim, spec.v_head_dim].map(|size| size.max(1) as f64);
        Self::by_arithmetic(heads * k_dim, heads * v_dim)
    }

    fn by_arithmetic(k_width: f64, v_width: f64) -> Self {
        let per_pair = (k_width + v_width) / (12.0 * k_width * k_width);
        Self { per_token: 1.0, per_pair, per_launch: TOKENS_PER_LAUNCH, dense: false }
    }

    /// For a device that computes all of a bucket's `query_len * keys` pairs, and masks them after.
    ///
    /// Merged prompts then cost the square of their sum.
    pub fn dense(self) -> Self {
        Self { dense: true, ..self }
    }

    /// The cost of one pass in `bucket`, whose sequences' `query_len * seq_len` sum to `pairs`.
    pub fn cost(&self, bucket: &Bucket, pairs: u64) -> f64 {
        let pairs = if self.dense { dense_pairs(bucket) as f64 } else { pairs as f64 };
        self.per_launch + self.per_token * bucket.tokens as f64 + self.per_pair * pairs
    }
}

impl fmt::Display for CostModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { per_token, per_pair, per_launch, dense } = self;
        let pairs = if *dense { "pair of a bucket" } else { "real pair" };
        write!(f, "{per_token} a token, {per_pair:.3e} a {pairs}, {per_launch} a pass")
    }
}

pub(super) fn dense_pairs(bucket: &Bucket) -> u128 {
    bucket.query_len as u128 * bucket.keys as u128
}

impl Default for CostModel {
    fn default() -> Self {
        Self::by_arithmetic(DEFAULT_HIDDEN_SIZE, DEFAULT_HIDDEN_SIZE)
    }
}
