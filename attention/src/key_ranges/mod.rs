//! The keys that each query of a step may see, as a few ranges.

mod from_mask;
mod patterns;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    Result,
    error::{Shortage, ensure},
    limits::{MAX_KEYS, MAX_TOKENS, check_range},
};

/// For each new token of a step, the ranges of keys that it may see.
///
/// Ranges say what a [`Mask`](crate::Mask) cannot: that an image's tokens see each other, or that
/// a draft token sees only its ancestors. Keys outside them cost nothing. A key is visible if it
/// lies in any of its query's ranges, and the plan's mask shows it too.
///
/// Queries come in the batch's order, sequence after sequence. Keys count from each sequence's
/// first stored key.
///
/// ```
/// use heedful::{Attention, Batch, DType, KeyRanges, Mask, Runtime, Spec};
///
/// // Six tokens, of which 1, 2 and 3 are an image.
/// let mut batch = Batch::packed([6]);
/// let ranges = KeyRanges::from_spans(&batch, &[[1..4]])?;
/// assert_eq!(Vec::from_iter(ranges.iter().map(|keys| keys[0].end)), [1, 4, 4, 4, 5, 6]);
/// batch.set_key_ranges(ranges);
///
/// let spec = Spec::new(8, 2, 64, DType::F32).with_key_ranges(1);
/// let plan = Attention::new(&Runtime::cpu()?, spec)?.plan(&batch, Mask::full())?;
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KeyRanges {
    /// Query after query. Each query's are sorted, and none is empty or touches the next.
    ranges: Vec<Range<u32>>,
    /// Where each query's ranges end in `ranges`.
    ends: Vec<usize>,
    most_per_query: usize,
    pattern: RangePattern,
    shortage: Shortage,
}

/// What [`KeyRanges`] stand for, which decides how a plan's mask applies to them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RangePattern {
    /// A key is visible if the ranges and the mask both show it.
    #[default]
    Plain,
    /// The ranges say where attention is causal, so the mask's own causality does not apply.
    Spans,
    /// A query's keys are its path through a tree, so windows and chunks go by its depth.
    Tree,
}

impl KeyRanges {
    /// The ranges of no queries. Add them with [`push`](Self::push).
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a contiguous `[tokens, per_query, 2]` array of half-open ranges, each `start, end`.
    ///
    /// # Errors
    ///
    /// If a bound is negative, or the array has another length than its shape.
    pub fn from_array(
        bounds: &[impl Copy + Into<i64>],
        tokens: usize,
        per_query: usize,
    ) -> Result<Self> {
        check_range("the number of tokens in key_ranges", tokens, 0..=MAX_TOKENS)?;
        ensure!(
            per_query.checked_mul(2 * tokens) == Some(bounds.len()),
            "key_ranges has {} bounds, but its shape is [{tokens}, {per_query}, 2]",
            bounds.len()
        );
        if let Some(at) = bounds.iter().position(|&bound| bound.into() < 0) {
            let (token, range, side) = (at / 2 / per_query, at / 2 % per_query, at % 2);
            return Err(crate::Error::Invalid(format!(
                "key_ranges[{token}][{range}][{side}] is {}, but must not be negative",
                bounds[at].into()
            )));
        }
        let (pairs, _) = bounds.as_chunks();
        let mut ranges = Self::new();
        for token in 0..tokens {
            let of_query = pairs[token * per_query..][..per_query].iter();
            ranges
                .push(of_query.map(|&[start, end]| key_index(start.into())..key_index(end.into())));
        }
        ranges.checked()
    }

    /// Says what the ranges stand for, where they have been through an array.
    #[must_use]
    pub fn with_pattern(self, pattern: RangePattern) -> Self {
        Self { pattern, ..self }
    }

    /// What the ranges stand for.
    pub fn pattern(&self) -> RangePattern {
        self.pattern
    }

    /// Adds the next query. Its ranges may be empty, unsorted or overlapping, and may reach past
    /// the last key. If memory runs out, planning says so.
    pub fn push(&mut self, keys: impl IntoIterator<Item = Range<usize>>) {
        let first = self.ranges.len();
        let bound = |key: usize| key.min(MAX_KEYS) as u32;
        let keys = keys.into_iter().map(|keys| bound(keys.start)..bound(keys.end));
        self.shortage.extend(&mut self.ranges, keys.filter(|keys| !keys.is_empty()));
        let count = merge(&mut self.ranges[first..]);
        self.ranges.truncate(first + count);
        self.shortage.extend(&mut self.ends, [first + count]);
        self.most_per_query = self.most_per_query.max(count);
    }

    /// How many queries there are.
    pub fn queries(&self) -> usize {
        self.ends.len()
    }

    /// The most ranges that any query has, which is enough for
    /// [`Spec::with_key_ranges`](crate::Spec::with_key_ranges). Ranges that touch count as one.
    pub fn most_per_query(&self) -> usize {
        self.most_per_query
    }

    /// Each query's ranges, sorted and merged, without the empty ones.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[Range<u32>]> {
        (0..self.queries()).map(|query| self.of_query(query))
    }

    /// The ranges of all queries together.
    pub(crate) fn len(&self) -> usize {
        self.ranges.len()
    }

    /// Refuses ranges that lack some queries, since memory ran out.
    pub(crate) fn check(&self) -> Result<()> {
        self.shortage.check()
    }

    fn checked(self) -> Result<Self> {
        self.check().map(|()| self)
    }

    /// One query's ranges, as [`iter`](Self::iter) gives them.
    ///
    /// # Panics
    ///
    /// If `query` is not below [`queries`](Self::queries).
    pub fn of_query(&self, query: usize) -> &[Range<u32>] {
        let start = query.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.ranges[start..self.ends[query]]
    }
}

/// The nearest index that a key can have, or that a range of keys can end at.
fn key_index(index: i64) -> usize {
    index.clamp(0, MAX_KEYS as i64) as usize
}

/// Sorts ranges and joins those that touch. Returns how many are left, at the front.
pub(crate) fn merge<T: Copy + Ord>(ranges: &mut [Range<T>]) -> usize {
    ranges.sort_unstable_by_key(|range| range.start);
    let mut last = 0;
    for next in 1..ranges.len() {
        if ranges[next].start <= ranges[last].end {
            ranges[last].end = ranges[last].end.max(ranges[next].end);
        } else {
            last += 1;
            ranges.swap(last, next);
        }
    }
    ranges.len().min(last + 1)
}
