//! One step's sequences, as the caller describes them.

mod check;
mod engines;
mod pages;
mod ranges;

use std::{ops::Range, sync::Arc};

pub(crate) use check::{Needs, check, check_tokens_apart};
use heedful_hal::reserve;
use heedful_kernels::Span;

use crate::{Bucket, KeyRanges, Result, error::Shortage};

/// One sequence of a [`Batch`]: some new tokens, and the keys that they attend to.
///
/// Decode is one new token; prefill has as many new tokens as keys, or fewer on a cached prefix;
/// cross attention has any number of each.
///
/// ```
/// use heedful::{Batch, Sequence};
///
/// // A prompt of 30 tokens, 8 more on a cached prefix of 100, and a decode after 499 keys.
/// let step = [Sequence::new(30, 30), Sequence::new(8, 108), Sequence::new(1, 500)];
/// let batch = Batch::from_iter(step);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Sequence {
    query_len: usize,
    seq_len: usize,
    queries_at: Option<(usize, usize)>,
    keys_at: Option<(usize, usize)>,
    q_offset: Option<i64>,
    k_offset: i64,
}

impl Sequence {
    /// `query_len` new tokens and `seq_len` keys, the new tokens' keys included.
    ///
    /// Unless told otherwise, its tokens directly follow those of the sequence before it, and its
    /// last query stands at the position of its last key.
    pub fn new(query_len: usize, seq_len: usize) -> Self {
        Self { query_len, seq_len, queries_at: None, keys_at: None, q_offset: None, k_offset: 0 }
    }

    /// Places its new tokens from index `start` of row `row`, in Q and in the outputs.
    pub fn queries_at(self, row: usize, start: usize) -> Self {
        Self { queries_at: Some((row, start)), ..self }
    }

    /// Places its keys from index `start` of row `row`, in K and V that are not paged.
    pub fn keys_at(self, row: usize, start: usize) -> Self {
        Self { keys_at: Some((row, start)), ..self }
    }

    /// Sets the position of its first query, which may be negative.
    pub fn q_offset(self, position: i64) -> Self {
        Self { q_offset: Some(position), ..self }
    }

    /// Sets the position of its first stored key, for callers who have dropped older ones.
    pub fn k_offset(self, position: i64) -> Self {
        Self { k_offset: position, ..self }
    }
}

/// Which end of a row holds the padding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Padding {
    /// Padding first, as decoders batch their prompts.
    Left,
    /// Padding last, as encoders do.
    Right,
}

