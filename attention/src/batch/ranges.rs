//! Cuts a batch's key ranges by its mask, so that kernels have one rule to apply.

use std::ops::Range;

use heedful_hal::reserve;
use heedful_kernels::{CheckedBatch, CheckedSequence};

use super::{Batch, pages};
use crate::{KeyRanges, Mask, RangePattern, Result, Spec, error::ensure, key_ranges::merge};

/// Checks the key ranges of one sequence after another.
pub(super) struct RangeCheck<'a> {
    given: &'a KeyRanges,
    most_per_query: usize,
    mask: Mask,
    alibi: bool,
    /// The ranges of the last sequence, as indices of [`CheckedBatch::key_ranges`].
    last: Range<usize>,
    columns: Vec<Range<usize>>,
}

impl<'a> RangeCheck<'a> {
    /// Empties the ranges of `checked`. The result is `None` if the spec has none.
    pub fn start(
        batch: &'a Batch,
        tokens: usize,
        spec: &Spec,
        mut mask: Mask,
        checked: &mut CheckedBatch,
    ) -> Result<Option<Self>> {
        checked.key_ranges.clear();
        checked.key_range_starts.clear();
        let (given, wanted) = (batch.key_ranges.is_some(), spec.key_ranges.is_some());
        ensure!(wanted || !given, "key_ranges are given, but the spec lacks Spec::with_key_ranges");
        ensure!(given || !wanted, "the spec has key_ranges, but Batch::set_key_ranges gave none");
        let Some((given, most_per_query)) = batch.key_ranges.as_ref().zip(spec.key_ranges) else {
            return Ok(None);
        };
        given.check()?;
        let queries = given.queries();
        ensure!(
            queries == tokens,
            "key_ranges has {queries} tokens, but the batch has {tokens} new tokens"
        );
        reserve(&mut checked.key_ranges, given.len())?;
        reserve(&mut checked.key_range_starts, tokens + 1)?;
        checked.key_range_starts.push(0);
        if given.pattern() == RangePattern::Spans {
            // The ranges say where attention is causal. A right window of 0 is causality too.
            (mask.causal, mask.window_right) = (false, mask.window_right.filter(|&keys| keys > 0));
        }
        let (alibi, columns) = (spec.alibi, Vec::new());
        Ok(Some(Self { given, most_per_query, mask, alibi, last: 0..0, columns }))
    }

    /// The rules of the mask that go by where a key is stored.
    pub fn mask_by_index(&self) -> Mask {
        if self.given.pattern() == RangePattern::Tree { Mask::full() } else { self.mask }
    }

    /// The keys that the mask shows a query whose ranges are `given`.
    fn shown(
        &self,
        sequence: &CheckedSequence,
        query: usize,
        given: &[Range<u32>],
    ) -> Result<Range<usize>> {
        if self.given.pattern() != RangePattern::Tree {
            return Ok(sequence.visible_keys(&self.mask, query));
        }
        // A draft's keys are its path from the first, so its position is their number, less one.
        ensure!(
            !self.alibi || given.len() <= 1,
            "new token {} is on a branch of a tree of drafts, but ALiBi goes by where a key is \
             stored: give the slopes as a bias",
            sequence.first_query + query
        );
        let path: usize = given.iter().map(|keys| keys.len()).sum();
        let first = self.mask.visible_positions(sequence.k_offset + path as i64 - 1).start;
        let hidden = first.saturating_sub(sequence.k_offset).max(0) as usize;
        let first_key = given.iter().flat_map(Clone::clone).nth(hidden);
        Ok(first_key.unwrap_or(0) as usize..sequence.keys.len)
    }

    /// Adds the next sequence's ranges to `checked`, and narrows its visible keys to them.
    pub fn add(
        &mut self,
        sequence: &mut CheckedSequence,
        checked: &mut CheckedBatch,
    ) -> Result<()> {
        let (ranges, most) = (&mut checked.key_ranges, self.most_per_query);
        let first = ranges.len();
        for query in 0..sequence.queries.len {
            let (token, before) = (sequence.first_query + query, ranges.len());
            let given = self.given.of_query(token);
            let shown = self.shown(sequence, query, given)?;
            let cut = |keys: &Range<u32>| {
                keys.start.max(shown.start as u32)..keys.end.min(shown.end as u32)
            };
            ranges.extend(given.iter().map(cut).filter(|keys| !keys.is_empty()));
            let count = ranges.len() - before;
            ensure!(
                count <= most,
                "key_ranges[{token}] has {count} separate ranges, but the spec allows {most}"
            );
            checked.key_range_starts.push(ranges.len());
        }
        self.last = first..ranges.len();
        let start = ranges[first..].iter().map(|keys| keys.start).min().unwrap_or(0);
        let end = ranges[first..].iter().map(|keys| keys.end).max().unwrap_or(0);
        sequence.visible = start as usize..end as usize;
        Ok(())
    }

    /// The columns of the last sequence's block table that its queries see, sorted and disjoint.
    pub fn seen_columns(
        &mut self,
        checked: &CheckedBatch,
        page_size: usize,
    ) -> Result<&[Range<usize>]> {
        let columns = |keys: &Range<u32>| {
            pages::columns(&(keys.start as usize..keys.end as usize), page_size)
        };
        self.columns.clear();
        reserve(&mut self.columns, self.last.len())?;
        self.columns.extend(checked.key_ranges[self.last.clone()].iter().map(columns));
        let count = merge(&mut self.columns);
        Ok(&self.columns[..count])
    }
}
