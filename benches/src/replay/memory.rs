//! Sizes a replay's caches and tensors, and refuses before allocating what would not fit.

use heedful::{
    Error, Result,
    model::{Kind, Model},
};

use super::{
    Options, Report,
    layers::{Allotment, rows},
    schedule::{Demand, page_bytes},
};

/// The memory for each of the model's kinds of layer.
pub fn allot(
    model: &Model,
    demand: &Demand,
    report: &Report,
    options: &Options,
) -> Result<Vec<Allotment>> {
    let tokens = report.buckets_used.keys().map(|bucket| bucket.tokens).max().unwrap_or(0);
    let allotment = |kind| Allotment { tokens, caches: 0, pages: pages(kind, demand) };
    let mut allotments: Vec<_> = model.kinds().iter().map(allotment).collect();
    if options.dry_run {
        return Ok(allotments);
    }

    let (mut tensors, mut caches) = (0, 0);
    for (kind, allotment) in model.kinds().iter().zip(&allotments) {
        let token_bytes: usize = rows(&kind.spec).iter().map(|row| row.bytes()).sum();
        tensors += token_bytes as u128 * tokens as u128;
        caches += u128::from(page_bytes(&kind.spec)) * allotment.pages as u128;
    }
    let limit = u128::from(options.max_memory);
    if tensors + caches > limit {
        let [limit, caches, tensors] =
            [limit, caches, tensors].map(|bytes| bytes.div_ceil(1 << 20));
        return Err(Error::Invalid(format!(
            "max_memory is {limit} MiB, but one cache for each kind of layer takes {caches} MiB, \
             and the tensors of {tokens} tokens take {tensors} MiB: raise it, replay fewer \
             requests, or make it a dry run"
        )));
    }
    let affordable = (limit - tensors).checked_div(caches).unwrap_or(1);
    for &kind in model.kind_of_each_layer() {
        let has_cache = model.kinds()[kind].spec.page_size.is_some();
        allotments[kind].caches +=
            usize::from(has_cache && (allotments[kind].caches as u128) < affordable);
    }
    Ok(allotments)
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
    demand.pages.min(each.saturating_mul(demand.requests).saturating_add(new))
}
