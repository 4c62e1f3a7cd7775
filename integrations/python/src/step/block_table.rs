//! A copy of the part of a block table that a step can use.
//!
//! An engine's table is as wide as its longest possible sequence, and the page size is unknown
//! until a cache is seen. So a row is cut at its number of keys, and the filler that ends it is
//! kept only once.

use std::ops::Range;

use heedful::hal::reserve;
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    indices::{self, Kind},
};

const NAME: &str = "block_table";

#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockTable {
    rows: Vec<Row>,
    /// Entries stay as the caller had them, so that copying is all that they cost.
    kind: Kind,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Row {
    /// Where its entries are in `bytes`. The last of them repeats until there are `len`.
    stored: Range<usize>,
    len: usize,
}

impl BlockTable {
    /// From an array, or from a list of rows that may be ragged.
    pub fn read(
        object: &Bound<'_, PyAny>,
        seq_lens: impl ExactSizeIterator<Item = usize> + Clone,
    ) -> Result<Self> {
        indices::check_len(NAME, object, seq_lens.len(), "seq_lens")?;
        let mut table = Self::default();
        if indices::is_array(object)? {
            let (array, kind) =
                indices::array(NAME, object, 2, seq_lens.clone().max().unwrap_or(0))?;
            table.kind = kind;
            for (row, seq_len) in array.rows().zip(seq_lens) {
                let len = seq_len.min(array.shape[1]);
                table.push(without_repeats(&row[..len * kind.size()], kind.size()), len)?;
            }
            return Ok(table);
        }
        for (seq, seq_len) in seq_lens.enumerate() {
            let mut pages = Vec::new();
            indices::extend(&mut pages, NAME, &object.get_item(seq)?, seq_len)?;
            table.push(bytemuck::cast_slice(&pages), pages.len())?;
        }
        Ok(table)
    }

    fn push(&mut self, bytes: &[u8], len: usize) -> Result<()> {
        let start = self.bytes.len();
        reserve(&mut self.bytes, bytes.len())?;
        reserve(&mut self.rows, 1)?;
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
            let filler = count.saturating_sub(pages.len());
            reserve(&mut pages, filler)?;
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
