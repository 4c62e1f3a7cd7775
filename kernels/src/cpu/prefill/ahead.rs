//! What prefill prefetches while it multiplies: the next tile's keys, and the next panel's rows.

use std::{iter::Copied, ops::Range, slice::Iter};

use super::{MAX_PANEL_ROWS, MAX_TILE_KEYS, staging::locate};
use crate::cpu::{
    call::Call,
    lookahead::{LINE_BYTES, Lookahead, Run},
    rows::RowLayout,
};

/// Rows to prefetch, gathered before the loop that will do it.
pub struct Queue<const CAPACITY: usize> {
    runs: [Run; CAPACITY],
    len: usize,
    lines: usize,
}

/// A tile of K and of V.
pub type KeyQueue = Queue<{ 2 * MAX_TILE_KEYS }>;
/// A panel's outputs and another's queries.
pub type RowQueue = Queue<{ 2 * MAX_PANEL_ROWS }>;

/// A [`Queue`] that is being worked off at an even pace.
pub struct Paced<'a> {
    lookahead: Lookahead<Copied<Iter<'a, Run>>>,
    lines_per_step: usize,
}

impl<const CAPACITY: usize> Queue<CAPACITY> {
    pub fn new() -> Self {
        Self { runs: [Run::EMPTY; CAPACITY], len: 0, lines: 0 }
    }

    #[inline(always)]
    fn push(&mut self, start: *const u8, bytes: usize) {
        self.runs[self.len] = Run::new(start, bytes);
        self.len += 1;
        self.lines += (start.addr() % LINE_BYTES + bytes).div_ceil(LINE_BYTES);
    }

    /// Adds one head of `keys`, in K and then in V.
    pub fn add_keys(&mut self, call: &Call<'_>, kv_head: usize, keys: &Range<usize>) {
        let mut offsets = [0; MAX_TILE_KEYS];
        for tensor in [&call.k, &call.v] {
            for offset in locate(call, tensor, kv_head, keys, &mut offsets) {
                self.push(tensor.bytes.as_ptr().wrapping_add(offset), tensor.layout.row_bytes);
            }
        }
    }

    /// Adds `rows` of Q, or of the output, which starts at `base`.
    pub fn add_rows(
        &mut self,
        call: &Call<'_>,
        (base, layout): (*const u8, &RowLayout),
        kv_head: usize,
        rows: &Range<usize>,
    ) {
        for query in call.queries(kv_head, rows.clone()) {
            self.push(base.wrapping_add(layout.offset(query.index)), layout.row_bytes);
        }
    }

    /// Empties the queue over `steps` steps.
    #[inline(always)]
    pub fn drain(&mut self, steps: usize) -> Paced<'_> {
        let (len, lines) = (std::mem::take(&mut self.len), std::mem::take(&mut self.lines));
        let lookahead = Lookahead::new(self.runs[..len].iter().copied());
        Paced { lookahead, lines_per_step: lines.div_ceil(steps.max(1)) }
    }
}

impl Paced<'_> {
    #[inline(always)]
    pub fn step(&mut self) {
        self.lookahead.step(self.lines_per_step);
    }
}
