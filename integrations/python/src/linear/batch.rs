//! A step's sequences and the slots of their states, from Python's lists or arrays.

use heedful::{
    limits::MAX_SEQS,
    linear::{StateBatch, StateSequence},
};
use pyo3::{prelude::*, types::PyDict};

use crate::{
    call::Object,
    error::{Exception, Result, require},
    indices,
};

/// The fields of Python's `heedful.linear.StateBatch`. With no bounds, each row is a sequence.
#[derive(Default)]
pub struct Slots<'py> {
    /// With their name, which differs in FLA.
    bounds: Option<(&'static str, Object<'py>)>,
    slots: Option<Object<'py>>,
    start_slots: Option<Object<'py>>,
    save_slots: Option<Object<'py>>,
}

impl<'py> Slots<'py> {
    pub fn read(fields: Option<&Bound<'py, PyDict>>) -> Result<Self> {
        let mut slots = Self::default();
        for (name, value) in fields.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
            match name.extract::<&str>()? {
                "query_start_loc" => slots.bounds = Some(("query_start_loc", value)),
                "cu_seqlens" => slots.bounds = Some(("cu_seqlens", value)),
                "slots" => slots.slots = Some(value),
                "start_slots" => slots.start_slots = Some(value),
                "save_slots" => slots.save_slots = Some(value),
                name => return Err(Exception::Type(format!("{name} is no field of a batch"))),
            }
        }
        Ok(slots)
    }

    /// For arrays with this many rows and tokens in each. Tokens are counted through all rows.
    pub fn batch(&self, [rows, width]: [usize; 2]) -> Result<StateBatch> {
        let tokens = rows.saturating_mul(width);
        let bounds = self.bounds(rows, width)?;
        let per_sequence = |name, given| slots(name, given, bounds.len() - 1);
        let to = per_sequence("slots", &self.slots)?;
        let from = per_sequence("start_slots", &self.start_slots)?;
        let saves = slots("save_slots", &self.save_slots, tokens)?;

        let mut batch = StateBatch::new();
        for (index, &[start, end]) in bounds.array_windows().enumerate() {
            let slot = |slots: &Option<Vec<_>>| slots.as_ref().map(|slots| slots[index]);
            let sequence = StateSequence {
                tokens: end - start,
                from: slot(&from).or(slot(&to)).flatten(),
                to: slot(&to).flatten(),
                place: (start < end).then(|| [start / width, start % width]),
            };
            let own = saves.iter().flat_map(|saves| (1..).zip(&saves[start..end]));
            batch.push_saving(sequence, own.filter_map(|(after, &slot)| Some((after, slot?))));
        }
        Ok(batch)
    }

    /// Where each sequence starts, and where the last one ends.
    fn bounds(&self, rows: usize, width: usize) -> Result<Vec<usize>> {
        let Some((name, ref given)) = self.bounds else {
            require!(rows <= MAX_SEQS, "the batch has {rows} rows, but may have {MAX_SEQS}");
            return Ok((0..=rows).map(|row| row.saturating_mul(width)).collect());
        };
        let (count, tokens) = (indices::len(name, given)?, rows.saturating_mul(width));
        require!(
            (1..=MAX_SEQS + 1).contains(&count),
            "{name} has {count} entries, but must have from 1 to {}",
            MAX_SEQS + 1
        );
        let bounds = indices::vector(name, given, count, name)?;
        require!(bounds[0] == 0, "{name}[0] is {}, but must be 0", bounds[0]);
        for (&[start, end], index) in bounds.array_windows().zip(1..) {
            require!(
                start <= end && end as usize <= tokens,
                "{name}[{index}] is {end}, but must be from {start} to the {tokens} tokens"
            );
        }
        Ok(bounds.into_iter().map(|bound| bound as usize).collect())
    }
}

/// `count` slots, if they are given. -1 is none.
fn slots(
    name: &'static str,
    given: &Option<Object<'_>>,
    count: usize,
) -> Result<Option<Vec<Option<usize>>>> {
    let Some(given) = given else { return Ok(None) };
    let slot = |(index, slot): (usize, i64)| {
        require!(slot >= -1, "{name}[{index}] is {slot}, but must be a slot, or -1 for none");
        Ok(usize::try_from(slot).ok())
    };
    let values = indices::vector(name, given, count, "the batch")?;
    values.into_iter().enumerate().map(slot).collect::<Result<_>>().map(Some)
}
