//! A replay's bucket set, sized from the largest steps of its trace.

use heedful::{
    Bucket, Error, Result,
    bucket::{BucketSet, Ladder},
    limits::MAX_TOKENS,
    model::Model,
};

use super::{
    Buckets, Options,
    schedule::{Schedule, envelope},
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
    let (demand, costs) = (schedule.demand, options.costs(model));
    let round = |tokens: usize| {
        tokens.next_multiple_of(TOKEN_STEP).min(options.max_batch_tokens).max(tokens)
    };
    let mut limits = envelope(demand.prefill, demand.decode);
    (limits.tokens, limits.query_len) = (round(limits.tokens), round(limits.query_len));
    limits.keys = limits.keys.max(limits.tokens + demand.prefill_context);

    let set = BucketSet::builder(limits).costs(costs);
    // Rectangles start at two rows, since one row is a merged bucket already.
    let most_rows = demand.prefill.seqs.min(MAX_TOKENS / limits.query_len.max(1));
    let (merged, padded, rows) = match &options.buckets {
        Buckets::FromTrace => (
            &widths(limits.tokens, MERGED_WIDTHS, TOKEN_STEP)?,
            &widths(limits.query_len, PADDED_WIDTHS, usize::MAX)?,
            heights(2, most_rows, PADDED_HEIGHTS)?,
        ),
        Buckets::Ladder(tokens) => {
            let doubling =
                (1..=most_rows.next_power_of_two().ilog2()).map(|n| most_rows.min(1 << n));
            (tokens, tokens, Ladder::new(doubling)?)
        }
        Buckets::Listed(buckets) => return set.buckets(buckets.iter().copied()).build(),
        Buckets::Set(set) => {
            let too_small = |error| {
                let way_out = "give the limits on sequences and tokens that the set was made for";
                Error::Invalid(format!("in the trace's largest step, {error}: {way_out}"))
            };
            set.select(&envelope(demand.prefill, demand.decode)).map_err(too_small)?;
            return set.with_costs(costs);
        }
    };

    let key_sizes = if options.dense { DENSE_KEY_SIZES } else { 1 };
    // The keys, a quarter of them, and so on.
    let shares_of = |keys: usize| (0..key_sizes).map(move |index| keys.div_ceil(1 << (2 * index)));
    let mut decodes = Vec::new();
    for &seqs in heights(1, demand.decode.seqs, DECODE_HEIGHTS)?.values() {
        let keys = shares_of(demand.decode.keys.min(seqs * demand.seq_len));
        decodes.extend(keys.map(|keys| Bucket::new(seqs, seqs, 1, keys)));
    }
    let context = Ladder::new(shares_of(demand.prefill_context).chain(options.dense.then_some(0)))?;
    let set = set.buckets(decodes).merged_prefill(merged, &context);
    set.padded_prefill(&rows, padded, &context).build()
}

/// `count` even steps up to `max`, after a ramp that doubles from `ramp_from` if that is lower.
fn widths(max: usize, count: usize, ramp_from: usize) -> Result<Ladder> {
    let step = max.div_ceil(count).max(1).next_multiple_of(TOKEN_STEP);
    Ladder::linear(ramp_from.min(step).min(max), step, max)
}

/// Up to `count` numbers of rows from `min` to `max`, a constant ratio apart.
fn heights(min: usize, max: usize, count: usize) -> Result<Ladder> {
    if max < min { Ladder::new([]) } else { Ladder::exponential(min, 1, max, count) }
}
