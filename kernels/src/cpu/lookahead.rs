//! Prefetches the rows that a kernel will read next, a few at a time between its arithmetic.
//!
//! Pages are scattered and one head's rows are far apart, so hardware prefetchers find little. A
//! burst of prefetches would stall on the few misses that a core can have in flight.

use super::simd::prefetch;

pub const LINE_BYTES: usize = 64;

/// A run of bytes. It is never dereferenced.
#[derive(Clone, Copy)]
pub struct Run {
    start: *const u8,
    end: *const u8,
}

impl Run {
    pub const EMPTY: Self = Self { start: std::ptr::null(), end: std::ptr::null() };

    #[inline(always)]
    pub fn new(start: *const u8, len: usize) -> Self {
        Self { start, end: start.wrapping_add(len) }
    }
}

/// Runs of bytes that are waiting to be prefetched, in order.
pub struct Lookahead<I> {
    current: Run,
    rest: I,
}

impl<I: Iterator<Item = Run>> Lookahead<I> {
    #[inline(always)]
    pub fn new(runs: I) -> Self {
        Self { current: Run::EMPTY, rest: runs }
    }

    /// Whether any bytes are left. If so, `current` has some.
    #[inline(always)]
    fn refill(&mut self) -> bool {
        if self.current.start >= self.current.end {
            let Some(run) = self.rest.next() else { return false };
            let start = run.start.map_addr(|address| address & !(LINE_BYTES - 1));
            self.current = Run { start, ..run };
        }
        true
    }

    /// Prefetches the next `lines` cache lines, if there are any.
    #[inline(always)]
    pub fn step(&mut self, mut lines: usize) {
        while lines > 0 && self.refill() {
            let Run { mut start, end } = self.current;
            while start < end && lines > 0 {
                prefetch(start);
                (start, lines) = (start.wrapping_add(LINE_BYTES), lines - 1);
            }
            self.current.start = start;
        }
    }

    /// Hands the next `bytes` to a loop that will prefetch them itself, evenly.
    ///
    /// If they are not all in one run, they are prefetched here and the loop gets nothing.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize) -> Option<*const u8> {
        if !self.refill() {
            return None;
        }
        let Run { start, end } = self.current;
        if start.wrapping_add(bytes) >= end.wrapping_add(LINE_BYTES) {
            self.step(bytes.div_ceil(LINE_BYTES));
            return None;
        }
        self.current.start = start.wrapping_add(bytes);
        Some(start)
    }
}
