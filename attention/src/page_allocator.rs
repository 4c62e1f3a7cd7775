//! Hands out a cache's pages to sequences, for callers who have no allocator of their own.

use std::collections::HashMap;

use crate::{
    Mask, Result,
    error::ensure,
    limits::{MAX_KEYS, MAX_PAGES, check_range},
};

/// What a row of the block table holds in place of a page that has been freed.
const FREED: i32 = -1;

/// The owner of each page of a cache. Sequences go by any `u64` that the caller likes.
///
/// One allocator serves all the layers that share a mask. Layers with a window or a chunk can
/// give pages back early, so they want an allocator, and a smaller cache, of their own.
///
/// ```
/// use heedful::{Mask, PageAllocator};
///
/// let mut pages = PageAllocator::new(8, 4)?;
/// assert_eq!(pages.append(7, 6)?.collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5]);
/// // Once the step has run: the next token will see only keys 4, 5 and its own.
/// pages.free_hidden(7, Mask::sliding_window(3));
/// assert_eq!(pages.block_table(7), [-1, 1]);
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct PageAllocator {
    pages: usize,
    page_size: usize,
    /// Pages from this one on have never been used. Freed ones go first, so memory stays warm.
    first_unused: usize,
    freed: Vec<i32>,
    sequences: HashMap<u64, Row>,
}

#[derive(Debug, Clone, Default)]
struct Row {
    seq_len: usize,
    pages: Vec<i32>,
    /// How many entries at the start of `pages` are [`FREED`].
    hidden: usize,
}

impl PageAllocator {
    /// An allocator for a cache of `pages` pages, each of `page_size` keys.
    pub fn new(pages: usize, page_size: usize) -> Result<Self> {
        check_range("pages", pages, 0..=MAX_PAGES)?;
        check_range("page_size", page_size, 1..=MAX_KEYS)?;
        Ok(Self { pages, page_size, first_unused: 0, freed: Vec::new(), sequences: HashMap::new() })
    }

    /// Makes room for `tokens` more keys of a sequence, new or not, and gives their slot mapping.
    ///
    /// If there are too few free pages, nothing changes.
    pub fn append(
        &mut self,
        sequence: u64,
        tokens: usize,
    ) -> Result<impl ExactSizeIterator<Item = i64> + '_> {
        let start = self.seq_len(sequence);
        let end = start.saturating_add(tokens);
        ensure!(
            end <= MAX_KEYS,
            "sequence {sequence} would have {end} keys, but the limit is {MAX_KEYS}"
        );
        let (needed, free) = (self.pages_needed(sequence, tokens), self.free_pages());
        ensure!(
            needed <= free,
            "sequence {sequence} needs {needed} more pages, but {free} of {} are free",
            self.pages
        );

        let row = self.sequences.entry(sequence).or_default();
        let reused = needed.min(self.freed.len());
        row.pages.extend(self.freed.drain(self.freed.len() - reused..).rev());
        let unused = self.first_unused..self.first_unused + needed - reused;
        self.first_unused = unused.end;
        row.pages.extend(unused.map(|page| page as i32));
        row.seq_len = end;

        let size = self.page_size;
        let slot = move |key| i64::from(row.pages[key / size]) * size as i64 + (key % size) as i64;
        Ok((start..end).map(slot))
    }

    /// How many free pages [`append`](Self::append) would take.
    pub fn pages_needed(&self, sequence: u64, tokens: usize) -> usize {
        let len = self.seq_len(sequence);
        len.saturating_add(tokens).div_ceil(self.page_size) - len.div_ceil(self.page_size)
    }

    /// Frees the pages of a sequence that `mask` hides from all of its tokens still to come.
    ///
    /// Call it between steps: the tokens that were last appended may see those pages.
    pub fn free_hidden(&mut self, sequence: u64, mask: Mask) {
        let Some(row) = self.sequences.get_mut(&sequence) else { return };
        let first_visible = mask.visible_positions(row.seq_len as i64).start.max(0) as usize;
        let hidden = row.hidden.max(first_visible / self.page_size);
        self.freed.extend(&row.pages[row.hidden..hidden]);
        row.pages[row.hidden..hidden].fill(FREED);
        row.hidden = hidden;
    }

    /// Frees all of a sequence's pages, and forgets it.
    pub fn free(&mut self, sequence: u64) {
        if let Some(row) = self.sequences.remove(&sequence) {
            self.freed.extend(row.pages[row.hidden..].iter().rev());
        }
    }

    /// A sequence's row of the block table, with -1 for each page that has been freed.
    pub fn block_table(&self, sequence: u64) -> &[i32] {
        self.sequences.get(&sequence).map_or(&[], |row| &row.pages)
    }

    /// The keys that have been appended to a sequence, those on freed pages included.
    pub fn seq_len(&self, sequence: u64) -> usize {
        self.sequences.get(&sequence).map_or(0, |row| row.seq_len)
    }

    /// The pages that no sequence holds.
    pub fn free_pages(&self) -> usize {
        self.pages - self.first_unused + self.freed.len()
    }

    /// The most pages that have been held at once. No page's id has reached this number.
    pub fn peak_pages(&self) -> usize {
        self.first_unused
    }
}
