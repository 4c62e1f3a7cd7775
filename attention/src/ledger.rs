//! Which slots of a cache have been written, so that a step which disagrees with it is refused.
//!
//! A slot that a freed page left behind counts as written, so this catches a mistake when it is
//! first made, and proves nothing. A `ModelCache` needs none of it.

use std::{collections::HashMap, ops::Range, sync::Arc};

use heedful_kernels::{CheckedBatch, CheckedSequence};

use crate::{Result, Spec, error::ensure};

/// The slots of an append in rising order, each with its token.
pub(crate) type Slots = Arc<Vec<(i64, usize)>>;

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// A bit for each slot, by the slot over 64.
    written: HashMap<u64, u64>,
    last: Option<Slots>,
    /// Whether slots may have been written that the host does not know of.
    is_blind: bool,
}

impl Ledger {
    /// Whether anything has been appended.
    pub fn is_used(&self) -> bool {
        self.last.is_some() || self.is_blind
    }

    pub fn record(&mut self, slots: Option<&Slots>) {
        let Some(slots) = slots else { return self.is_blind = true };
        for word in slots.chunk_by(|a, b| a.0 / 64 == b.0 / 64) {
            let bits = word.iter().fold(0, |bits, (slot, _)| bits | 1 << (slot % 64));
            *self.written.entry(word[0].0 as u64 / 64).or_default() |= bits;
        }
        self.last = Some(Arc::clone(slots));
    }

    pub fn copy_pages(&mut self, page_size: usize, copies: &[(usize, usize)]) {
        let slots = |page: usize| (page as u64 * page_size as u64..).take(page_size);
        for &(from, to) in copies.iter().filter(|_| self.last.is_some()) {
            for (from, to) in slots(from).zip(slots(to)) {
                let bit = u64::from(self.holds(from)) << (to % 64);
                let word = self.written.entry(to / 64).or_default();
                *word = *word & !(1 << (to % 64)) | bit;
            }
        }
    }

    fn holds(&self, slot: u64) -> bool {
        self.first_unwritten(slot..slot + 1).is_none()
    }

    fn first_unwritten(&self, slots: Range<u64>) -> Option<u64> {
        let in_word = |word: u64| {
            let first = slots.start.max(word * 64);
            let bits = self.written.get(&word).map_or(0, |bits| bits >> (first % 64));
            let slot = first + u64::from(bits.trailing_ones());
            (slot < slots.end.min(word * 64 + 64)).then_some(slot)
        };
        (slots.start / 64..slots.end.div_ceil(64)).find_map(in_word)
    }

    /// Looks at the pages of each sequence's new tokens, which is where mistakes show.
    pub fn check(&self, spec: &Spec, batch: &CheckedBatch) -> Result<()> {
        // These may hide a key that position shows.
        let hides = spec.mask || spec.bias || spec.key_lists.is_some() || spec.key_ranges.is_some();
        let (Some(last), Some(size)) = (&self.last, spec.page_size) else { return Ok(()) };
        if self.is_blind || hides {
            return Ok(());
        }
        let tokens = batch.sequences.last().map_or(0, |it| it.first_query + it.queries.len);
        for (seq, sequence) in batch.sequences.iter().enumerate() {
            let CheckedSequence { visible, queries, keys, .. } = sequence;
            if visible.is_empty() {
                continue;
            }
            let pages = &batch.pages[sequence.pages.clone()];
            let slot = |key: usize| {
                let page = pages[key / size - visible.start / size];
                u64::from(page) * size as u64 + (key % size) as u64
            };
            let first = (visible.end.saturating_sub(queries.len) / size * size).max(visible.start);
            for column in first / size..visible.end.div_ceil(size) {
                let keys = first.max(column * size)..visible.end.min((column + 1) * size);
                let start = slot(keys.start);
                let unwritten = self.first_unwritten(start..start + keys.len() as u64);
                ensure!(
                    unwritten.is_none(),
                    "sequence {seq} sees slot {} of the cache, but nothing has been appended there. \
                     Pages must have the spec's page_size, {size}, and be copied after a fork and \
                     before the append: ModelCache does all that",
                    unwritten.unwrap_or_default()
                );
            }
            let is_new = |slot: u64| last.binary_search_by_key(&slot, |it| it.0 as u64).is_ok();
            let ends_aligned = sequence.q_offset + queries.len as i64 - sequence.k_offset;
            let stops_short = batch.mask.causal
                && last.len() == tokens
                && ends_aligned == keys.len as i64
                && !keys.len.is_multiple_of(size)
                && is_new(slot(keys.len - 1) + 1)
                && !is_new(slot(keys.len - 1));
            ensure!(
                !stops_short,
                "seq_lens[{seq}] is {}, which ends just before the keys that were last appended, \
                 but must include the new tokens",
                keys.len
            );
        }
        Ok(())
    }
}
