//! The buckets that a fit may choose from, and how much the traffic wants each.

use std::{collections::BTreeMap, iter::successors};

use heedful::{
    Bucket, Result,
    bucket::{BucketSet, CostModel},
    limits::{MAX_KEYS, check_range},
    model::Model,
    prefill::Layout,
};

use crate::replay::{
    Options, pass,
    schedule::{Chunk, Schedule, Steps, envelope, shape},
};

/// Sizes are rounded up to this many leading bits, which leaves a few thousand shapes.
const SIGNIFICANT_BITS: u32 = 5;
/// The share of the cost that goes to shapes which the trace lacks. Without it, a step that is a
/// little larger than any of the trace's would fall into the bucket that covers the limits.
const UNSEEN: f64 = 0.002;

/// What the sizes of fitted buckets are multiples of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    /// The tokens of a row in prefill.
    pub tokens: usize,
    /// Cached keys, which vllm-gaudi counts in blocks.
    pub keys: usize,
}

/// Rounds a pass up to the smallest bucket on the grid.
#[derive(Debug, Clone, Copy)]
pub struct Shapes {
    pub limits: Bucket,
    pub costs: CostModel,
    pub grid: Grid,
    pays_for_keys: bool,
    /// The most keys that a sequence may have, and the most that one is expected to.
    seq_len: [usize; 2],
    has_cache: bool,
}

/// The passes of a trace at one rate of arrival.
pub struct Load {
    pub prompts: Vec<Vec<Chunk>>,
    decodes: BTreeMap<Bucket, u64>,
    /// The weight of one pass, by which the whole load costs its share if nothing is padded.
    weight: f64,
}

impl Shapes {
    pub fn new(model: &Model, schedule: &Schedule, options: &Options, grid: Grid) -> Result<Self> {
        check_range("step", grid.tokens, 1..=MAX_KEYS)?;
        check_range("block_size", grid.keys, 1..=MAX_KEYS)?;
        let (demand, stated) = (schedule.demand, schedule.limits);
        // An encoder's prompt is never cut, even if it is longer than the budget.
        let uncut = if model.is_encoder() { stated.max_input_tokens() } else { 0 };
        let tokens = options.max_batch_tokens.max(uncut);
        let (seqs, longest) = (options.max_seqs.min(tokens), stated.max_total_tokens());
        let all_at_their_longest = seqs.saturating_mul(longest);
        let keys = match options.max_total_tokens {
            _ if model.is_encoder() => tokens,
            Some(_) => all_at_their_longest,
            None => all_at_their_longest.max(schedule.pages.saturating_mul(options.page_size)),
        };
        let limits = Bucket::new(seqs, tokens, tokens, keys);
        Ok(Self {
            limits: envelope(limits, envelope(demand.prefill, demand.decode)),
            costs: options.costs(model),
            grid,
            pays_for_keys: options.dense,
            seq_len: options.max_total_tokens.map_or([keys, 2 * longest], |stated| [stated; 2]),
            has_cache: !model.is_encoder(),
        })
    }

    pub fn load(&self, mut steps: Steps<'_>, share: f64) -> Load {
        let (mut prompts, mut decodes) = (Vec::new(), BTreeMap::new());
        for step in steps.by_ref() {
            if !step.decodes.is_empty() {
                let Bucket { seqs, keys, .. } = shape(&step.decodes);
                *decodes.entry(self.decode(seqs, keys)).or_default() += 1;
            }
            prompts.extend((!step.prompts.is_empty()).then_some(step.prompts));
        }
        Load { prompts, decodes, weight: share / steps.spent.max(f64::MIN_POSITIVE) }
    }

    /// Each shape with its weight, once the prompts have been grouped for `set`.
    pub fn passes(&self, loads: &[Load], set: &BucketSet) -> Result<Vec<(Bucket, f64)>> {
        let mut weights = BTreeMap::<Bucket, f64>::new();
        let mut add = |bucket, weight| *weights.entry(bucket).or_default() += weight;
        for Load { prompts, decodes, weight } in loads {
            decodes.iter().for_each(|(&bucket, &passes)| add(bucket, passes as f64 * weight));
            for chunks in prompts {
                for group in pass::group(chunks, set, None)? {
                    let own = shape(&Vec::from_iter(group.prompts().map(|index| chunks[index])));
                    match (own.seqs, group.layout()) {
                        (2.., Layout::Padded) => add(self.rectangle(own), *weight),
                        _ => add(self.row(own.tokens, own.keys), *weight),
                    }
                }
            }
        }
        let unseen = self.unseen();
        for bucket in &unseen {
            let least_cost = self.costs.cost(bucket, 0).max(1e-100);
            add(*bucket, UNSEEN / unseen.len() as f64 / least_cost);
        }
        Ok(weights.into_iter().collect())
    }

    /// Decodes and rows whose sizes double, over all that the limits allow.
    fn unseen(&self) -> Vec<Bucket> {
        let doubling = |min: usize, max: usize| {
            successors(Some(min.min(max)), move |&size| (size < max).then(|| max.min(2 * size)))
        };
        let (mut buckets, longest) = (Vec::new(), self.seq_len[1]);
        for tokens in doubling(self.grid.tokens, self.limits.tokens) {
            let contexts = doubling(self.grid.keys, longest).filter(|_| self.has_cache).chain([0]);
            buckets.extend(contexts.map(|context| self.row(tokens, tokens + context)));
        }
        for seqs in doubling(1, self.limits.seqs).filter(|_| self.has_cache) {
            let each = doubling(self.grid.keys, longest);
            buckets.extend(each.map(|keys| self.decode(seqs, seqs.saturating_mul(keys))));
        }
        buckets
    }

    /// A bucket with room for all the keys that its sequences may have.
    pub fn roomy(&self, seqs: usize, tokens: usize, query_len: usize) -> Bucket {
        let keys = self.limits.keys.min(seqs.saturating_mul(self.seq_len[0]));
        Bucket::new(seqs, tokens, query_len, keys)
    }

    fn with_keys(&self, roomy: Bucket, keys: usize) -> Bucket {
        let keys = if self.pays_for_keys { keys.min(self.limits.keys) } else { roomy.keys };
        Bucket::new(roomy.seqs, roomy.tokens, roomy.query_len, keys)
    }

    fn decode(&self, seqs: usize, keys: usize) -> Bucket {
        let seqs = round_up(seqs, 1).min(self.limits.seqs);
        self.with_keys(self.roomy(seqs, seqs, 1), round_up(keys, self.grid.keys))
    }

    pub fn row(&self, tokens: usize, keys: usize) -> Bucket {
        let (tokens, keys) = self.one_row(tokens, keys);
        self.with_keys(self.roomy(self.limits.seqs.min(tokens), tokens, tokens), keys)
    }

    fn rectangle(&self, Bucket { seqs, query_len, keys, .. }: Bucket) -> Bucket {
        let (width, keys) = self.one_row(query_len, keys.div_ceil(seqs));
        self.with_keys(self.roomy(seqs, seqs * width, width), seqs * keys)
    }

    /// A row's keys are its own tokens and whole blocks of context.
    fn one_row(&self, tokens: usize, keys: usize) -> (usize, usize) {
        let width = round_up(tokens, self.grid.tokens).min(self.limits.tokens);
        (width, width + round_up(keys.saturating_sub(width), self.grid.keys))
    }
}

fn round_up(size: usize, unit: usize) -> usize {
    let units = size.div_ceil(unit);
    let dropped = (usize::BITS - units.leading_zeros()).saturating_sub(SIGNIFICANT_BITS);
    units.next_multiple_of(1 << dropped).saturating_mul(unit)
}
