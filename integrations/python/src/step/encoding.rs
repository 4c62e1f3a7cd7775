//! A step as bytes, which is how operators take it and how pickles and exported programs hold it.

use heedful::{
    Error, RangePattern,
    limits::{MAX_KEYS, MAX_TOKENS},
};
use postcard::ser_flavors::Size;
use pyo3::{prelude::*, types::PyByteArray};

use super::{StepRecord, check_limit};
use crate::error::{Exception, Result};

/// The first byte. Version 1 has only the serialized fields of [`StepRecord`], and 2 has more after them.
const VERSION: u8 = 2;
/// A tensor may be longer than its step, so it starts with the number of bytes that are in use.
const LENGTH_BYTES: usize = size_of::<u64>();

impl StepRecord {
    pub fn encode<'py>(
        &self,
        py: Python<'py>,
        with_length: bool,
    ) -> Result<Bound<'py, PyByteArray>> {
        let pattern = self.key_ranges.as_ref().map(|ranges| ranges.0.pattern()).unwrap_or_default();
        let fields = (VERSION, self, (self.owner, pattern, &self.key_starts));
        let size = postcard::serialize_with_flavor(&fields, Size::default()).map_err(not_a_plan)?;
        let start = if with_length { LENGTH_BYTES } else { 0 };
        Ok(PyByteArray::new_with(py, start + size, |bytes| {
            bytes[..start].copy_from_slice(&(size as u64).to_le_bytes()[..start]);
            Ok(postcard::to_slice(&fields, &mut bytes[start..]).map(drop).map_err(not_a_plan)?)
        })?)
    }

    pub fn decode_with_length(bytes: &[u8]) -> Result<Self> {
        let (length, rest) =
            bytes.split_first_chunk().ok_or_else(|| not_a_plan("it is too short"))?;
        Self::decode(rest.get(..u64::from_le_bytes(*length) as usize).unwrap_or(rest))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let [version @ 1..=VERSION, fields @ ..] = bytes else {
            return Err(not_a_plan("a later version of Heedful may have made it"));
        };
        let (mut step, rest) = postcard::take_from_bytes::<Self>(fields).map_err(not_a_plan)?;
        if *version > 1 {
            let pattern: RangePattern;
            (step.owner, pattern, step.key_starts) =
                postcard::from_bytes(rest).map_err(not_a_plan)?;
            step.key_ranges = step.key_ranges.map(|ranges| ranges.with_pattern(pattern));
        }
        for sequence in &step.sequences {
            check_limit("a sequence's length", sequence.seq_len, MAX_KEYS)?;
            check_limit("a sequence's new tokens", sequence.query_len, MAX_TOKENS)?;
        }
        Ok(step)
    }
}

fn not_a_plan(why: impl std::fmt::Display) -> Exception {
    Error::Invalid(format!("plan does not hold an encoded heedful.Plan: {why}")).into()
}
