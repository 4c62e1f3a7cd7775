//! A step's sequences and the keys that they see, before any layer has shown its heads and pages.

mod block_table;
mod encoding;
pub mod key_ranges;

use std::sync::Arc;

use block_table::BlockTable;
use heedful::{
    Batch, Mask, PlanCache, RangePattern, Sequence, Spec,
    dynamic::AnyDevice,
    hal::reserve,
    limits::{MAX_KEYS, MAX_SEQS, MAX_TOKENS},
};
use key_ranges::Ranges;
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use crate::{
    error::{Result, require},
    indices,
};

/// A device's runtime, and its latest plans. Equal steps share one, so layers plan nothing.
pub type Plans = PlanCache<AnyDevice, Arc<StepRecord>>;

/// Python's `heedful._call.Rules`.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromPyObject, Serialize, Deserialize)]
pub struct Rules {
    causal: bool,
    window_left: Option<usize>,
    window_right: Option<usize>,
    chunk: Option<usize>,
    pub invariant: bool,
}

/// Python's `heedful._call.Layout`.
#[derive(FromPyObject)]
pub struct Layout<'py> {
    query_start_loc: Bound<'py, PyAny>,
    seq_lens: Bound<'py, PyAny>,
    block_table: Option<Bound<'py, PyAny>>,
    q_offsets: Option<Bound<'py, PyAny>>,
    k_offsets: Option<Bound<'py, PyAny>>,
    key_ranges: Option<Bound<'py, PyAny>>,
    cu_seqlens_k: Option<Bound<'py, PyAny>>,
}

/// Which keys the queries see, in a batch that has one sequence in each row.
#[derive(Default)]
pub struct Rows {
    /// If causal, the last key that the first query sees. Otherwise the last query is the last key.
    pub causal_offset: Option<i64>,
    pub window_left: Option<usize>,
    pub window_right: Option<usize>,
    pub key_ranges: Option<Ranges>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lengths {
    pub query_len: usize,
    pub seq_len: usize,
    pub q_offset: Option<i64>,
    pub k_offset: i64,
}

/// Stored plans hold the serialized fields in this order: see [`encoding`].
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct StepRecord {
    /// Which `Plan` may refill it, or 0 for none. Two that are equal but for this share no graph.
    #[serde(skip)]
    pub owner: u64,
    pub rules: Rules,
    pub sequences: Vec<Lengths>,
    /// Each sequence has a row of its own in Q, K and V, rather than following the one before.
    pub in_rows: bool,
    pub block_table: Option<BlockTable>,
    pub key_ranges: Option<Ranges>,
    /// Where each sequence's packed keys start, if they do not just follow each other.
    #[serde(skip)]
    key_starts: Option<Vec<i64>>,
}

/// How much of a step a layer's arrays can hold.
#[derive(Clone, Copy)]
pub struct Room {
    pub tokens: usize,
    /// Pages, or without a block table keys.
    pub k_rows: usize,
    /// The keys that masks and biases cover.
    pub seq_len: usize,
}

impl Room {
    /// What both can hold.
    pub fn and(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.min(other.tokens),
            k_rows: self.k_rows.min(other.k_rows),
            seq_len: self.seq_len.min(other.seq_len),
        }
    }
}

