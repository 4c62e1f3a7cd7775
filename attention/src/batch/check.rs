//! Checks a batch once a step, and notes what each layer's tensors must then hold.

use heedful_hal::reserve;
use heedful_kernels::{CheckedBatch, CheckedSequence, Phase, Span};

use super::{
    Batch, Entry,
    pages::{self, TableEntry},
    ranges::RangeCheck,
};
use crate::{
    Mask, Result, Spec,
    error::ensure,
    limits::{MAX_KEYS, MAX_OFFSET, MAX_SEQS, MAX_TOKENS},
};

/// What a checked batch asks of the device and of the tensors, so that a run checks in O(1).
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Needs {
    pub queries: Reach,
    pub keys: Reach,
    pub longest_seq_len: usize,
    /// The highest page that any query sees, which is all that a run has to check.
    highest_page: Option<TableEntry>,
    /// The rules that hide something from a sequence in each phase, if there is such a sequence.
    prefill_mask: Option<Mask>,
    decode_mask: Option<Mask>,
}

/// How far spans reach along a tensor's first two axes, and which sequence reaches furthest.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Reach {
    rows: (usize, usize),
    tokens: (usize, usize),
}

impl Reach {
    fn extend(&mut self, seq: usize, what: &str, span: Span) -> Result<()> {
        let (rows, end) = (span.row.saturating_add(1), span.start.saturating_add(span.len));
        ensure!(
            rows.max(end) <= i32::MAX as usize,
            "sequence {seq}'s {what} end at token {end} of row {}, but the limit of both is {}",
            span.row,
            i32::MAX
        );
        if span.len > 0 {
            self.rows = self.rows.max((rows, seq));
            self.tokens = self.tokens.max((end, seq));
        }
        Ok(())
    }

    /// Checks that a tensor of this shape holds every span.
    pub fn check(&self, name: &str, [rows, tokens, ..]: [usize; 4]) -> Result<()> {
        let (needed, seq) = self.rows;
        ensure!(
            needed <= rows,
            "sequence {seq} is in row {}, but {name} has {rows} rows",
            needed - 1
        );
        let (needed, seq) = self.tokens;
        ensure!(needed <= tokens, "sequence {seq} ends at token {needed}, but {name} has {tokens}");
        Ok(())
    }
}

impl Needs {
    pub fn check_pages(&self, pages: usize) -> Result<()> {
        let Some(TableEntry { page, seq, column }) = self.highest_page else { return Ok(()) };
        ensure!(
            (page as usize) < pages,
            "block_table[{seq}][{column}] is {page}, but the cache has {pages} pages"
        );
        Ok(())
    }

    /// A mask counts each sequence's keys from its first. One that is wider than any sequence, and
    /// spans a whole row of K, was made for K's own indices, and would hide the wrong keys.
    pub fn check_mask_width(&self, name: &str, width: usize) -> Result<()> {
        let (longest, (reach, _)) = (self.longest_seq_len, self.keys.tokens);
        ensure!(
            reach <= longest || width < reach,
            "{name} is {width} keys wide, which spans all the sequences in a row of k, but its last \
             axis counts each sequence's keys from its first: make it {longest} wide"
        );
        Ok(())
    }

    pub fn masks(&self) -> impl Iterator<Item = (Mask, Phase)> {
        let prefill = self.prefill_mask.map(|mask| (mask, Phase::Prefill));
        prefill.into_iter().chain(self.decode_mask.map(|mask| (mask, Phase::Decode)))
    }
}

/// Checks `batch`, and writes it to `checked`, whose memory is reused.
pub(crate) fn check(
    batch: &Batch,
    spec: &Spec,
    mask: Mask,
    checked: &mut CheckedBatch,
) -> Result<Needs> {
    mask.check()?;
    let tokens = check_size(batch)?;
    let mut ranges = RangeCheck::start(batch, tokens, spec, mask, checked)?;
    let mask = ranges.as_ref().map_or(mask, RangeCheck::mask_by_index);

    let mut needs = Needs::default();
    checked.sequences.clear();
    reserve(&mut checked.sequences, batch.entries.len())?;
    checked.pages.clear();
    reserve(&mut checked.pages, batch.pages.len())?;
    checked.mask = causal_part(&mask);
    let mut first_query = 0;
    for (seq, entry) in batch.entries.iter().enumerate() {
        let mut sequence = check_sequence(seq, entry, &mask)?;
        sequence.first_query = first_query;
        first_query += entry.queries.len;
        if let Some(ranges) = &mut ranges {
            ranges.add(&mut sequence, checked)?;
        }
        if entry.unordered {
            super::engines::check_order_cannot_matter(seq, &sequence, spec)?;
        }
        needs.queries.extend(seq, "queries", entry.queries)?;
        needs.longest_seq_len = needs.longest_seq_len.max(entry.keys.len);

        let table = &batch.pages[entry.pages.clone()];
        if let Some(page_size) = spec.page_size {
            ensure!(
                entry.sequence.keys_at.is_none(),
                "sequence {seq} has keys_at, but the spec is paged, so its pages place its keys"
            );
            let seen = match &mut ranges {
                Some(ranges) => ranges.seen_columns(checked, page_size)?,
                None => &[pages::columns(&sequence.visible, page_size)],
            };
            let highest = &mut needs.highest_page;
            sequence.pages = pages::check(seq, table, seen, &mut checked.pages, highest)?;
            sequence.keys = Span { len: entry.keys.len, ..Span::default() };
        } else {
            ensure!(table.is_empty(), "sequence {seq} has pages, but the spec has no page_size");
            needs.keys.extend(seq, "keys", entry.keys)?;
        }

        if sequence.queries.len > 0 && sequence.keys.len > 0 {
            let decodes = sequence.queries.len == 1;
            let in_phase = if decodes { &mut needs.decode_mask } else { &mut needs.prefill_mask };
            let in_phase = in_phase.get_or_insert(causal_part(&mask));
            add_rules_in_effect(&mask, &sequence, [in_phase, &mut checked.mask]);
        }
        checked.sequences.push(sequence);
    }
    check_tokens_apart(checked.sequences.iter().map(|sequence| sequence.queries))?;
    Ok(needs)
}

