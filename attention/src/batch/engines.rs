//! Batches straight from the metadata arrays that serving engines already hold.
//!
//! The arrays' own rules are checked here. Page ids are checked when the batch is planned, as
//! `block_table[sequence][column]`, because only the mask says which of them count.

use std::ops::{Range, RangeInclusive};

use heedful_kernels::CheckedSequence;

use super::{Batch, Sequence};
use crate::{
    Error, Feature, KvFormat, Result, Spec,
    error::{bail, ensure},
    limits::{MAX_KEYS, MAX_SEQS, MAX_TOKENS, check_range, page_size},
};

impl Batch {
    /// A step as vLLM describes it. Its `slot_mapping` goes to
    /// [`plan_append`](crate::Attention::plan_append) as it is.
    ///
    /// `seq_lens` counts context and new tokens, or is 0 in a row that pads a captured graph.
    /// `block_table` is `[seqs, table_width]`, row after row.
    pub fn from_vllm(
        spec: &Spec,
        query_start_loc: &[impl Copy + Into<i64>],
        seq_lens: &[impl Copy + Into<i64>],
        block_table: &[impl Copy + Into<i64>],
        table_width: usize,
    ) -> Result<Self> {
        let page_size = page_size(spec)?;
        let (starts, lens) =
            (Array("query_start_loc", query_start_loc), Array("seq_lens", seq_lens));
        let seqs = starts.query_sequences()?;
        lens.check_len(seqs, "one for each sequence of query_start_loc")?;
        let rows = format_args!("{seqs} rows of {table_width}");
        Array("block_table", block_table).check_len(seqs.saturating_mul(table_width), rows)?;

        let mut batch = Self::new();
        for seq in 0..seqs {
            let (query_len, seq_len) =
                (starts.span(seq, MAX_TOKENS)?.len(), lens.get(seq, 0..=MAX_KEYS)?);
            ensure!(
                seq_len >= query_len || seq_len == 0,
                "seq_lens[{seq}] is {seq_len}, but must include the {query_len} new tokens that \
                 query_start_loc gives the sequence"
            );
            let pages = seq_len.div_ceil(page_size);
            ensure!(
                pages <= table_width,
                "seq_lens[{seq}] is {seq_len}, but a row of block_table holds {table_width} pages \
                 of {page_size} keys"
            );
            let table = &block_table[seq * table_width..][..pages];
            batch.push_paged(Sequence::new(query_len, seq_len), table.iter().copied());
        }
        Ok(batch)
    }

    /// A step as FlashInfer's paged prefill describes it. For decode, `qo_indptr` counts up by 1.
    ///
    /// Sequence `i` has the pages `kv_indices[kv_indptr[i]..kv_indptr[i + 1]]`. The last of them
    /// holds `last_page_len[i]` keys: from 1 to the page size, so never 0 for a full page.
    pub fn from_flashinfer(
        spec: &Spec,
        qo_indptr: &[impl Copy + Into<i64>],
        kv_indptr: &[impl Copy + Into<i64>],
        kv_indices: &[impl Copy + Into<i64>],
        last_page_len: &[impl Copy + Into<i64>],
    ) -> Result<Self> {
        let page_size = page_size(spec)?;
        let (starts, tables) = (Array("qo_indptr", qo_indptr), Array("kv_indptr", kv_indptr));
        let last_lens = Array("last_page_len", last_page_len);
        let seqs = starts.query_sequences()?;
        tables.check_len(seqs + 1, "as many as qo_indptr")?;
        last_lens.check_len(seqs, "one for each sequence of qo_indptr")?;

        let mut batch = Self::new();
        for seq in 0..seqs {
            let pages = tables.span(seq, isize::MAX as usize)?;
            ensure!(
                pages.end <= kv_indices.len(),
                "kv_indptr[{}] is {}, but kv_indices has {} entries",
                seq + 1,
                pages.end,
                kv_indices.len()
            );
            let seq_len = match pages.len().checked_sub(1) {
                Some(full) => keys_in(full, page_size, last_lens.get(seq, 1..=page_size)?),
                None => 0,
            };
            ensure!(
                seq_len <= MAX_KEYS,
                "kv_indptr gives sequence {seq} {seq_len} keys, but the limit is {MAX_KEYS}"
            );
            let sequence = Sequence::new(starts.span(seq, MAX_TOKENS)?.len(), seq_len);
            batch.push_paged(sequence, kv_indices[pages].iter().copied());
        }
        Ok(batch)
    }

