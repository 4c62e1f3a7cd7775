//! Which of an item's keys its rows see, for a kernel that is handed a list.

use std::ops::Range;

use super::{Item, Row, Work};
use crate::CheckedBatch;

/// A run of keys that at least one row of an item sees by position.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Segment {
    pub keys: Range<usize>,
    /// Whether every row sees all of them. If not, this is an edge, and the kernel must mask it.
    pub is_whole: bool,
}

impl Work {
    /// The tokens that an item's rows belong to, in order, each as its first row in the item.
    pub fn tokens(&self, item: &Item<'_>) -> impl Iterator<Item = Row> + Clone + use<'_> {
        let rows = self.rows(item).enumerate();
        rows.filter(|(index, row)| *index == 0 || row.head == 0).map(|(_, row)| row)
    }

    /// An item's segments, in order. No row sees a key between them, which may hold NaN.
    ///
    /// One sequence without key ranges has at most three. With key lists, which only the device reads,
    /// the item's places are one edge.
    pub fn segments(&self, batch: &CheckedBatch, item: &Item<'_>) -> Vec<Segment> {
        if self.spec.key_lists.is_some() {
            return vec![Segment { keys: item.keys.clone(), is_whole: false }];
        }
        // Where the number of tokens that see a key changes, and by how much.
        let (mut changes, mut tokens) = (Vec::new(), 0);
        for token in self.tokens(item) {
            tokens += 1;
            for keys in ranges_within(batch, token, &item.keys) {
                changes.extend([(keys.start, 1), (keys.end, -1)]);
            }
        }
        changes.sort_unstable();

        let (mut segments, mut seen_by) = (Vec::<Segment>::new(), 0);
        for (&(start, change), &(end, _)) in changes.iter().zip(changes.iter().skip(1)) {
            seen_by += change;
            if seen_by == 0 || start == end {
                continue;
            }
            let is_whole = seen_by == tokens;
            match segments.last_mut() {
                Some(last) if last.keys.end == start && last.is_whole == is_whole => {
                    last.keys.end = end;
                }
                _ => segments.push(Segment { keys: start..end, is_whole }),
            }
        }
        segments
    }
}

/// What a token sees of `keys`. Its ranges are searched, since it may have many in other splits.
fn ranges_within(
    batch: &CheckedBatch,
    token: Row,
    keys: &Range<usize>,
) -> impl Iterator<Item = Range<usize>> {
    let sequence = &batch.sequences[token.sequence];
    let (by_mask, given) = match batch.key_range_starts.get(sequence.first_query + token.query..) {
        Some(&[start, end, ..]) => (None, &batch.key_ranges[start..end]),
        _ => (Some(sequence.visible_keys(&batch.mask, token.query)), &[][..]),
    };
    let given = &given[given.partition_point(|range| range.end as usize <= keys.start)..];
    let given = given.iter().map(|range| range.start as usize..range.end as usize);
    (by_mask.into_iter().chain(given))
        .map(|range| range.start.max(keys.start)..range.end.min(keys.end))
        .take_while(|range| !range.is_empty())
}
