//! Key ranges from Python and back, and the constructors of `heedful.key_ranges`.

use std::ops::Range;

use heedful::{KeyRanges, limits::MAX_KEY_RANGES};
use pyo3::{exceptions::PyTypeError, prelude::*};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Step;
use crate::{
    array::{Input, Location},
    error::{Result, require},
    indices::{self, Integers},
};

const NAME: &str = "key_ranges";

/// `[tokens][ranges][2]`, where a query with fewer ranges than the most ends in empty ones.
pub type Bounds = Vec<Vec<[u32; 2]>>;

pub struct Ranges(pub KeyRanges);

impl Ranges {
    /// From `[tokens, ranges, 2]`, or from lists in which each token has its own number of ranges.
    pub fn read(object: &Bound<'_, PyAny>, tokens: usize) -> Result<Self> {
        indices::check_len(NAME, object, tokens, "query_start_loc")?;
        if indices::is_array(object)? {
            let (array, mut bounds) = (Integers::borrow(NAME, object, 3, usize::MAX)?, Vec::new());
            let shape = &array.shape;
            require!(
                shape[2] == 2 && shape[1] <= MAX_KEY_RANGES,
                "{NAME} has shape {shape:?}, but must be [tokens, ranges <= {MAX_KEY_RANGES}, 2]"
            );
            (0..tokens * shape[1])
                .try_for_each(|row| array.kind.extend(&mut bounds, array.row(row)))?;
            return Ok(Self(KeyRanges::from_array(&bounds, tokens, shape[1])?));
        }
        let mut ranges = KeyRanges::new();
        for token in 0..tokens {
            ranges.push(pairs(&format!("{NAME}[{token}]"), &object.get_item(token)?)?);
        }
        Ok(Self(ranges))
    }

    pub fn bounds(&self) -> Bounds {
        let padded = |ranges: &[Range<u32>]| {
            let mut bounds = Vec::from_iter(ranges.iter().map(|keys| [keys.start, keys.end]));
            bounds.resize(self.0.most_per_query().max(1), [0, 0]);
            bounds
        };
        self.0.iter().map(padded).collect()
    }
}

fn pairs(name: &str, object: &Bound<'_, PyAny>) -> Result<Vec<Range<usize>>> {
    let pairs: Vec<[i64; 2]> = object.extract().map_err(|error| {
        PyTypeError::new_err(format!("{name} must be a list of pairs, start and end ({error})"))
    })?;
    let range = |(index, [start, end]): (usize, [i64; 2])| {
        require!(
            start.min(end) >= 0,
            "{name}[{index}] is [{start}, {end}], but must not be negative"
        );
        Ok(start as usize..end as usize)
    };
    pairs.into_iter().enumerate().map(range).collect()
}

impl Serialize for Ranges {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter())
    }
}

impl<'de> Deserialize<'de> for Ranges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let mut ranges = KeyRanges::new();
        for query in Vec::<Vec<Range<u32>>>::deserialize(deserializer)? {
            ranges.push(query.into_iter().map(|keys| keys.start as usize..keys.end as usize));
        }
        Ok(Self(ranges))
    }
}

impl Step {
    pub fn ranges_from_spans(&self, spans: &[Bound<'_, PyAny>]) -> Result<Bounds> {
        let read = |(seq, spans)| pairs(&format!("spans[{seq}]"), spans);
        let spans: Vec<_> = spans.iter().enumerate().map(read).collect::<Result<_>>()?;
        Ok(Ranges(KeyRanges::from_spans(&self.batch(None)?, &spans)?).bounds())
    }

    pub fn ranges_causal_for(&self, causal: &[bool]) -> Result<Bounds> {
        Ok(Ranges(KeyRanges::causal_for(&self.batch(None)?, causal)?).bounds())
    }

    pub fn ranges_first_keys_and_window(&self, first: usize, window: usize) -> Result<Bounds> {
        Ok(Ranges(KeyRanges::first_keys_and_window(&self.batch(None)?, first, window)?).bounds())
    }

    pub fn ranges_from_parents(&self, parents: &Bound<'_, PyAny>) -> Result<Bounds> {
        let parents = indices::vector("parents", parents, self.tokens(), "query_start_loc")?;
        Ok(Ranges(KeyRanges::from_parents(&self.batch(None)?, &parents)?).bounds())
    }
}

#[pyfunction]
pub fn ranges_from_mask(mask: &Bound<'_, PyAny>, most_per_query: usize) -> Result<Option<Bounds>> {
    let ranges = KeyRanges::from_mask(
        Input::borrow("mask", mask, Location::Host)?.tensor()?,
        most_per_query,
    )?;
    Ok(ranges.map(|ranges| Ranges(ranges).bounds()))
}
