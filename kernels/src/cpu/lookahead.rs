//! Prefetches the rows that a kernel will read next, a few at a time between its arithmetic.
//!
//! Pages are scattered and one head's rows are far apart, so hardware prefetchers find little. A
//! burst of prefetches would stall on the few misses that a core can have in flight.

use super::simd::prefetch;

const LINE_BYTES: usize = 64;

/// Runs of bytes that are waiting to be prefetched, in order.
pub struct Lookahead<'a> {
    runs: std::slice::Iter<'a, Run>,
    /// The rest of the current run.
    next: *const u8,
    end: *const u8,
}

/// A run of bytes, from the start of its first cache line. It is never dereferenced.
#[derive(Clone, Copy)]
pub struct Run {
    start: *const u8,
    end: *const u8,
}

impl Run {
    pub const EMPTY: Self = Self { start: std::ptr::null(), end: std::ptr::null() };

    #[inline(always)]
    pub fn new(start: *const u8, len: usize) -> Self {
        Self {
            start: start.map_addr(|address| address & !(LINE_BYTES - 1)),
            end: start.wrapping_add(len),
        }
    }

    #[inline(always)]
    fn lines(&self) -> usize {
        (self.end.addr() - self.start.addr()).div_ceil(LINE_BYTES)
    }
}

impl<'a> Lookahead<'a> {
    #[inline(always)]
    pub fn new(runs: &'a [Run]) -> Self {
        Self { runs: runs.iter(), next: Run::EMPTY.start, end: Run::EMPTY.end }
    }

    /// How many lines each of `steps` steps must prefetch, for all to be done at the end.
    #[inline(always)]
    pub fn lines_per_step(&self, steps: usize) -> usize {
        self.runs.clone().map(Run::lines).sum::<usize>().div_ceil(steps.max(1))
    }

    /// Prefetches the next `lines` cache lines, if there are any.
    #[inline(always)]
    pub fn step(&mut self, lines: usize) {
        for _ in 0..lines {
            if self.next >= self.end {
                let Some(run) = self.runs.next() else { return };
                (self.next, self.end) = (run.start, run.end);
            }
            prefetch(self.next);
            self.next = self.next.wrapping_add(LINE_BYTES);
        }
    }
}
