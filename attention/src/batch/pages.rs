//! Checks the entries of a block table that a sequence's queries see.

use std::ops::Range;

use crate::{Result, error::ensure, limits::MAX_PAGES};

#[derive(Debug, Clone, Copy)]
pub(super) struct TableEntry {
    pub page: u32,
    pub seq: usize,
    pub column: usize,
}

/// The columns of a block table that hold `keys`.
pub(super) fn columns(keys: &Range<usize>, page_size: usize) -> Range<usize> {
    keys.start / page_size..keys.end.div_ceil(page_size)
}

/// Appends a sequence's pages to `pages`, from the first column that is `seen` to the last, and
/// says where they went. `seen` is sorted and disjoint.
///
/// A gap's entries may hold anything, so each becomes the page before it. A kernel may then read
/// any key between the first and the last that is visible.
pub(super) fn check(
    seq: usize,
    table: &[i64],
    seen: &[Range<usize>],
    pages: &mut Vec<u32>,
    highest: &mut Option<TableEntry>,
) -> Result<Range<usize>> {
    let needed = seen.last().map_or(0, |columns| columns.end);
    ensure!(
        needed <= table.len(),
        "block_table[{seq}] has {} entries, but seq_lens[{seq}] needs {needed}",
        table.len()
    );
    let first = pages.len();
    for columns in seen {
        if let Some(&before) = pages[first..].last() {
            pages.resize(first + columns.start - seen[0].start, before);
        }
        check_run(seq, table, columns.clone(), pages, highest)?;
    }
    Ok(first..pages.len())
}

fn check_run(
    seq: usize,
    table: &[i64],
    columns: Range<usize>,
    pages: &mut Vec<u32>,
    so_far: &mut Option<TableEntry>,
) -> Result<()> {
    let used = &table[columns.clone()];
    let is_valid = |page: i64| (page as u64) < MAX_PAGES as u64;
    let (first, mut bits) = (pages.len(), 0);
    pages.extend(used.iter().map(|&page| {
        bits |= page;
        page as u32
    }));
    // The limit is a power of two, so one test of all the bits together finds any bad entry.
    if !is_valid(bits) {
        for (column, &page) in columns.clone().zip(used) {
            ensure!(
                is_valid(page),
                "block_table[{seq}][{column}] is {page}, but a page that a query sees must be \
                 from 0 to {}",
                i32::MAX
            );
        }
    }
    // Few runs hold a new highest page, and a signed comparison is the cheapest way to know.
    let (added, highest) = (&pages[first..], so_far.map_or(-1, |entry| entry.page as i32));
    if added.iter().fold(false, |found, &page| found | (page as i32 > highest)) {
        let page = added.iter().copied().max().unwrap_or_default();
        let index = added.iter().position(|&other| other == page).unwrap_or_default();
        *so_far = Some(TableEntry { page, seq, column: columns.start + index });
    }
    Ok(())
}
