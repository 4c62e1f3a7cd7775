//! Prefetches the rows that a kernel will read next, one at a time between its arithmetic.
//!
//! Pages are scattered and one head's rows are far apart, so hardware prefetchers find little. A
//! burst of prefetches would stall on the few misses that a core can have in flight.

use super::simd::prefetch;

pub const LINE_BYTES: usize = 64;

/// Widening this many keys takes about as long as a product takes between two prefetches.
pub const KEYS_TO_A_STEP: usize = 4;

/// The pace is counted in this many parts of a row.
const PARTS: usize = 256;

/// The addresses at which a row starts and ends.
pub type Row = [usize; 2];

/// Gathers rows, in the order that they will be needed.
pub struct Queue<'a> {
    rows: &'a mut [Row],
    len: usize,
}

impl<'a> Queue<'a> {
    #[inline(always)]
    pub fn new(rows: &'a mut [Row]) -> Self {
        Self { rows, len: 0 }
    }

    /// Adds rows of `bytes` that start at these addresses.
    #[inline(always)]
    pub fn extend(&mut self, starts: impl ExactSizeIterator<Item = usize>, bytes: usize) {
        let rows = &mut self.rows[self.len..][..starts.len()];
        self.len += rows.len();
        rows.iter_mut().zip(starts).for_each(|(row, start)| *row = [start, start + bytes]);
    }

    /// Spreads the rows over most of `steps` steps, so that the last has time to arrive.
    #[inline(always)]
    pub fn paced(self, steps: usize) -> Lookahead<'a> {
        // Many processors divide 32 bits three times as fast.
        let pace = ((self.len * PARTS) as u32 / (steps - steps / 8 + 1) as u32) as usize + 1;
        Lookahead { rows: &self.rows[..self.len], pace, due: 0 }
    }
}

/// Rows that are waiting to be prefetched.
#[derive(Clone, Copy)]
pub struct Lookahead<'a> {
    rows: &'a [Row],
    pace: usize,
    due: usize,
}

impl Lookahead<'_> {
    #[inline(always)]
    pub fn step(&mut self) {
        self.due += self.pace;
        while self.due >= PARTS {
            let Some(&row) = self.rows.split_off_first() else {
                (self.pace, self.due) = (0, 0);
                return;
            };
            prefetch_row(row);
            self.due -= PARTS;
        }
    }
}

#[inline(always)]
pub fn prefetch_row([start, end]: Row) {
    let mut line = start & !(LINE_BYTES - 1);
    while line < end {
        prefetch(line);
        line += LINE_BYTES;
    }
}