    /// A decode step of `rows` sequences as vllm-gaudi describes it.
    ///
    /// `block_list` is the rows' block tables end to end. `block_groups` gives each entry's row, or
    /// -1 for padding, and `block_usage` its valid keys. A row with no blocks gives zeros.
    pub fn from_gaudi(
        spec: &Spec,
        rows: usize,
        block_list: &[impl Copy + Into<i64>],
        block_groups: &[impl Copy + Into<i64>],
        block_usage: &[impl Copy + Into<i64>],
    ) -> Result<Self> {
        let page_size = page_size(spec)?;
        Array("block_list", block_list).check_len(block_groups.len(), "as many as block_groups")?;
        let blocks = owned_blocks(page_size, rows, block_groups, block_usage)?;
        for (before, block) in blocks.iter().zip(blocks.iter().skip(1)) {
            ensure!(
                before.row <= block.row,
                "block_groups[{}] is {} after {}, but the rows' tables must lie end to end: for \
                 the contiguous layout, use Batch::from_gaudi_contiguous",
                block.index,
                block.row,
                before.row
            );
        }
        Self::from_blocks(page_size, rows, &blocks, |block| block_list[block.index].into())
    }

    /// Like [`from_gaudi`](Self::from_gaudi), for the layout that puts block `b` at index `b`.
    ///
    /// That loses the order of a row's full blocks. So planning refuses the batch where order
    /// would matter: with any option that goes by a key's position, or promises an order of sums.
    pub fn from_gaudi_contiguous(
        spec: &Spec,
        rows: usize,
        block_groups: &[impl Copy + Into<i64>],
        block_usage: &[impl Copy + Into<i64>],
    ) -> Result<Self> {
        let page_size = page_size(spec)?;
        let mut blocks = owned_blocks(page_size, rows, block_groups, block_usage)?;
        blocks.sort_by_key(|block| (block.row, block.keys < page_size));
        let mut batch = Self::from_blocks(page_size, rows, &blocks, |block| block.index as i64)?;
        for entry in &mut batch.entries {
            entry.unordered = entry.keys.len / page_size > 1;
        }
        Ok(batch)
    }

    /// One new token for each row, from blocks that are sorted by row.
    fn from_blocks(
        page_size: usize,
        rows: usize,
        mut blocks: &[Block],
        page: impl Fn(&Block) -> i64,
    ) -> Result<Self> {
        let mut batch = Self::new();
        for row in 0..rows {
            let table;
            (table, blocks) = blocks.split_at(blocks.partition_point(|block| block.row == row));
            let mut seq_len = 0;
            if let Some((last, earlier)) = table.split_last() {
                for Block { index, keys, .. } in earlier {
                    ensure!(
                        *keys == page_size,
                        "block_usage[{index}] is {keys}, but every block of row {row} except its \
                         last must be full, with {page_size}"
                    );
                }
                seq_len = keys_in(earlier.len(), page_size, last.keys);
            }
            ensure!(
                seq_len <= MAX_KEYS,
                "block_usage gives row {row} {seq_len} keys, but the limit is {MAX_KEYS}"
            );
            batch.push_paged(Sequence::new(1, seq_len), table.iter().map(&page));
        }
        Ok(batch)
    }
}

