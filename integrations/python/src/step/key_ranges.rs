//! Key ranges from Python and back.

use std::{fmt, ops::Range, sync::Arc};

use heedful::{
    KeyRanges, RangePattern,
    hal::{DeviceError, reserve},
    limits::MAX_KEY_RANGES,
};
use pyo3::{prelude::*, types::PyBytes};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{SeqAccess, Visitor},
};

use crate::{
    error::{Exception, Result, require},
    indices,
};

const NAME: &str = "key_ranges";

#[derive(PartialEq, Eq)]
pub struct Ranges(pub Arc<KeyRanges>);

impl Ranges {
    /// From `[tokens, ranges, 2]`, or from lists in which each token has its own number of ranges.
    pub fn read(object: &Bound<'_, PyAny>, tokens: usize) -> Result<Self> {
        indices::check_len(NAME, object, tokens, "query_start_loc")?;
        if indices::is_array(object)? {
            return Self::from_array(object, 3);
        }
        let mut ranges = KeyRanges::new();
        for token in 0..tokens {
            ranges.push(pairs(format_args!("{NAME}[{token}]"), &object.get_item(token)?)?);
        }
        if ranges.queries() < tokens {
            return Err(DeviceError::OutOfMemory { bytes: tokens * size_of::<Range<u32>>() }.into());
        }
        Ok(Self(ranges.into()))
    }

    /// From an array that ends in `[ranges, 2]`, and whose other axes count tokens.
    pub fn from_array(object: &Bound<'_, PyAny>, rank: usize) -> Result<Self> {
        let (array, kind) = indices::array(NAME, object, rank, MAX_KEY_RANGES)?;
        let (shape, mut bounds) = (&array.shape, Vec::new());
        require!(
            shape[rank - 1] == 2 && shape[rank - 2] <= MAX_KEY_RANGES,
            "{NAME} has shape {shape:?}, but must be [tokens, ranges <= {MAX_KEY_RANGES}, 2]"
        );
        reserve(&mut bounds, array.rows().len().saturating_mul(2))?;
        array.rows().try_for_each(|row| kind.extend(&mut bounds, row))?;
        let tokens = shape[..rank - 2].iter().product();
        Ok(Self(KeyRanges::from_array(&bounds, tokens, shape[rank - 2])?.into()))
    }

    pub fn with_pattern(self, pattern: RangePattern) -> Self {
        Self(Arc::unwrap_or_clone(self.0).with_pattern(pattern).into())
    }
}

/// `[tokens, ranges, 2]`, where a query with fewer ranges than the most ends in empty ones.
pub fn bounds(ranges: &KeyRanges) -> ([usize; 3], impl Iterator<Item = u32>) {
    let width = ranges.most_per_query().max(1);
    let padded = ranges.iter().flat_map(move |own| (0..width).map(|index| own.get(index)));
    let bounds = padded.flat_map(|keys| keys.map_or([0, 0], |keys| [keys.start, keys.end]));
    ([ranges.queries(), width, 2], bounds)
}

/// The shape and the bytes of [`bounds`]. Python makes the lists, and so notices a lack of memory.
pub type Packed<'py> = ([usize; 3], Bound<'py, PyBytes>);

pub fn packed<'py>(py: Python<'py>, ranges: &KeyRanges) -> Result<Packed<'py>> {
    let (shape, bounds) = bounds(ranges);
    let bytes = PyBytes::new_with(py, shape.iter().product::<usize>() * 4, |bytes| {
        let words = bytes.as_chunks_mut().0.iter_mut();
        words.zip(bounds).for_each(|(word, bound)| *word = bound.to_ne_bytes());
        Ok(())
    });
    Ok((shape, bytes?))
}

pub fn pairs(name: impl fmt::Display, object: &Bound<'_, PyAny>) -> Result<Vec<Range<usize>>> {
    let not_pairs =
        |error| Exception::Type(format!("{name} must be a list of pairs, start and end ({error})"));
    let mut ranges = Vec::new();
    for (index, pair) in object.try_iter().map_err(not_pairs)?.enumerate() {
        let [start, end]: [i64; 2] = pair.and_then(|pair| pair.extract()).map_err(not_pairs)?;
        require!(
            start.min(end) >= 0,
            "{name}[{index}] is [{start}, {end}], but must not be negative"
        );
        reserve(&mut ranges, 1)?;
        ranges.push(start as usize..end as usize);
    }
    Ok(ranges)
}

impl Serialize for Ranges {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter())
    }
}

impl<'de> Deserialize<'de> for Ranges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_seq(QueryByQuery)
    }
}

struct QueryByQuery;

impl<'de> Visitor<'de> for QueryByQuery {
    type Value = Ranges;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("each query's ranges")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut all: A) -> std::result::Result<Ranges, A::Error> {
        let mut ranges = KeyRanges::new();
        while let Some(query) = all.next_element::<Vec<Range<usize>>>()? {
            ranges.push(query);
        }
        Ok(Ranges(ranges.into()))
    }
}
