//! Finds the cheapest way to cut prompts, sorted by length, into groups.

use super::{Group, Layout, Prompt, group::tensor_shape};
use crate::{
    Bucket, Error, Result,
    bucket::BucketSet,
    limits::{MAX_KEYS, MAX_SEQS, check_range},
};

/// Groups `prompts`, and picks each group's layout and bucket, by the set's costs.
///
/// Prompts of like length share a group. The total is the least of all such groupings, and so is
/// never more than [`group_as`] gives with either layout. Every group is within the set's limits;
/// a prompt that is beyond them on its own is an error.
pub fn group(prompts: &[Prompt], buckets: &BucketSet) -> Result<Vec<Group>> {
    Ok(Search::new(prompts, buckets)?.cheapest(&[Layout::Merged, Layout::Padded]))
}

/// Puts all of `prompts` in one group of the given layout, as an engine with a global switch does.
///
/// If no bucket holds them all, it makes the cheapest groups that have that layout.
pub fn group_as(layout: Layout, prompts: &[Prompt], buckets: &BucketSet) -> Result<Vec<Group>> {
    let search = Search::new(prompts, buckets)?;
    Ok(match search.choices(prompts.len(), layout).find(|choice| choice.start == 0) {
        Some(choice) => vec![search.group(choice, prompts.len())],
        None => search.cheapest(&[layout]),
    })
}

struct Search<'a> {
    /// Each prompt with its index in the caller's list, the shortest first.
    sorted: Vec<(usize, Prompt)>,
    /// `before[i]` sums up the first `i` of those.
    before: Vec<Sums>,
    buckets: &'a BucketSet,
}

#[derive(Clone, Copy, Default)]
struct Sums {
    tokens: u64,
    keys: u64,
    pairs: u128,
}

/// A way to run the sorted prompts from `start` up to some end.
#[derive(Clone, Copy)]
struct Choice {
    start: usize,
    layout: Layout,
    bucket: Bucket,
    cost: f64,
}

impl<'a> Search<'a> {
    fn new(prompts: &[Prompt], buckets: &'a BucketSet) -> Result<Self> {
        check_range("the number of prompts", prompts.len(), 0..=MAX_SEQS)?;
        let check = |prompt: &Prompt| {
            check_range("the number of new tokens", prompt.tokens, 1..=MAX_KEYS)?;
            check_range("the number of keys", prompt.seq_len(), 1..=MAX_KEYS)?;
            buckets.select(&Bucket::new(1, prompt.tokens, prompt.tokens, prompt.seq_len()))
        };
        for (index, prompt) in prompts.iter().enumerate() {
            check(prompt).map_err(|error| Error::Invalid(format!("prompt {index}: {error}")))?;
        }
        let mut sorted = Vec::from_iter(prompts.iter().copied().enumerate());
        sorted.sort_by_key(|(_, prompt)| (prompt.tokens, prompt.context));
        let mut before = vec![Sums::default()];
        for (_, prompt) in &sorted {
            let mut sums = before[before.len() - 1];
            sums.tokens += prompt.tokens as u64;
            sums.keys += prompt.seq_len() as u64;
            sums.pairs += prompt.tokens as u128 * prompt.seq_len() as u128;
            before.push(sums);
        }
        Ok(Self { sorted, before, buckets })
    }

    fn cheapest(&self, layouts: &[Layout]) -> Vec<Group> {
        // `totals[end]` is the least cost of the first `end` prompts, and `lasts[end - 1]` is the
        // last group in it.
        let (mut totals, mut lasts) = (vec![0.0_f64], Vec::new());
        for end in 1..=self.sorted.len() {
            let choices = layouts.iter().flat_map(|&layout| self.choices(end, layout));
            let priced = choices.map(|choice| (totals[choice.start] + choice.cost, choice));
            let best = priced.min_by(|a, b| a.0.total_cmp(&b.0));
            let (total, last) = best.expect("each prompt was checked to have a bucket on its own");
            totals.push(total);
            lasts.push(last);
        }
        let (mut groups, mut end) = (Vec::new(), lasts.len());
        while end > 0 {
            groups.push(self.group(lasts[end - 1], end));
            end = lasts[end - 1].start;
        }
        groups.reverse();
        groups
    }

    /// For each bucket that is the cheapest for some group that stops at `end`, the largest such
    /// group. A smaller one would leave more prompts to the groups before it, and save nothing.
    fn choices(&self, end: usize, layout: Layout) -> impl Iterator<Item = Choice> {
        let (limits, costs) = (self.buckets.limits(), self.buckets.costs());
        let fits =
            move |bucket: &Bucket, shape| limits.covers(&shape) && holds(bucket, &shape, layout);
        // A bucket that is too small for a group is too small for every larger one.
        let (mut buckets, mut start) = (self.buckets.buckets().iter(), end);
        std::iter::from_fn(move || {
            let one_more = self.shape(start.checked_sub(1)?, end);
            let bucket = *buckets.find(|bucket| fits(bucket, one_more))?;
            start = first_where(start - 1, |start| fits(&bucket, self.shape(start, end)));
            let pairs = self.before[end].pairs - self.before[start].pairs;
            Some(Choice { start, layout, bucket, cost: costs.cost(&bucket, pairs as u64) })
        })
    }

    /// The shape of the sorted prompts from `start` up to `end`, of which there is at least one.
    fn shape(&self, start: usize, end: usize) -> Bucket {
        let (from, to) = (self.before[start], self.before[end]);
        let [tokens, keys] = [to.tokens - from.tokens, to.keys - from.keys]
            .map(|sum| usize::try_from(sum).unwrap_or(usize::MAX));
        Bucket::new(end - start, tokens, self.sorted[end - 1].1.tokens, keys)
    }

    fn group(&self, Choice { start, layout, bucket, cost }: Choice, end: usize) -> Group {
        Group::new(self.sorted[start..end].to_vec(), layout, bucket, cost)
    }
}

/// The least number for which `holds`, given that it holds from there up to `known`.
fn first_where(known: usize, holds: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, known);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if holds(middle) { (low, middle) } else { (middle + 1, high) };
    }
    high
}

/// A bucket is a tensor of rows that each have `query_len` tokens.
fn holds(bucket: &Bucket, shape: &Bucket, layout: Layout) -> bool {
    bucket.covers(shape)
        && match layout {
            Layout::Merged => shape.tokens <= bucket.query_len,
            Layout::Padded => shape.seqs <= tensor_shape(bucket, layout)[0],
        }
}