/// Refuses to plan a sequence whose pages are in no known order, if its result depends on it.
pub(super) fn check_order_cannot_matter(
    seq: usize,
    sequence: &CheckedSequence,
    spec: &Spec,
) -> Result<()> {
    use Feature::{Fp8, Int8, Paged, Scales, Sinks, Softcap};
    // Those that are known to be harmless are listed, so that a new option is refused.
    let is_format = |feature: &Feature| feature.name().parse::<KvFormat>().is_ok();
    let is_harmless = |feature: &Feature| {
        [Paged, Softcap, Sinks, Fp8, Int8, Scales].contains(feature) || is_format(feature)
    };
    let hides = sequence.visible != (0..sequence.keys.len);
    let feature = spec.features().find(|feature| !is_harmless(feature)).map(Feature::name);
    feature.or(hides.then_some("a window or chunk that hides keys")).map_or(Ok(()), |feature| {
        bail!(
            "the contiguous layout has lost the order of row {seq}'s blocks, but {feature} needs \
             it: use Batch::from_gaudi with a block_list"
        )
    })
}

fn keys_in(full_pages: usize, page_size: usize, last_page_len: usize) -> usize {
    full_pages.saturating_mul(page_size).saturating_add(last_page_len)
}

/// An entry of Gaudi's arrays that is not padding.
struct Block {
    index: usize,
    row: usize,
    keys: usize,
}

fn owned_blocks(
    page_size: usize,
    rows: usize,
    block_groups: &[impl Copy + Into<i64>],
    block_usage: &[impl Copy + Into<i64>],
) -> Result<Vec<Block>> {
    check_range("rows", rows, 0..=MAX_SEQS)?;
    let usage = Array("block_usage", block_usage);
    usage.check_len(block_groups.len(), "as many as block_groups")?;
    let groups = block_groups.iter().map(|&group| group.into()).enumerate();
    let block = |(index, row): (usize, i64)| {
        ensure!(
            (0..rows as i64).contains(&row),
            "block_groups[{index}] is {row}, but must be -1 or one of the {rows} rows"
        );
        Ok(Block { index, row: row as usize, keys: usage.get(index, 1..=page_size)? })
    };
    groups.filter(|&(_, row)| row != -1).map(block).collect()
}

/// An engine's array, with the engine's name for it.
struct Array<'a, T>(&'static str, &'a [T]);

impl<T: Copy + Into<i64>> Array<'_, T> {
    fn check_len(&self, expected: usize, why: impl std::fmt::Display) -> Result<()> {
        let (name, len) = (self.0, self.1.len());
        ensure!(len == expected, "{name} has {len} entries, but must have {expected}: {why}");
        Ok(())
    }

    fn get(&self, index: usize, range: RangeInclusive<usize>) -> Result<usize> {
        let (name, value) = (self.0, self.1[index].into());
        usize::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| {
            let (min, max) = (range.start(), range.end());
            Error::Invalid(format!("{name}[{index}] is {value}, but must be from {min} to {max}"))
        })
    }

    /// The `index`th range of an array of running totals.
    fn span(&self, index: usize, max: usize) -> Result<Range<usize>> {
        let (name, next) = (self.0, index + 1);
        let (start, end) = (self.get(index, 0..=max)?, self.get(next, 0..=max)?);
        ensure!(
            start <= end,
            "{name}[{next}] is {end}, but must be at least {name}[{index}], which is {start}"
        );
        Ok(start..end)
    }

    /// How many sequences these running totals of new tokens describe.
    fn query_sequences(&self) -> Result<usize> {
        let name = self.0;
        let first = self.1.first().map(|&first| first.into());
        ensure!(first.is_some(), "{name} is empty, but must hold a 0 and then each sequence's end");
        ensure!(first == Some(0), "{name}[0] is {}, but must be 0", first.unwrap_or_default());
        let seqs = self.1.len() - 1;
        ensure!(seqs <= MAX_SEQS, "{name} has {seqs} sequences, but the limit is {MAX_SEQS}");
        Ok(seqs)
    }
}
