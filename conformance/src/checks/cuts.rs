//! A row has the same bits however its prompt is cut into steps, where its spec asks for that.

use std::ops::Range;

use fastrand::Rng;
use heedful::{Backend, Result};

use super::same_bits::SameBits;
use crate::{
    Case,
    case::{Piece, Placed},
    visibility::own_key,
};

/// Pieces in one step. Each brings its own copy of keys that are not paged.
const PIECES: usize = 4;

/// Runs sampled pieces as decode, as speculation and as chunks, with and without their old keys.
pub(super) fn check<D: Backend>(same_bits: &SameBits<'_, D>) -> Result<()> {
    let case = same_bits.case;
    let placed: Vec<_> = case.placed().collect();
    let seqs: Vec<_> = (0..placed.len()).filter(|&s| placed[s].sequence.query_len > 0).collect();
    if seqs.is_empty() {
        return Ok(());
    }
    let mut rng = Rng::with_seed(case.shape().keys as u64);
    for most_tokens in [Some(1), Some(3), None] {
        let piece = |index: usize| {
            let seq = seqs[rng.usize(..seqs.len())];
            let all = placed[seq].sequence.query_len;
            let len = most_tokens.unwrap_or_else(|| rng.usize(1..=all)).min(all);
            let start = if index == 0 { all - len } else { rng.usize(..=all - len) };
            let queries = start..start + len;
            let keys = needed_keys(case, placed[seq], queries.clone());
            let dropped = if index.is_multiple_of(2) { droppable(case, keys.start) } else { 0 };
            Piece { seq, queries, keys: dropped..keys.end }
        };
        let pieces: Vec<_> = (0..PIECES).map(piece).collect();
        for step in [&pieces[..], &pieces[..1]] {
            let cuts = step.iter().map(|Piece { seq, queries, keys }| {
                format!("queries {queries:?} of sequence {seq} on keys {keys:?}")
            });
            let how = format!("in a step of {}", cuts.collect::<Vec<_>>().join(", "));
            same_bits.in_pieces(step, &how)?;
        }
    }
    Ok(())
}

/// From the first to the last key that the queries see or stand at.
fn needed_keys(case: &Case, placed: Placed<'_>, queries: Range<usize>) -> Range<usize> {
    let own = |query| own_key(placed.sequence, query);
    let own = own(queries.start)..(own(queries.end - 1) + 1).min(placed.sequence.seq_len);
    let seen = queries.flat_map(|query| case.keys_of(placed, query));
    seen.fold(own, |all, keys| all.start.min(keys.start)..all.end.max(keys.end))
}

/// The most of `keys` that an engine could drop: whole pages, and whole blocks of the key lists.
fn droppable(case: &Case, keys: usize) -> usize {
    let page_size = if case.paged.is_some() { case.extent(&case.k)[1] } else { 1 };
    let mut pages = (0..=keys / page_size).rev().map(|pages| pages * page_size);
    pages.find(|keys| keys.is_multiple_of(case.index_block)).unwrap_or(0)
}
