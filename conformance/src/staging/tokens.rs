//! Where each sequence's tokens lie along the first two axes of `[rows, tokens, ..]`.

use std::collections::BTreeSet;

use heedful::backend::Span;

use super::Staging;

/// Unused tokens beside a sequence. It is odd, so that sequences start off any tile's edge.
const GAP: usize = 3;

pub(crate) struct TokenMap {
    pub spans: Vec<Span>,
    rows: usize,
    width: usize,
}

impl TokenMap {
    pub fn new(lens: Vec<usize>, staging: &BTreeSet<Staging>) -> Self {
        let mut spans: Vec<_> = lens.iter().map(|&len| Span { row: 0, start: 0, len }).collect();
        let left = staging.contains(&Staging::PaddedLeft);
        if left || staging.contains(&Staging::PaddedRight) {
            let width = lens.iter().max().map_or(0, |longest| longest + GAP);
            for (row, span) in spans.iter_mut().enumerate() {
                (span.row, span.start) = (row, if left { width - span.len } else { 0 });
            }
            return Self { spans, rows: lens.len(), width };
        }
        let mut ends = [0; 2];
        if staging.contains(&Staging::Scattered) {
            for (seq, span) in spans.iter_mut().enumerate().rev() {
                (span.row, span.start) = (seq % 2, ends[seq % 2] + GAP);
                ends[span.row] = span.start + span.len;
            }
            return Self { spans, rows: 2, width: ends[0].max(ends[1]) };
        }
        for span in &mut spans {
            span.start = ends[0];
            ends[0] += span.len;
        }
        Self { spans, rows: 1, width: ends[0] }
    }

    /// The shape of a tensor that holds every span.
    pub fn shape(&self, heads: usize, dim: usize) -> [usize; 4] {
        [self.rows, self.width, heads, dim]
    }

    /// The [`indices`](Self::indices) of all sequences.
    pub fn all_indices(&self, heads: usize) -> impl Iterator<Item = [usize; 3]> {
        (0..self.spans.len()).flat_map(move |seq| self.indices(seq, heads))
    }

    /// The `[row, token, head]` of each of a sequence's rows, in the order of a packed tensor.
    pub fn indices(&self, seq: usize, heads: usize) -> impl Iterator<Item = [usize; 3]> + use<> {
        let Span { row, start, len } = self.spans[seq];
        (0..len * heads).map(move |i| [row, start + i / heads, i % heads])
    }
}
