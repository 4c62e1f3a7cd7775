//! A batch after it has been checked: what a back end lowers to its own work list.

use std::ops::Range;

use crate::Mask;

/// A run of tokens in a `[rows, tokens, heads, dim]` tensor. A packed tensor has one row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Span {
    /// The index along the first axis.
    pub row: usize,
    /// The first token's index along the second axis.
    pub start: usize,
    /// How many tokens there are.
    pub len: usize,
}

/// One sequence of a [`CheckedBatch`]. Keys are indexed from the first that is stored.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CheckedSequence {
    /// Its new tokens in Q, the output, `lse`, the mask and the bias. No two sequences' overlap.
    pub queries: Span,
    /// Its keys in K and V. With a paged cache only the length has a meaning.
    pub keys: Span,
    /// The position of its first query, within ±2⁶⁰.
    pub q_offset: i64,
    /// The position of key 0, within ±2⁶⁰.
    pub k_offset: i64,
    /// The keys that at least one query sees. Any other may hold NaN, or have no page at all.
    ///
    /// Key ranges may leave gaps within it. Keys in a gap may hold NaN too, but have a valid page.
    pub visible: Range<usize>,
    /// Its entries of [`CheckedBatch::pages`]. The first holds key `visible.start`.
    pub pages: Range<usize>,
    /// How many new tokens the sequences before it have.
    pub first_query: usize,
}

impl CheckedSequence {
    /// The keys that `mask` shows the `query`th new token. Neither end falls as `query` rises.
    #[inline]
    pub fn visible_keys(&self, mask: &Mask, query: usize) -> Range<usize> {
        let positions = mask.visible_positions(self.q_offset + query as i64);
        let index = |position: i64| {
            position.saturating_sub(self.k_offset).clamp(0, self.keys.len as i64) as usize
        };
        index(positions.start)..index(positions.end)
    }

    /// The key nearest to the `query`th new token, and how many positions away it is.
    ///
    /// ALiBi's distance to key `j` is `gap + |nearest - j|`. The gap is the same for a whole row,
    /// so a kernel applies it to `lse` alone, and far queries lose no precision in f32.
    #[inline]
    pub fn nearest_key(&self, query: usize) -> (usize, u64) {
        let index = self.q_offset + query as i64 - self.k_offset;
        let nearest = index.clamp(0, (self.keys.len as i64 - 1).max(0));
        (nearest as usize, index.abs_diff(nearest))
    }
}

/// One step's sequences, checked against the spec, the stated limits and the bucket.
///
/// Rows, token indices, lengths and page ids all fit an `i32`, and so does the sum of the new
/// tokens. The sum of the keys may not.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CheckedBatch {
    /// The mask of all sequences.
    pub mask: Mask,
    /// The sequences, in the caller's order. Some may have no queries or no keys.
    pub sequences: Vec<CheckedSequence>,
    /// The pages that hold visible keys, sequence after sequence. Empty without a cache.
    pub pages: Vec<u32>,
    /// Every query's key ranges, one query after another, if the spec has key ranges.
    ///
    /// A query's ranges have been cut by `mask` and by its sequence's length. They are sorted, and
    /// none is empty or touches the next.
    pub key_ranges: Vec<Range<u32>>,
    /// Where each query's `key_ranges` start, and then where the last one's end. Empty just when
    /// the spec has no key ranges.
    pub key_range_starts: Vec<usize>,
}

impl CheckedBatch {
    /// The keys that the `query`th new token of `sequence` sees by position, whether `mask` or key
    /// ranges decide that. The ranges are sorted, and none is empty or touches the next.
    #[inline]
    pub fn ranges_of(
        &self,
        sequence: &CheckedSequence,
        query: usize,
    ) -> impl DoubleEndedIterator<Item = Range<usize>> + Clone + use<'_> {
        let (by_mask, given) = match self.key_range_starts.get(sequence.first_query + query..) {
            Some(&[start, end, ..]) => (None, &self.key_ranges[start..end]),
            _ => (Some(sequence.visible_keys(&self.mask, query)), &[][..]),
        };
        let given = given.iter().map(|keys| keys.start as usize..keys.end as usize);
        by_mask.filter(|keys| !keys.is_empty()).into_iter().chain(given)
    }
}
