//! A copy of the part of a block table that a step can use.
//!
//! An engine's table is as wide as its longest possible sequence, and the page size is unknown
//! until a cache is seen. So a row is cut at its number of keys, and the filler that ends it is
//! kept only once.

use std::ops::Range;

use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use super::Lengths;
use crate::{
    error::Result,
    indices::{self, Integers, Kind},
};

const NAME: &str = "block_table";

#[derive(Default, Serialize, Deserialize)]
pub struct BlockTable {
    rows: Vec<Row>,
    /// Entries stay as the caller had them, so that copying is all that they cost.
    kind: Kind,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    /// Where its entries are in `bytes`. The last of them repeats until there are `len`.
    stored: Range<usize>,
    len: usize,
}

impl BlockTable {
    /// From an array, or from a list of rows that may be ragged.
    pub fn read(object: &Bound<'_, PyAny>, sequences: &[Lengths]) -> Result<Self> {
        indices::check_len(NAME, object, sequences.len(), "seq_lens")?;
        let (mut table, seq_lens) = (Self::default(), sequences.iter().map(|seq| seq.seq_len));
        if indices::is_array(object)? {
            let array = Integers::borrow(NAME, object, 2, seq_lens.clone().max().unwrap_or(0))?;
            let (size, lens) = (array.kind.size(), seq_lens.map(|len| len.min(array.shape[1])));
            let used = |(seq, len)| (without_repeats(&array.row(seq)[..len * size], size), len);
            let rows = Vec::from_iter(lens.enumerate().map(used));
            table.kind = array.kind;
            table.bytes.try_reserve(rows.iter().map(|(bytes, _)| bytes.len()).sum())?;
            rows.into_iter().try_for_each(|(bytes, len)| table.push(bytes, len))?;
            return Ok(table);
        }
        for (seq, seq_len) in seq_lens.enumerate() {
            let mut pages = Vec::new();
            indices::extend(&mut pages, NAME, &object.get_item(seq)?, seq_len)?;
            let bytes = Vec::from_iter(pages.iter().flat_map(|page| page.to_ne_bytes()));
            table.push(&bytes, pages.len())?;
        }
        Ok(table)
    }

    fn push(&mut self, bytes: &[u8], len: usize) -> Result<()> {
        let start = self.bytes.len();
        self.bytes.try_reserve(bytes.len())?;
        self.bytes.extend_from_slice(bytes);
        self.rows.push(Row { stored: start..self.bytes.len(), len });
        Ok(())
    }

    /// The first `count` entries of a sequence's row, or all if there are fewer.
    pub fn row(&self, seq: usize, count: usize) -> Result<Vec<i64>> {
        // A table that was decoded from damaged bytes gives short rows, which planning refuses.
        let (row, mut pages) = (self.rows.get(seq), Vec::new());
        let stored = row.and_then(|row| self.bytes.get(row.stored.clone())).unwrap_or_default();
        let count = row.map_or(0, |row| row.len.min(count));
        self.kind.extend(&mut pages, &stored[..stored.len().min(count * self.kind.size())])?;
        if let Some(&last) = pages.last() {
            pages.resize(count, last);
        }
        Ok(pages)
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
