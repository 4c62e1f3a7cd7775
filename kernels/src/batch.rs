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
#[non_exhaustive]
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
    pub visible: Range<usize>,
    /// Its entries of [`CheckedBatch::pages`]. The first holds key `visible.start`.
    pub pages: Range<usize>,
}

impl CheckedSequence {
    /// The keys that the `query`th new token sees. Neither end falls as `query` rises.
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
#[non_exhaustive]
pub struct CheckedBatch {
    /// The mask of all sequences.
    pub mask: Mask,
    /// The sequences, in the caller's order. Some may have no queries or no keys.
    pub sequences: Vec<CheckedSequence>,
    /// The pages that hold visible keys, sequence after sequence. Empty without a cache.
    pub pages: Vec<u32>,
}