impl StepRecord {
    pub fn packed(rules: Rules, layout: &Layout<'_>, pattern: RangePattern) -> Result<Self> {
        let mut step = Self::new(rules, sequences(&layout.query_start_loc, &layout.seq_lens)?);
        let (count, tokens) = (step.sequences.len(), step.tokens());
        let vector = |name, object: &Option<Bound<'_, PyAny>>, count| {
            object.as_ref().map(|x| indices::vector(name, x, count, "seq_lens")).transpose()
        };
        let q_offsets = vector("q_offsets", &layout.q_offsets, count)?;
        let k_offsets = vector("k_offsets", &layout.k_offsets, count)?;
        for (seq, own) in step.sequences.iter_mut().enumerate() {
            own.q_offset = q_offsets.as_ref().map(|offsets| offsets[seq]);
            own.k_offset = k_offsets.as_ref().map_or(0, |offsets| offsets[seq]);
        }
        step.key_starts = vector("cu_seqlens_k", &layout.cu_seqlens_k, count + 1)?;
        step.check_key_starts()?;
        if let Some(table) = &layout.block_table {
            step.block_table = Some(BlockTable::read(table, step.seq_lens())?);
        }
        if let Some(ranges) = &layout.key_ranges {
            step.key_ranges = Some(Ranges::read(ranges, tokens)?.with_pattern(pattern));
        }
        step.mask().check()?;
        Ok(step)
    }

    /// A batch of sequences that fill their rows.
    pub fn in_rows([batch, query_len, seq_len]: [usize; 3], rows: Rows) -> Result<Self> {
        check_limit("the number of sequences", batch, MAX_SEQS)?;
        let Rows { causal_offset: q_offset, window_left, window_right, key_ranges } = rows;
        let rules =
            Rules { causal: q_offset.is_some(), window_left, window_right, ..Rules::default() };
        let mut sequences = Vec::new();
        reserve(&mut sequences, batch)?;
        sequences.resize(batch, Lengths { query_len, seq_len, q_offset, k_offset: 0 });
        Ok(Self { in_rows: true, key_ranges, ..Self::new(rules, sequences) })
    }

    fn new(rules: Rules, sequences: Vec<Lengths>) -> Self {
        let (owner, in_rows, block_table, key_ranges, key_starts) = Default::default();
        Self { owner, rules, sequences, in_rows, block_table, key_ranges, key_starts }
    }

    fn check_key_starts(&self) -> Result<()> {
        let Some(starts) = &self.key_starts else { return Ok(()) };
        require!(starts[0] == 0, "cu_seqlens_k[0] is {}, but must be 0", starts[0]);
        for (seq, (bounds, keys)) in starts.windows(2).zip(self.seq_lens()).enumerate() {
            let room = bounds[1].saturating_sub(bounds[0]);
            require!(
                keys as i64 <= room,
                "sequence {seq} has {keys} keys, but cu_seqlens_k gives it {room}"
            );
        }
        Ok(())
    }

    /// The new tokens of all sequences.
    pub fn tokens(&self) -> usize {
        self.sequences.iter().fold(0, |sum, sequence| sum.saturating_add(sequence.query_len))
    }

    pub fn seq_lens(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.sequences.iter().map(|sequence| sequence.seq_len)
    }

    /// Adds what belongs to the step to the spec that a layer's arrays imply.
    pub fn spec(&self, spec: Spec) -> Spec {
        // Rounded up, so that steps share programs.
        let ranges = self.key_ranges.as_ref().map(|x| x.0.most_per_query().next_power_of_two());
        Spec { key_ranges: ranges, invariant: self.rules.invariant, ..spec }
    }

    /// Refuses to reach past the arrays that a graph has recorded, since a replay checks nothing.
    pub fn check_fits(&self, room: Room, page_size: Option<usize>) -> Result<()> {
        let check = |what: &str, needed: usize, held: usize| -> Result<()> {
            require!(needed <= held, "the step needs {needed} {what}, but the graph's has {held}");
            Ok(())
        };
        let seq_lens = self.seq_lens();
        check("tokens of q", self.tokens(), room.tokens)?;
        check("keys of a mask or bias", seq_lens.clone().max().unwrap_or(0), room.seq_len)?;
        let Some((table, page_size)) = self.block_table.as_ref().zip(page_size) else {
            return check("keys of k", seq_lens.sum(), room.k_rows);
        };
        seq_lens.enumerate().try_for_each(|(seq, seq_len)| {
            let highest = table.row(seq, seq_len.div_ceil(page_size))?.into_iter().max();
            let pages = highest.and_then(|page| usize::try_from(page).ok()).map_or(0, |x| x + 1);
            check("pages of the cache", pages, room.k_rows)
        })
    }

    pub fn mask(&self) -> Mask {
        let Rules { causal, window_left, window_right, chunk, invariant: _ } = self.rules;
        let mut mask = Mask::full();
        (mask.causal, mask.chunk) = (causal, chunk);
        (mask.window_left, mask.window_right) = (window_left, window_right);
        mask
    }

    pub fn batch(&self, page_size: Option<usize>) -> Result<Batch> {
        let mut batch = Batch::new();
        for (seq, given) in self.sequences.iter().enumerate() {
            let mut sequence =
                Sequence::new(given.query_len, given.seq_len).k_offset(given.k_offset);
            if let Some(offset) = given.q_offset {
                sequence = sequence.q_offset(offset);
            }
            if self.in_rows {
                sequence = sequence.queries_at(seq, 0).keys_at(seq, 0);
            }
            if let Some(&start) = self.key_starts.as_ref().and_then(|starts| starts.get(seq)) {
                sequence = sequence.keys_at(0, start as usize);
            }
            match self.block_table.as_ref().zip(page_size) {
                Some((table, size)) => {
                    batch
                        .push_paged(sequence, table.row(seq, given.seq_len.div_ceil(size.max(1)))?);
                }
                None => batch.push(sequence),
            }
        }
        if let Some(Ranges(ranges)) = &self.key_ranges {
            batch.set_key_ranges(ranges.clone());
        }
        Ok(batch)
    }
}

fn sequences(starts: &Bound<'_, PyAny>, seq_lens: &Bound<'_, PyAny>) -> Result<Vec<Lengths>> {
    let count = indices::len("seq_lens", seq_lens)?;
    require!(count <= MAX_SEQS, "seq_lens has {count} sequences, but the limit is {MAX_SEQS}");
    let seq_lens = indices::vector("seq_lens", seq_lens, count, "its length")?;
    let starts = indices::vector("query_start_loc", starts, count + 1, "seq_lens")?;
    require!(starts[0] == 0, "query_start_loc[0] is {}, but must be 0", starts[0]);
    let mut sequences = Vec::new();
    reserve(&mut sequences, count)?;
    for (seq, seq_len) in seq_lens.into_iter().enumerate() {
        let (start, end, next) = (starts[seq], starts[seq + 1], seq + 1);
        require!(end >= start, "query_start_loc[{next}] is {end}, but must be at least {start}");
        require!(seq_len >= 0, "seq_lens[{seq}] is {seq_len}, but must be at least 0");
        let (query_len, seq_len) = ((end - start) as usize, seq_len as usize);
        check_limit(format_args!("query_start_loc[{next}]"), end as usize, MAX_TOKENS)?;
        check_limit(format_args!("seq_lens[{seq}]"), seq_len, MAX_KEYS)?;
        sequences.push(Lengths { query_len, seq_len, q_offset: None, k_offset: 0 });
    }
    Ok(sequences)
}

fn check_limit(what: impl std::fmt::Display, value: usize, limit: usize) -> Result<()> {
    require!(value <= limit, "{what} is {value}, but the limit is {limit}");
    Ok(())
}
