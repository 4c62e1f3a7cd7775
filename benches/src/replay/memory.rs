//! Sizes a replay's caches and tensors, and refuses before allocating what would not fit.

use heedful::{
    Result, bail,
    model::{Kind, Model},
};

use super::{
    Options, Report,
    layers::rows,
    schedule::{Demand, first_layer, page_bytes},
    tensors::Allotment,
};
use crate::linear::{self, LinearSizes};

/// About what planning keeps for each token of a bucket, and for each page in use.
const PLAN_BYTES_PER_ENTRY: u128 = 24;

pub struct Memory {
    /// For each of the model's kinds of attention.
    pub kinds: Vec<Allotment>,
    pub linear: Allotment,
}

pub fn allot(model: &Model, demand: &Demand, report: &Report, options: &Options) -> Result<Memory> {
    let capacities = || report.buckets_used.keys().map(|bucket| bucket.tokens);
    let tokens = capacities().max().unwrap_or(0);
    let allotment =
        |kind| Allotment { tokens, seq_len: demand.seq_len, sets: 0, pages: pages(kind, demand) };
    let mut allotments: Vec<_> = model.kinds().iter().map(allotment).collect();

    let entries = capacities().chain([demand.pages]).map(|count| count as u128).sum::<u128>();
    let plans = PLAN_BYTES_PER_ENTRY * entries * allotments.len() as u128;
    let (mut tensors, mut caches) = (0, 0);
    for (kind, allotment) in model.kinds().iter().zip(&allotments).filter(|_| !options.dry_run) {
        let token_bytes: usize = rows(first_layer(model, kind)).iter().map(|row| row.bytes()).sum();
        tensors += token_bytes as u128 * tokens as u128;
        caches += u128::from(page_bytes(model, kind)) * allotment.pages as u128;
    }
    // A cached prefix with a state has at least this many pages of its own.
    let block_pages = (options.block_tokens / options.page_size).max(1);
    let (slots, mut spare) = (demand.requests + demand.prefix_pages / block_pages, 0);
    for spec in model.linear().filter(|_| !options.dry_run).into_iter().flat_map(linear::specs) {
        tensors += LinearSizes::of(spec).layer_bytes(tokens, 0);
        spare += LinearSizes::of(spec).layer_bytes(0, slots);
    }
    caches += spare;
    let limit = u128::from(options.max_memory);
    if plans + tensors + caches + spare > limit {
        let [limit, caches, passes] =
            [limit, caches + spare, plans + tensors].map(|bytes| bytes.div_ceil(1 << 20));
        bail!(
            "max_memory is {limit} MiB, but one cache for each kind of layer takes {caches} MiB, \
             and passes of up to {tokens} tokens take {passes} MiB: raise it, or replay fewer \
             requests or with a smaller budget"
        );
    }
    // A dry run has no tensors at all.
    let affordable = (limit - plans - spare).checked_div(tensors + caches).unwrap_or(0);
    for &kind in model.kind_of_each_layer() {
        allotments[kind].sets += usize::from((allotments[kind].sets as u128) < affordable);
    }
    let sets = model.linear().map_or(0, |linear| affordable.min(linear.indices.len() as u128));
    let linear = Allotment { tokens, seq_len: demand.seq_len, sets: sets as usize, pages: slots };
    Ok(Memory { kinds: allotments, linear })
}

/// The most pages that layers of this kind hold at once.
fn pages(kind: &Kind, demand: &Demand) -> usize {
    let Some(page_size) = kind.spec.page_size else { return 0 };
    let Some(reach) = kind.mask.window_left.into_iter().chain(kind.mask.chunk).min() else {
        return demand.pages;
    };
    // A request holds the keys within reach and its new ones. Each end may fall inside a page, and
    // the division drops a remainder.
    let each = (reach / page_size).saturating_add(3);
    let new = demand.prefill.tokens.div_ceil(page_size);
    demand.pages.min(each.saturating_mul(demand.requests).saturating_add(new + demand.prefix_pages))
}
