//! Hands out a cache's pages to sequences, for callers who have no allocator of their own.

use std::collections::HashMap;

use crate::{
    Error, Mask, Result,
    error::ensure,
    limits::{MAX_KEYS, MAX_PAGES, check_range},
};

/// What a row of the block table holds in place of a page that has been freed.
const FREED: i32 = -1;

/// The owners of each page of a cache. Sequences go by any `u64` that the caller likes.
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
///
/// For beam search and parallel sampling, [`fork`](Self::fork) lets sequences share pages, and
/// [`truncate`](Self::truncate) takes back rejected drafts. A shared page is never written: the
/// sequence that appends to it gets a copy, which [`take_copies`](Self::take_copies) asks for.
///
/// ```
/// # let mut pages = heedful::PageAllocator::new(8, 4)?;
/// assert_eq!(pages.append(0, 6)?.len(), 6);
/// pages.fork(0, 1)?;
/// assert_eq!(pages.append(1, 1)?.collect::<Vec<_>>(), [10]);
/// assert_eq!((pages.block_table(0), pages.block_table(1)), (&[0, 1][..], &[0, 2][..]));
/// // Give these to `KvCache::copy_pages` in every layer, before the step's append.
/// assert_eq!(pages.take_copies(), [(1, 2)]);
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct PageAllocator {
    page_size: usize,
    pool: Pool,
    sequences: HashMap<u64, Row>,
    /// The copies that appends to shared pages have asked for, in order.
    copies: Vec<(usize, usize)>,
}

/// Counts the sequences that hold each page.
#[derive(Debug, Clone)]
struct Pool {
    pages: usize,
    /// One for each page that has ever been used.
    holders: Vec<usize>,
    /// These are used again first, so that memory stays warm.
    freed: Vec<i32>,
}

impl Pool {
    /// The caller has checked that a page is free.
    fn take(&mut self) -> i32 {
        let page = self.freed.pop().unwrap_or_else(|| {
            self.holders.push(0);
            (self.holders.len() - 1) as i32
        });
        self.holders[page as usize] = 1;
        page
    }

