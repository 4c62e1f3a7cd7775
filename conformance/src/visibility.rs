//! Which keys a query sees by position. This shares no logic with the kernels' masks, and counts
//! in `i128` so that nothing can overflow.

use std::ops::Range;

use heedful::Mask;

use crate::CaseSequence;

/// The position of a sequence's first query.
pub(crate) fn first_query(sequence: &CaseSequence) -> i128 {
    let end = i128::from(sequence.k_offset) + sequence.seq_len as i128;
    sequence.q_offset.map_or(end - sequence.query_len as i128, i128::from)
}

/// Whether the query at position `p` sees the key at position `j`.
pub(crate) fn sees(mask: &Mask, p: i128, j: i128) -> bool {
    (!mask.causal || j <= p)
        && mask.window_left.is_none_or(|left| j >= p - left as i128)
        && mask.window_right.is_none_or(|right| j <= p + right as i128)
        && mask.chunk.is_none_or(|size| j.div_euclid(size as i128) == p.div_euclid(size as i128))
}

/// The indices of the keys that at least one of a sequence's queries sees.
pub(crate) fn seen_keys(mask: &Mask, sequence: &CaseSequence) -> Range<usize> {
    let first = first_query(sequence);
    let last = first + sequence.query_len as i128 - 1;
    // A query sees an unbroken run of positions around its own, so the runs of all leave no gap.
    let start = first_key_where(sequence, |j| j >= first || sees(mask, first, j));
    let end = first_key_where(sequence, |j| j > last && !sees(mask, last, j));
    if sequence.query_len == 0 || start >= end { 0..0 } else { start..end }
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
    fn seen_keys_are_those_that_some_query_sees() {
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

            let queries = (0..sequence.query_len as i128).map(|i| first_query(&sequence) + i);
            let seen = (0..sequence.seq_len).filter(|&key| {
                queries.clone().any(|p| sees(&mask, p, (sequence.k_offset + key as i64).into()))
            });
            assert!(seen.eq(seen_keys(&mask, &sequence)), "{mask:?} {sequence:?}");
        }
    }
}
