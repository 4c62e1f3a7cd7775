//! Lengths, offsets and slots, from lists or from arrays of integers.
//!
//! Sizes are known before anything is read, so that limits are checked before memory is taken.

use dlpark::ffi::DLDataTypeCode;
use heedful::{DType, hal::reserve};
use pyo3::{exceptions::PyTypeError, intern, prelude::*};
use serde::{Deserialize, Serialize};

use crate::{
    array::{Array, Element, HOST, Wanted},
    error::{Result, require},
    library::ask,
};

/// The length of a list, or of an array's first axis.
pub fn len(name: &str, object: &Bound<'_, PyAny>) -> Result<usize> {
    Ok(object.len().map_err(|error| not_integers(name, &error))?)
}

/// Exactly `count` integers, one for each of `whose` entries.
pub fn vector(
    name: &'static str,
    object: &Bound<'_, PyAny>,
    count: usize,
    whose: &str,
) -> Result<Vec<i64>> {
    check_len(name, object, count, whose)?;
    let mut values = Vec::new();
    extend(&mut values, name, object, count)?;
    Ok(values)
}

pub fn check_len(name: &str, object: &Bound<'_, PyAny>, count: usize, whose: &str) -> Result<()> {
    let given = len(name, object)?;
    require!(given == count, "{name} has {given} entries, but {whose} needs {count}");
    Ok(())
}

/// Adds the first `most` integers of a list or vector to `values`, or all if there are fewer.
pub fn extend(
    values: &mut Vec<i64>,
    name: &'static str,
    object: &Bound<'_, PyAny>,
    most: usize,
) -> Result<()> {
    if is_array(object)? {
        let (array, kind) = array(name, object, 1, most)?;
        return array.rows().try_for_each(|row| kind.extend(values, row));
    }
    let count = len(name, object)?.min(most);
    reserve(values, count)?;
    for index in 0..count {
        let value = object.get_item(index).and_then(|item| item.extract());
        values.push(value.map_err(|error| not_integers(name, &error))?);
    }
    Ok(())
}

pub fn is_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.hasattr(intern!(object.py(), "__dlpack__"))
}

pub fn not_integers(name: &str, error: &PyErr) -> PyErr {
    PyTypeError::new_err(format!("{name} must be a list or an array of 64-bit integers ({error})"))
}

/// How the entries of an array are stored.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    I32,
    U32,
    #[default]
    I64,
}

impl Kind {
    pub fn of(array: &Array) -> Result<Self> {
        Ok(match array.element {
            Element::Known(DType::I32) => Self::I32,
            Element::Other(DLDataTypeCode::UINT, 32) => Self::U32,
            Element::Other(DLDataTypeCode::INT, 64) => Self::I64,
            // An empty list makes an array of floats.
            _ if array.shape.contains(&0) => Self::I64,
            _ => return Err(array.wrong_type("int32, uint32 or int64")),
        })
    }

    /// The bytes of an entry.
    pub fn size(self) -> usize {
        match self {
            Self::I32 | Self::U32 => 4,
            Self::I64 => 8,
        }
    }

    /// Adds the entries in `bytes` to `values`.
    pub fn extend(self, values: &mut Vec<i64>, bytes: &[u8]) -> Result<()> {
        reserve(values, bytes.len() / self.size())?;
        let words = bytes.as_chunks().0.iter().copied();
        match self {
            Self::I32 => values.extend(words.map(i32::from_ne_bytes).map(i64::from)),
            Self::U32 => values.extend(words.map(u32::from_ne_bytes).map(i64::from)),
            Self::I64 => values.extend(bytes.as_chunks().0.iter().copied().map(i64::from_ne_bytes)),
        }
        Ok(())
    }
}

/// An array of integers on the host, with its last axis cut to `most` entries.
pub fn array(
    name: &'static str,
    object: &Bound<'_, PyAny>,
    rank: usize,
    most: usize,
) -> Result<(Array, Kind)> {
    let mut array = match Array::view(name, object)? {
        Some(array) if array.device == HOST => array,
        _ => Array::read(name, &ask(object.py(), "cut_on_host", (object, most))?, Wanted::AsItIs)?,
    };
    let shape = &mut array.shape;
    require!(shape.len() == rank, "{name} has shape {shape:?}, but must be {rank}-dimensional");
    shape[rank - 1] = shape[rank - 1].min(most);
    Kind::of(&array).map(|kind| (array, kind))
}
