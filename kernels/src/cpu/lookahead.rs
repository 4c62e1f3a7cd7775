//! Prefetches the rows that prefill will read next, a few lines at a time between its arithmetic.
//!
//! Pages are scattered and one head's rows are far apart, so hardware prefetchers find little. A
//! burst of prefetches would stall on the few misses that a core can have in flight.

use super::simd::prefetch;

pub const LINE_BYTES: usize = 64;

/// The most cache lines that a row of `bytes` can touch.
pub fn most_lines(bytes: usize) -> usize {
    bytes.div_ceil(LINE_BYTES) + 1
}

/// Gathers the addresses of cache lines, and drops those that it has no room for.
pub struct Queue<'a> {
    lines: &'a mut [usize],
    len: usize,
}

impl<'a> Queue<'a> {
    pub fn new(lines: &'a mut [usize]) -> Self {
        Self { lines, len: 0 }
    }

    #[inline(always)]
    pub fn push_row(&mut self, start: usize, bytes: usize) {
        let count = (start % LINE_BYTES + bytes).div_ceil(LINE_BYTES);
        let Some(lines) = self.lines.get_mut(self.len..self.len + count) else { return };
        for (index, line) in lines.iter_mut().enumerate() {
            *line = start + index * LINE_BYTES;
        }
        self.len += count;
    }

    /// Spreads the lines over about `steps` steps.
    pub fn paced(self, steps: usize) -> Lookahead<'a> {
        Lookahead { lines: &self.lines[..self.len], per_step: self.len.div_ceil(steps.max(1)) }
    }
}

/// Lines that are waiting to be prefetched.
#[derive(Clone, Copy)]
pub struct Lookahead<'a> {
    lines: &'a [usize],
    per_step: usize,
}

impl Lookahead<'_> {
    #[inline(always)]
    pub fn step(&mut self) {
        if !self.lines.is_empty() {
            let (now, later) = self.lines.split_at(self.per_step.min(self.lines.len()));
            now.iter().copied().for_each(prefetch);
            self.lines = later;
        }
    }
}