/// Gives the number of new tokens.
pub(super) fn check_size(batch: &Batch) -> Result<usize> {
    batch.shortage.check()?;
    let (seqs, tokens) = (batch.entries.len(), batch.shape().tokens);
    ensure!(seqs <= MAX_SEQS, "the batch has {seqs} sequences, but the limit is {MAX_SEQS}");
    ensure!(
        tokens <= MAX_TOKENS,
        "the batch has {tokens} new tokens, but the limit is {MAX_TOKENS}"
    );
    Ok(tokens)
}

#[inline]
pub(super) fn check_sequence(seq: usize, entry: &Entry, mask: &Mask) -> Result<CheckedSequence> {
    let (query_len, seq_len) = (entry.queries.len, entry.keys.len);
    ensure!(seq_len <= MAX_KEYS, "seq_lens[{seq}] is {seq_len}, but the limit is {MAX_KEYS}");
    let check_offset = |name: &str, offset: i64| {
        ensure!(
            (-MAX_OFFSET..=MAX_OFFSET).contains(&offset),
            "{name}[{seq}] is {offset}, but must be within ±{MAX_OFFSET}"
        );
        Ok(offset)
    };
    let k_offset = check_offset("k_offsets", entry.sequence.k_offset)?;
    let ends_aligned = k_offset + seq_len as i64 - query_len as i64;
    let q_offset = check_offset("q_offsets", entry.sequence.q_offset.unwrap_or(ends_aligned))?;
    let Entry { queries, keys, .. } = *entry;
    let mut sequence = CheckedSequence { queries, keys, q_offset, k_offset, ..Default::default() };
    // Each query's range holds its own position, so the ranges leave no gap between them.
    if let Some(last) = query_len.checked_sub(1) {
        let keys = sequence.visible_keys(mask, 0).start..sequence.visible_keys(mask, last).end;
        sequence.visible = if keys.is_empty() { 0..0 } else { keys };
    }
    Ok(sequence)
}

fn causal_part(mask: &Mask) -> Mask {
    if mask.causal { Mask::causal() } else { Mask::full() }
}

/// Copies to each of `targets` the rules of `mask` that hide a key of `sequence`, so that a device
/// which lacks windows can still serve sequences that are shorter than theirs.
fn add_rules_in_effect(mask: &Mask, sequence: &CheckedSequence, targets: [&mut Mask; 2]) {
    let base = causal_part(mask);
    let hides = |with_rule: Mask| {
        let differs = |i| sequence.visible_keys(&with_rule, i) != sequence.visible_keys(&base, i);
        differs(0) || differs(sequence.queries.len - 1)
    };
    let window_left = mask.window_left.filter(|&keys| hides(base.with_window_left(keys)));
    let window_right = mask.window_right.filter(|&keys| hides(base.with_window_right(keys)));
    let chunk = mask.chunk.filter(|&positions| hides(base.with_chunk(positions)));
    for target in targets {
        target.window_left = target.window_left.or(window_left);
        target.window_right = target.window_right.or(window_right);
        target.chunk = target.chunk.or(chunk);
    }
}

/// Two sequences that shared a token would race to write its output.
pub(crate) fn check_tokens_apart(all: impl ExactSizeIterator<Item = Span> + Clone) -> Result<()> {
    let spans = || all.clone().enumerate().filter(|(_, s)| s.len > 0);
    let precedes = |a: &Span, b: &Span| (a.row, a.start + a.len) <= (b.row, b.start);
    if spans().is_sorted_by(|(_, a), (_, b)| precedes(a, b)) {
        return Ok(());
    }
    let mut sorted = Vec::new();
    reserve(&mut sorted, all.len())?;
    sorted.extend(spans());
    sorted.sort_unstable_by_key(|&(seq, span)| (span.row, span.start, seq));
    for ((first, a), (second, b)) in sorted.iter().zip(&sorted[1..]) {
        ensure!(
            precedes(a, b),
            "sequences {first} and {second} both have token {} of row {}, but a token belongs to \
             one sequence",
            b.start,
            b.row
        );
    }
    Ok(())
}
