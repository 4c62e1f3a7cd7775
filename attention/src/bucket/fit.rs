//! The ladder that pads a given list of lengths least, found exactly by dynamic programming.

use std::{collections::BTreeMap, ops::Range};

use super::{Ladder, MAX_BUCKETS, ladder::MAX_VALUE};
use crate::{Result, error::ensure, limits::check_range};

/// The most entries in the table of choices: values wanted times values to choose from.
const MAX_CHOICES: usize = 1 << 24;

impl Ladder {
    /// The `count` multiples of `step` that pad `lengths` with the fewest tokens.
    ///
    /// There are fewer values if the lengths round up to fewer than `count` multiples.
    pub fn fitted(
        lengths: impl IntoIterator<Item = usize>,
        count: usize,
        step: usize,
    ) -> Result<Self> {
        check_range("count", count, 1..=MAX_BUCKETS)?;
        check_range("step", step, 1..=MAX_VALUE)?;
        let histogram = Histogram::new(lengths, step)?;
        let sizes = histogram.sizes.len();
        ensure!(sizes > 0, "there is no length above 0 to fit a ladder to");
        if count >= sizes {
            return Self::new(histogram.sizes);
        }
        ensure!(
            count.saturating_mul(sizes) <= MAX_CHOICES,
            "count is {count}, but the lengths round to {sizes} sizes, which allows at most {}: \
             take a larger step",
            MAX_CHOICES / sizes
        );

        // `tokens[end]` is the least total for the first `end` sizes, with the values so far.
        let mut tokens: Vec<_> = (0..=sizes).map(|end| histogram.padded(0..end)).collect();
        let mut rounds = Vec::new();
        for _ in 1..count {
            let mut round = Round { tokens: vec![0; sizes + 1], starts: vec![0; sizes + 1] };
            round.fill(&histogram, &tokens, 1..sizes + 1, 0..sizes);
            tokens = round.tokens;
            rounds.push(round.starts);
        }
        let mut ends = vec![sizes];
        for starts in rounds.iter().rev() {
            ends.push(starts[ends[ends.len() - 1]]);
        }
        Self::new(ends.into_iter().filter(|&end| end > 0).map(|end| histogram.sizes[end - 1]))
    }
}

/// The multiples of the step that lengths round up to. No other value is worth having.
struct Histogram {
    sizes: Vec<usize>,
    /// `below[i]` is how many lengths round to one of the first `i` sizes.
    below: Vec<u128>,
}

impl Histogram {
    fn new(lengths: impl IntoIterator<Item = usize>, step: usize) -> Result<Self> {
        let mut counts = BTreeMap::<usize, u128>::new();
        for length in lengths.into_iter().filter(|&length| length > 0) {
            check_range("a length", length, 0..=MAX_VALUE)?;
            *counts.entry(length.next_multiple_of(step)).or_default() += 1;
        }
        let mut below = vec![0];
        counts.values().for_each(|count| below.push(below[below.len() - 1] + count));
        Ok(Self { sizes: counts.into_keys().collect(), below })
    }

    /// The tokens of a run of sizes, once all are padded to the last of them.
    fn padded(&self, run: Range<usize>) -> u128 {
        let size = run.end.checked_sub(1).map_or(0, |last| self.sizes[last]);
        (self.below[run.end] - self.below[run.start]) * size as u128
    }
}

/// The best totals with one more value, and where the run of that value starts in each.
struct Round {
    tokens: Vec<u128>,
    starts: Vec<usize>,
}

impl Round {
    /// The best start never falls as the end rises, so solving the middle end halves the search.
    fn fill(
        &mut self,
        sizes: &Histogram,
        before: &[u128],
        ends: Range<usize>,
        starts: Range<usize>,
    ) {
        let end = ends.start + ends.len() / 2;
        let total = |start: usize| (before[start] + sizes.padded(start..end), start);
        let searched = if ends.is_empty() { 0..0 } else { starts.start..starts.end.min(end) };
        let Some((tokens, start)) = searched.map(total).min() else { return };
        (self.tokens[end], self.starts[end]) = (tokens, start);
        self.fill(sizes, before, ends.start..end, starts.start..start + 1);
        self.fill(sizes, before, end + 1..ends.end, start..starts.end);
    }
}
