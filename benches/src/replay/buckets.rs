//! A replay's bucket set, sized from the largest steps of its trace.

use heedful::{
    Bucket, Error, Result,
    bucket::{BucketSet, BucketSetBuilder, Ladder},
    limits::MAX_TOKENS,
    model::Model,
};

use super::{
    Buckets, Options,
    schedule::{Demand, Schedule, envelope},
};

/// Rows of prefill are a multiple of this, as vllm-gaudi's are, unless the budget cuts them short.
const TOKEN_STEP: usize = 128;

// Each bucket may cost a device seconds to compile, so the ladders are short.
const MERGED_WIDTHS: usize = 8;
const PADDED_WIDTHS: usize = 4;
const PADDED_HEIGHTS: usize = 3;
const DECODE_HEIGHTS: usize = 5;
/// Only a dense device pays for keys that a batch does not have. Any other gets one size.
const DENSE_KEY_SIZES: usize = 3;

pub fn choose(model: &Model, schedule: &Schedule, options: &Options) -> Result<BucketSet> {
    let (demand, costs) = (&schedule.demand(), options.costs(model));
    let round = |tokens: usize| {
        tokens.next_multiple_of(TOKEN_STEP).min(options.max_batch_tokens).max(tokens)
    };
    let mut limits = envelope(demand.prefill, demand.decode);
    (limits.tokens, limits.query_len) = (round(limits.tokens), round(limits.query_len));
    limits.keys = limits.keys.max(limits.tokens + demand.prefill_context);

    let set = BucketSet::builder(limits).costs(costs);
    let ladders = Ladders { demand, key_sizes: if options.dense { DENSE_KEY_SIZES } else { 1 } };
    // Rectangles start at two rows, since one row is a merged bucket already.
    let most_rows = demand.prefill.seqs.min(MAX_TOKENS / limits.query_len.max(1));
    match &options.buckets {
        Buckets::FromTrace => {
            let merged = widths(limits.tokens, MERGED_WIDTHS, TOKEN_STEP)?;
            let padded = widths(limits.query_len, PADDED_WIDTHS, usize::MAX)?;
            ladders.add_to(set, &merged, &padded, heights(2, most_rows, PADDED_HEIGHTS)?)
        }
        Buckets::Ladder(tokens) => {
            let doubling =
                (1..=most_rows.next_power_of_two().ilog2()).map(|n| most_rows.min(1 << n));
            ladders.add_to(set, tokens, tokens, doubling.collect())
        }
        Buckets::Listed(buckets) => set.buckets(buckets.iter().copied()).build(),
        Buckets::Set(set) => {
            let too_small = |error| {
                let way_out = "give the limits on sequences and tokens that the set was made for";
                Error::Invalid(format!("in the trace's largest step, {error}: {way_out}"))
            };
            set.select(&envelope(demand.prefill, demand.decode)).map_err(too_small)?;
            set.with_costs(costs)
        }
    }
}

/// `count` even steps up to `max`, after a ramp that doubles from `ramp_from` if that is lower.
fn widths(max: usize, count: usize, ramp_from: usize) -> Result<Ladder> {
    let step = max.div_ceil(count).max(1).next_multiple_of(TOKEN_STEP);
    Ladder::linear(ramp_from.min(step).min(max), step, max)
}

struct Ladders<'a> {
    demand: &'a Demand,
    key_sizes: usize,
}

impl Ladders<'_> {
    fn add_to(
        &self,
        set: BucketSetBuilder,
        merged: &Ladder,
        padded: &Ladder,
        rows: Vec<usize>,
    ) -> Result<BucketSet> {
        let Demand { decode, prefill_context, seq_len, .. } = *self.demand;
        let mut decodes = Vec::new();
        for seqs in heights(1, decode.seqs, DECODE_HEIGHTS)? {
            let keys = self.shares_of(decode.keys.min(seqs * seq_len));
            decodes.extend(keys.map(|keys| Bucket::new(seqs, seqs, 1, keys)));
        }
        let no_context = (self.key_sizes > 1).then_some(0);
        let context = Ladder::new(self.shares_of(prefill_context).chain(no_context))?;
        let set = set.buckets(decodes).merged_prefill(merged, &context);
        set.padded_prefill(&Ladder::new(rows)?, padded, &context).build()
    }

    /// `keys`, a quarter of that, and so on.
    fn shares_of(&self, keys: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.key_sizes).map(move |index| keys.div_ceil(1 << (2 * index)))
    }
}

/// Up to `count` numbers of rows from `min` to `max`, a constant ratio apart.
fn heights(min: usize, max: usize, count: usize) -> Result<Vec<usize>> {
    Ok(if max < min {
        Vec::new()
    } else {
        Ladder::exponential(min, 1, max, count)?.values().into()
    })
}