    fn release(&mut self, pages: impl IntoIterator<Item = i32>) {
        for page in pages {
            self.holders[page as usize] -= 1;
            if self.holders[page as usize] == 0 {
                self.freed.push(page);
            }
        }
    }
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
        let pool = Pool { pages, holders: Vec::new(), freed: Vec::new() };
        Ok(Self { page_size, pool, sequences: HashMap::new(), copies: Vec::new() })
    }

    /// Makes room for `tokens` more keys of a sequence, new or not, and gives their slot mapping.
    ///
    /// If its last page is shared and has room, the sequence gets a new one in its place: see
    /// [`take_copies`](Self::take_copies).
    ///
    /// # Errors
    ///
    /// If there are too few free pages. Nothing has then changed.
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
            self.pool.pages
        );

        let must_copy = self.must_copy(sequence, tokens);
        let row = self.sequences.entry(sequence).or_default();
        if let Some(last) = row.pages.last_mut().filter(|_| must_copy) {
            let shared = std::mem::replace(last, self.pool.take());
            self.pool.release([shared]);
            self.copies.push((shared as usize, *last as usize));
        }
        row.pages.resize_with(end.div_ceil(self.page_size), || self.pool.take());
        row.seq_len = end;

        let size = self.page_size;
        let slot = move |key| i64::from(row.pages[key / size]) * size as i64 + (key % size) as i64;
        Ok((start..end).map(slot))
    }

    /// How many free pages [`append`](Self::append) would take.
    pub fn pages_needed(&self, sequence: u64, tokens: usize) -> usize {
        let len = self.seq_len(sequence);
        let added =
            len.saturating_add(tokens).div_ceil(self.page_size) - len.div_ceil(self.page_size);
        added + usize::from(self.must_copy(sequence, tokens))
    }

    /// Whether appending `tokens` would write to a page that another sequence holds.
    fn must_copy(&self, sequence: u64, tokens: usize) -> bool {
        let Some(row) = self.sequences.get(&sequence) else { return false };
        let open_page = row.pages.get(row.seq_len / self.page_size);
        tokens > 0 && open_page.is_some_and(|&page| self.pool.holders[page as usize] > 1)
    }

    /// Starts `child` with the keys of `parent`, on the same pages. It takes no free page.
    ///
    /// Call it between steps, once the parent's keys have been written.
    ///
    /// # Errors
    ///
    /// If there is no sequence `parent`, or `child` has keys already.
    pub fn fork(&mut self, parent: u64, child: u64) -> Result<()> {
        let keys = self.seq_len(child);
        ensure!(keys == 0, "sequence {child} has {keys} keys, but a fork must start a new one");
        let unknown = || Error::Invalid(format!("there is no sequence {parent} to fork"));
        let row = self.sequences.get(&parent).ok_or_else(unknown)?.clone();
        for &page in &row.pages[row.hidden..] {
            self.pool.holders[page as usize] += 1;
        }
        self.sequences.insert(child, row);
        Ok(())
    }

    /// Keeps only the first `seq_len` keys of a sequence, and gives up the pages past them.
    ///
    /// Under a window or chunk, truncate before [`free_hidden`](Self::free_hidden), which keeps
    /// only what the longer sequence would see.
    ///
    /// # Errors
    ///
    /// If the sequence is shorter than that, or would end among keys that have been freed.
    pub fn truncate(&mut self, sequence: u64, seq_len: usize) -> Result<()> {
        let keys = self.seq_len(sequence);
        ensure!(seq_len <= keys, "sequence {sequence} has {keys} keys, so cannot keep {seq_len}");
        let Some(row) = self.sequences.get_mut(&sequence) else { return Ok(()) };
        let freed = row.hidden * self.page_size;
        ensure!(
            seq_len >= freed || seq_len == 0,
            "the first {freed} keys of sequence {sequence} have been freed, so it cannot end at \
             {seq_len}"
        );
        let dropped = row.pages.drain(seq_len.div_ceil(self.page_size)..);
        self.pool.release(dropped.rev().filter(|&page| page != FREED));
        (row.seq_len, row.hidden) = (seq_len, row.hidden.min(row.pages.len()));
        Ok(())
    }

    /// The `(from, to)` pairs of pages that appends since the last call need copied.
    ///
    /// Give them to [`KvCache::copy_pages`](crate::KvCache::copy_pages) or
    /// [`copy_pages`](crate::copy_pages) for every layer, before the step's new keys are written.
    /// There are none unless a sequence has been [forked](Self::fork).
    #[must_use]
    pub fn take_copies(&mut self) -> Vec<(usize, usize)> {
        std::mem::take(&mut self.copies)
    }

    /// Gives up the pages of a sequence that `mask` hides from all of its tokens still to come.
    ///
    /// Call it between steps: the tokens that were last appended may see those pages.
    pub fn free_hidden(&mut self, sequence: u64, mask: Mask) {
        let Some(row) = self.sequences.get_mut(&sequence) else { return };
        let first_visible = mask.visible_positions(row.seq_len as i64).start.max(0) as usize;
        let hidden = row.hidden.max(first_visible / self.page_size);
        self.pool.release(row.pages[row.hidden..hidden].iter().copied());
        row.pages[row.hidden..hidden].fill(FREED);
        row.hidden = hidden;
    }

    /// Forgets a sequence, and frees those of its pages that no other holds.
    pub fn free(&mut self, sequence: u64) {
        if let Some(row) = self.sequences.remove(&sequence) {
            self.pool.release(row.pages[row.hidden..].iter().copied().rev());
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
        self.pool.pages - self.pool.holders.len() + self.pool.freed.len()
    }

    /// The most pages that have been held at once. No page's id has reached this number.
    pub fn peak_pages(&self) -> usize {
        self.pool.holders.len()
    }
}
