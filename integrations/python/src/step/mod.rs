//! A step's sequences and the keys that they see, before any layer has shown its heads and pages.

mod block_table;
pub mod key_ranges;

use block_table::BlockTable;
use heedful::{
    Attention, Backend, Batch, KeyRanges, Mask, Runtime, Sequence, Spec,
    limits::{MAX_KEYS, MAX_SEQS, MAX_TOKENS},
};
use key_ranges::Ranges;
use postcard::ser_flavors::Size;
use pyo3::{exceptions::PyValueError, prelude::*, types::PyByteArray};
use serde::{Deserialize, Serialize};

use crate::{
    error::{Result, require},
    indices,
};

/// Starts an encoded step. Pickles and exported programs hold such bytes, so a change to the
/// fields below needs a new number, and a reader for the old one.
const ENCODING: u8 = 1;

/// Python's `heedful._call.Rules`.
#[derive(Default, FromPyObject, Serialize, Deserialize)]
pub struct Rules {
    pub causal: bool,
    pub window_left: Option<usize>,
    pub window_right: Option<usize>,
    pub chunk: Option<usize>,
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
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Lengths {
    pub query_len: usize,
    pub seq_len: usize,
    pub q_offset: Option<i64>,
    pub k_offset: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub rules: Rules,
    pub sequences: Vec<Lengths>,
    /// Each sequence has a row of its own in Q, K and V, rather than following the one before.
    in_rows: bool,
    pub block_table: Option<BlockTable>,
    pub key_ranges: Option<Ranges>,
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

impl Step {
    pub fn packed(rules: Rules, layout: &Layout<'_>) -> Result<Self> {
        let mut sequences = sequences(&layout.query_start_loc, &layout.seq_lens)?;
        let count = sequences.len();
        let offsets = |name, object: &Option<Bound<'_, PyAny>>| match object {
            Some(object) => indices::vector(name, object, count, "seq_lens"),
            None => Ok(Vec::new()),
        };
        for (sequence, offset) in sequences.iter_mut().zip(offsets("q_offsets", &layout.q_offsets)?)
        {
            sequence.q_offset = Some(offset);
        }
        for (sequence, offset) in sequences.iter_mut().zip(offsets("k_offsets", &layout.k_offsets)?)
        {
            sequence.k_offset = offset;
        }
        let table = layout.block_table.as_ref().map(|table| BlockTable::read(table, &sequences));
        let block_table = table.transpose()?;
        let mut step = Self { rules, sequences, in_rows: false, block_table, key_ranges: None };
        let ranges = layout.key_ranges.as_ref().map(|ranges| Ranges::read(ranges, step.tokens()));
        step.key_ranges = ranges.transpose()?;
        step.mask().check()?;
        Ok(step)
    }

    /// `rows` sequences that fill their rows. `bounds` is `[rows, tokens, ranges, 2]` in i64.
    pub fn in_rows(
        [rows, query_len, seq_len]: [usize; 3],
        causal_offset: Option<i64>,
        bounds: Option<&[u8]>,
    ) -> Result<Self> {
        check_limit("the number of sequences", rows, MAX_SEQS)?;
        let tokens = rows.saturating_mul(query_len);
        let ranges = bounds.map(|bytes| {
            let bounds =
                Vec::from_iter(bytes.as_chunks().0.iter().copied().map(i64::from_ne_bytes));
            KeyRanges::from_array(&bounds, tokens, bounds.len() / 2 / tokens.max(1)).map(Ranges)
        });
        let q_offset = Some(causal_offset.unwrap_or(0));
        Ok(Self {
            rules: Rules { causal: causal_offset.is_some(), ..Rules::default() },
            sequences: vec![Lengths { query_len, seq_len, q_offset, k_offset: 0 }; rows],
            in_rows: true,
            block_table: None,
            key_ranges: ranges.transpose()?,
        })
    }

    /// The encoded step, after `spare` bytes that the caller fills.
    pub fn encode<'py>(&self, py: Python<'py>, spare: usize) -> PyResult<Bound<'py, PyByteArray>> {
        let size = postcard::serialize_with_flavor(self, Size::default()).map_err(not_a_plan)?;
        PyByteArray::new_with(py, spare + 1 + size, |bytes| {
            bytes[spare] = ENCODING;
            postcard::to_slice(self, &mut bytes[spare + 1..]).map(drop).map_err(not_a_plan)
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let [ENCODING, fields @ ..] = bytes else {
            return Err(not_a_plan("another version of Heedful may have made it").into());
        };
        let step: Self = postcard::from_bytes(fields).map_err(not_a_plan)?;
        for sequence in &step.sequences {
            check_limit("a sequence's length", sequence.seq_len, MAX_KEYS)?;
            check_limit("a sequence's new tokens", sequence.query_len, MAX_TOKENS)?;
        }
        Ok(step)
    }

    /// The new tokens of all sequences.
    pub fn tokens(&self) -> usize {
        self.sequences.iter().fold(0, |sum, sequence| sum.saturating_add(sequence.query_len))
    }

    /// Checks the step for a layer whose arrays imply `spec`, and prepares it to run.
    pub fn plan<D: Backend>(
        &self,
        runtime: &Runtime<D>,
        mut spec: Spec,
    ) -> Result<heedful::Plan<D>> {
        let batch = self.batch(spec.page_size)?;
        if let Some(Ranges(ranges)) = &self.key_ranges {
            // Rounded up, so that steps share programs.
            spec = spec.with_key_ranges(ranges.most_per_query().next_power_of_two());
        }
        if self.rules.invariant {
            spec = spec.with_invariant();
        }
        Ok(Attention::new(runtime, spec)?.plan(&batch, self.mask())?)
    }

    /// Refuses to reach past the arrays that a graph has recorded, since a replay checks nothing.
    pub fn check_fits(&self, room: Room, page_size: Option<usize>) -> Result<()> {
        let check = |what: &str, needed: usize, held: usize| -> Result<()> {
            require!(needed <= held, "the step needs {needed} {what}, but the graph's has {held}");
            Ok(())
        };
        let seq_lens = self.sequences.iter().map(|sequence| sequence.seq_len);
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

    fn mask(&self) -> Mask {
        let Rules { causal, window_left, window_right, chunk, .. } = self.rules;
        let mut mask = if causal { Mask::causal() } else { Mask::full() };
        (mask.window_left, mask.window_right, mask.chunk) = (window_left, window_right, chunk);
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
    let mut sequences = Vec::with_capacity(count);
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

fn not_a_plan(why: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!("plan does not hold an encoded heedful.Plan: {why}"))
}
