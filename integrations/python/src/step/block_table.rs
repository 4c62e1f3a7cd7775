//! A copy of the part of a block table that a step can use.
//!
//! An engine's table is as wide as its longest possible sequence, and the page size is unknown
//! until a cache is seen. So a row is cut at its number of keys, and the filler that ends it is
//! kept only once.

use std::{iter, ops::Range};

use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use super::Lengths;
use crate::{
    error::Result,
    indices::{self, Integers},
};

const NAME: &str = "block_table";

#[derive(Default, Serialize, Deserialize)]
pub struct BlockTable {
    rows: Vec<Row>,
    pages: Vec<i64>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    /// Where its entries are in `pages`. The last of them repeats until there are `len`.
    stored: Range<usize>,
    len: usize,
}

impl BlockTable {
    /// From an array, or from a list of rows that may be ragged.
    pub fn read(object: &Bound<'_, PyAny>, sequences: &[Lengths]) -> Result<Self> {
        indices::check_len(NAME, object, sequences.len(), "seq_lens")?;
        let longest = sequences.iter().map(|sequence| sequence.seq_len).max().unwrap_or(0);
        let array = indices::is_array(object)?.then(|| Integers::borrow(NAME, object, 2, longest));
        let (array, mut table) = (array.transpose()?, Self::default());
        for (seq, sequence) in sequences.iter().enumerate() {
            let start = table.pages.len();
            let len = if let Some(array) = &array {
                let len = array.shape[1].min(sequence.seq_len);
                let row = &array.row(seq)[..len * array.size()];
                array.extend(&mut table.pages, without_repeats(row, array.size()))?;
                len
            } else {
                indices::extend(&mut table.pages, NAME, &object.get_item(seq)?, sequence.seq_len)?;
                table.pages.len() - start
            };
            table.rows.push(Row { stored: start..table.pages.len(), len });
        }
        Ok(table)
    }

    /// The first `count` entries of a sequence's row, or all if there are fewer.
    pub fn row(&self, seq: usize, count: usize) -> impl Iterator<Item = i64> {
        // A table that was decoded from damaged bytes gives short rows, which planning refuses.
        let row = self.rows.get(seq);
        let stored = row.and_then(|row| self.pages.get(row.stored.clone())).unwrap_or_default();
        let count = row.map_or(0, |row| row.len.min(count));
        let filler =
            iter::repeat_n(*stored.last().unwrap_or(&-1), count.saturating_sub(stored.len()));
        stored.iter().copied().take(count).chain(filler)
    }
}

/// Drops the last entries, of `size` bytes each, while they equal the one before.
fn without_repeats(mut row: &[u8], size: usize) -> &[u8] {
    for step in [256 * size, 16 * size, size] {
        while let Some(start) = row.len().checked_sub(step + size)
            && row[start..][..step] == row[start + size..]
        {
            row = &row[..row.len() - step];
        }
    }
    row
}
