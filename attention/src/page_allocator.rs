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
/// A [`ModelCache`](crate::ModelCache) has its own, and makes these calls in the right order.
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
    batches_taken: u64,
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
    /// The mask that they were freed under.
    freed_under: Mask,
    /// Which call to `take_copies` gives, or gave, its last copy.
    copy_in_batch: Option<u64>,
}

impl Row {
    fn free_hidden(&mut self, pool: &mut Pool, page_size: usize, mask: Mask) {
        let hidden = first_visible(mask, self.seq_len) / page_size;
        if hidden > self.hidden {
            pool.release(self.pages[self.hidden..hidden].iter().copied());
            self.pages[self.hidden..hidden].fill(FREED);
            (self.hidden, self.freed_under) = (hidden, mask);
        }
    }
}

/// The first key that the token after `seq_len` keys sees.
fn first_visible(mask: Mask, seq_len: usize) -> usize {
    mask.visible_positions(seq_len as i64).start.max(0) as usize
}

impl PageAllocator {
    /// An allocator for a cache of `pages` pages, each of `page_size` keys.
    pub fn new(pages: usize, page_size: usize) -> Result<Self> {
        check_range("pages", pages, 0..=MAX_PAGES)?;
        check_range("page_size", page_size, 1..=MAX_KEYS)?;
        let pool = Pool { pages, holders: Vec::new(), freed: Vec::new() };
        Ok(Self {
            page_size,
            pool,
            sequences: HashMap::new(),
            copies: Vec::new(),
            batches_taken: 0,
        })
    }

    /// Makes room for `tokens` more keys of a sequence, new or not, and gives their slot mapping.
    ///
    /// If its last page is shared and has room, the sequence gets a new one in its place: see
    /// [`take_copies`](Self::take_copies).
    ///
    /// # Errors
    ///
    /// If there are too few free pages, or the copy that its last append asked for has not been
    /// taken. Nothing has then changed.
    pub fn append(
        &mut self,
        sequence: u64,
        tokens: usize,
    ) -> Result<impl ExactSizeIterator<Item = i64> + '_> {
        self.check_room(&[(sequence, tokens)])?;
        self.check_copied(sequence)?;
        let start = self.seq_len(sequence);
        let end = start + tokens;

        let must_copy = self.must_copy(sequence, tokens);
        let row = self.sequences.entry(sequence).or_default();
        if let Some(last) = row.pages.last_mut().filter(|_| must_copy) {
            let shared = std::mem::replace(last, self.pool.take());
            self.pool.release([shared]);
            self.copies.push((shared as usize, *last as usize));
            row.copy_in_batch = Some(self.batches_taken);
        }
        row.pages.resize_with(end.div_ceil(self.page_size), || self.pool.take());
        row.seq_len = end;

        let size = self.page_size;
        let slot = move |key| i64::from(row.pages[key / size]) * size as i64 + (key % size) as i64;
        Ok((start..end).map(slot))
    }

    /// Refuses appends, to distinct sequences, for which there are too few pages.
    pub(crate) fn check_room(&self, appends: &[(u64, usize)]) -> Result<()> {
        let (mut free, mut copies_of) = (self.free_pages(), HashMap::new());
        for &(sequence, tokens) in appends {
            let end = self.seq_len(sequence).saturating_add(tokens);
            ensure!(
                end <= MAX_KEYS,
                "sequence {sequence} would have {end} keys, but the limit is {MAX_KEYS}"
            );
            let mut needed = self.pages_needed(sequence, tokens);
            if let (true, Some(&page)) =
                (self.must_copy(sequence, tokens), self.block_table(sequence).last())
            {
                // The last of a page's holders keeps it.
                let copies = copies_of.entry(page).or_insert(0);
                *copies += 1;
                needed -= usize::from(*copies == self.pool.holders[page as usize]);
            }
            ensure!(
                needed <= free,
                "sequence {sequence} needs {needed} more pages, but {free} of {} are free",
                self.pool.pages
            );
            free -= needed;
        }
        Ok(())
    }

    fn check_copied(&self, sequence: u64) -> Result<()> {
        let Some(row) = self.sequences.get(&sequence) else { return Ok(()) };
        ensure!(
            row.copy_in_batch != Some(self.batches_taken),
            "sequence {sequence} was given a new page in place of a shared one, but no call to \
             take_copies has asked for its keys to be copied"
        );
        Ok(())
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
    /// # Errors
    ///
    /// If the sequence is shorter than that, or its next token would see keys that
    /// [`free_hidden`](Self::free_hidden) has given up. Nothing has then changed.
    pub fn truncate(&mut self, sequence: u64, seq_len: usize) -> Result<()> {
        self.check_truncate(sequence, seq_len)?;
        self.shorten(sequence, seq_len);
        Ok(())
    }

    pub(crate) fn check_truncate(&self, sequence: u64, seq_len: usize) -> Result<()> {
        let keys = self.seq_len(sequence);
        ensure!(seq_len <= keys, "sequence {sequence} has {keys} keys, so cannot keep {seq_len}");
        let Some(row) = self.sequences.get(&sequence) else { return Ok(()) };
        let freed = row.hidden * self.page_size;
        ensure!(
            first_visible(row.freed_under, seq_len) >= freed || seq_len == 0,
            "the first {freed} keys of sequence {sequence} have been freed, so it cannot end at \
             {seq_len}: its next token would see some of them"
        );
        Ok(())
    }

    /// Undoes the appends since a sequence had `seq_len` keys.
    pub(crate) fn take_back(&mut self, sequence: u64, seq_len: usize) {
        if seq_len == 0 { self.free(sequence) } else { self.shorten(sequence, seq_len) }
    }

    fn shorten(&mut self, sequence: u64, seq_len: usize) {
        let Some(row) = self.sequences.get_mut(&sequence) else { return };
        let dropped = row.pages.drain(seq_len.div_ceil(self.page_size)..);
        self.pool.release(dropped.rev().filter(|&page| page != FREED));
        (row.seq_len, row.hidden) = (seq_len, row.hidden.min(row.pages.len()));
    }

    /// The `(from, to)` pairs of pages that appends since the last call need copied.
    ///
    /// Give them to [`KvCache::copy_pages`](crate::KvCache::copy_pages) or
    /// [`copy_pages`](crate::copy_pages) for every layer, before the step's new keys are written.
    /// There are none unless a sequence has been [forked](Self::fork).
    #[must_use]
    pub fn take_copies(&mut self) -> Vec<(usize, usize)> {
        self.batches_taken += 1;
        std::mem::take(&mut self.copies)
    }

    /// Gives up the pages of a sequence that `mask` hides from all of its tokens still to come.
    ///
    /// Call it between steps: the tokens that were last appended may see those pages.
    pub fn free_hidden(&mut self, sequence: u64, mask: Mask) {
        let Some(row) = self.sequences.get_mut(&sequence) else { return };
        row.free_hidden(&mut self.pool, self.page_size, mask);
    }

    /// [`free_hidden`](Self::free_hidden) for every sequence.
    pub(crate) fn free_all_hidden(&mut self, mask: Mask) {
        for row in self.sequences.values_mut() {
            row.free_hidden(&mut self.pool, self.page_size, mask);
        }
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