/// The sequences of one step. Nothing is checked until it is planned, and a lack of memory while
/// it is built is reported then too.
///
/// ```
/// use heedful::{Batch, Bucket, Sequence};
///
/// // A new prompt of 20 tokens, and a decode with 39 earlier keys, in pages of 16 keys.
/// let mut batch = Batch::new();
/// batch.push_paged(Sequence::new(20, 20), [4, 5]);
/// batch.push_paged(Sequence::new(1, 40), [0, 9, 2]);
/// assert_eq!(batch.shape(), Bucket::new(2, 21, 20, 60));
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Batch {
    entries: Vec<Entry>,
    /// Every sequence's row of the block table, one after another.
    pages: Vec<i64>,
    key_ranges: Option<Arc<KeyRanges>>,
    shortage: Shortage,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Entry {
    sequence: Sequence,
    queries: Span,
    keys: Span,
    pages: Range<usize>,
    /// Its pages may not be in the order of their keys.
    unordered: bool,
}

impl Batch {
    /// A batch with no sequences.
    pub fn new() -> Self {
        Self::default()
    }

    /// Self-attention over sequences of these lengths, packed end to end with no cache.
    pub fn packed(lens: impl IntoIterator<Item = usize>) -> Self {
        lens.into_iter().map(|len| Sequence::new(len, len)).collect()
    }

    /// Self-attention with no cache, with each sequence in a row of `width` tokens of its own.
    ///
    /// The outputs of padding tokens are left as they are.
    pub fn padded(lens: impl IntoIterator<Item = usize>, width: usize, padding: Padding) -> Self {
        let place = |(row, len)| {
            let start = if padding == Padding::Left { width.saturating_sub(len) } else { 0 };
            Sequence::new(len, len).queries_at(row, start).keys_at(row, start)
        };
        lens.into_iter().enumerate().map(place).collect()
    }

    /// Adds a sequence whose keys are in plain tensors.
    pub fn push(&mut self, sequence: Sequence) {
        self.push_paged(sequence, [0i64; 0]);
    }

    /// Adds a sequence whose keys are in `pages`, its row of the block table.
    ///
    /// Entries for pages that none of its queries can see may hold anything.
    pub fn push_paged(&mut self, sequence: Sequence, pages: impl IntoIterator<Item: Into<i64>>) {
        let place = |at: Option<(usize, usize)>, before: Option<Span>, len| {
            let after = |span: Span| (span.row, span.start.saturating_add(span.len));
            let (row, start) = at.or(before.map(after)).unwrap_or_default();
            Span { row, start, len }
        };
        let last = self.entries.last();
        let queries = place(sequence.queries_at, last.map(|e| e.queries), sequence.query_len);
        let keys = place(sequence.keys_at, last.map(|e| e.keys), sequence.seq_len);
        let first_page = self.pages.len();
        self.shortage.extend(&mut self.pages, pages.into_iter().map(Into::into));
        let pages = first_page..self.pages.len();
        let entry = Entry { sequence, queries, keys, pages, unordered: false };
        self.shortage.extend(&mut self.entries, [entry]);
    }

    /// Gives each new token the ranges of keys that it may see, for a spec
    /// [with key ranges](crate::Spec::with_key_ranges).
    pub fn set_key_ranges(&mut self, ranges: impl Into<Arc<KeyRanges>>) {
        self.key_ranges = Some(ranges.into());
    }

    /// Removes every sequence and the key ranges, and keeps the memory for the next step.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.pages.clear();
        (self.key_ranges, self.shortage) = Default::default();
    }

    /// A clone, or an error where `clone` would abort.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        let (key_ranges, mut shortage) = (self.key_ranges.clone(), self.shortage);
        let (mut entries, mut pages) = Default::default();
        shortage.extend(&mut entries, self.entries.iter().cloned());
        shortage.extend(&mut pages, self.pages.iter().copied());
        shortage.check().map(|()| Self { entries, pages, key_ranges, shortage })
    }

    /// The smallest bucket that would hold the batch.
    pub fn shape(&self) -> Bucket {
        let mut shape = Bucket::new(self.entries.len(), 0, 0, 0);
        for Entry { queries, keys, .. } in &self.entries {
            shape.tokens = shape.tokens.saturating_add(queries.len);
            shape.query_len = shape.query_len.max(queries.len);
            shape.keys = shape.keys.saturating_add(keys.len);
        }
        shape
    }

    /// For each sequence, where its queries stand among its keys, which may be outside them, and how
    /// many keys it has.
    pub(crate) fn own_keys(&self) -> Result<Vec<(Range<i64>, usize)>> {
        check::check_size(self)?;
        let mut own_keys = Vec::new();
        reserve(&mut own_keys, self.entries.len())?;
        for (seq, entry) in self.entries.iter().enumerate() {
            let sequence = check::check_sequence(seq, entry, &crate::Mask::full())?;
            let first = sequence.q_offset - sequence.k_offset;
            own_keys.push((first..first + entry.queries.len as i64, entry.keys.len));
        }
        Ok(own_keys)
    }
}

impl FromIterator<Sequence> for Batch {
    fn from_iter<I: IntoIterator<Item = Sequence>>(sequences: I) -> Self {
        let mut batch = Self::new();
        sequences.into_iter().for_each(|sequence| batch.push(sequence));
        batch
    }
}
