//! Which keys a query sees by position. This shares no logic with the kernels' masks, and counts
//! in `i128` so that nothing can overflow.

use std::ops::Range;

use heedful::Mask;

use crate::{Case, CaseSequence, case::Placed};

/// The position of a sequence's first query.
pub(crate) fn first_query(sequence: &CaseSequence) -> i128 {
    let end = i128::from(sequence.k_offset) + sequence.seq_len as i128;
    sequence.q_offset.map_or(end - sequence.query_len as i128, i128::from)
}

/// The index of the key that is nearest to a sequence's `query`th new token, or 0 with no keys.
pub(crate) fn own_key(sequence: &CaseSequence, query: usize) -> usize {
    let index = first_query(sequence) + query as i128 - i128::from(sequence.k_offset);
    index.min(sequence.seq_len as i128 - 1).max(0) as usize
}

impl Case {
    /// The keys that one query sees by the mask and its key ranges: sorted, apart and not empty.
    pub(crate) fn keys_of(&self, placed: Placed<'_>, query: usize) -> Vec<Range<usize>> {
        let shown = shown_keys(&self.mask, placed.sequence, query..query + 1);
        let Some(ranges) = &self.key_ranges else { return union(vec![shown]) };
        let count = ranges.shape()[1];
        let cut = |row: usize| {
            let mut bounds =
                ranges.indices(row).map(|b| (b as usize).clamp(shown.start, shown.end));
            bounds.next().unwrap_or(0)..bounds.next().unwrap_or(0)
        };
        union(((placed.first_token + query) * count..).take(count).map(cut).collect())
    }

    /// Like [`keys_of`](Self::keys_of), for all of a sequence's queries together.
    pub(crate) fn seen_keys(&self, placed: Placed<'_>) -> Vec<Range<usize>> {
        let queries = 0..placed.sequence.query_len;
        union(match self.key_ranges {
            None => vec![shown_keys(&self.mask, placed.sequence, queries)],
            Some(_) => queries.flat_map(|query| self.keys_of(placed, query)).collect(),
        })
    }

    /// The columns of a paged sequence's block table that hold its seen keys. Some come twice.
    pub(crate) fn seen_columns(&self, placed: Placed<'_>) -> impl Iterator<Item = usize> + use<> {
        let [_, page_size, _] = self.extent(&self.k);
        let columns =
            move |keys: Range<usize>| keys.start / page_size..keys.end.div_ceil(page_size);
        self.seen_keys(placed).into_iter().flat_map(columns)
    }
}

fn union(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}

/// Whether the query at position `p` sees the key at position `j`.
fn sees(mask: &Mask, p: i128, j: i128) -> bool {
    (!mask.causal || j <= p)
        && mask.window_left.is_none_or(|left| j >= p - left as i128)
        && mask.window_right.is_none_or(|right| j <= p + right as i128)
        && mask.chunk.is_none_or(|size| j.div_euclid(size as i128) == p.div_euclid(size as i128))
}

/// The indices of the keys that `mask` shows to at least one of these queries.
fn shown_keys(mask: &Mask, sequence: &CaseSequence, queries: Range<usize>) -> Range<usize> {
    let first = first_query(sequence) + queries.start as i128;
    let last = first + queries.len() as i128 - 1;
    // A query sees an unbroken run of positions around its own, so the runs of all leave no gap.
    let start = first_key_where(sequence, |j| j >= first || sees(mask, first, j));
    let end = first_key_where(sequence, |j| j > last && !sees(mask, last, j));
    if queries.is_empty() || start >= end { 0..0 } else { start..end }
}

/// Bisects for the first key whose position meets a condition that then stays met.
fn first_key_where(sequence: &CaseSequence, holds: impl Fn(i128) -> bool) -> usize {
    let (mut low, mut high) = (0, sequence.seq_len);
    while low < high {
        let middle = low.midpoint(high);
        if holds(i128::from(sequence.k_offset) + middle as i128) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shown_keys_are_those_that_some_query_sees() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..20_000 {
            let mut mask = Mask::full();
            mask.causal = rng.bool();
            mask.window_left = rng.bool().then(|| rng.usize(0..6));
            mask.window_right = rng.bool().then(|| rng.usize(0..6));
            mask.chunk = rng.bool().then(|| rng.usize(1..6));
            let mut sequence = CaseSequence::new(rng.usize(0..5), rng.usize(0..12));
            sequence.k_offset = rng.i64(-9..9);
            sequence.q_offset = rng.bool().then(|| rng.i64(-20..20));

            let some = rng.usize(..=sequence.query_len)..sequence.query_len;
            let queries = some.clone().map(|i| first_query(&sequence) + i as i128);
            let seen = (0..sequence.seq_len).filter(|&key| {
                queries.clone().any(|p| sees(&mask, p, (sequence.k_offset + key as i64).into()))
            });
            assert!(seen.eq(shown_keys(&mask, &sequence, some)), "{mask:?} {sequence:?}");
        }
    }
}
