//! Lengths, offsets and slots, from lists or from arrays of integers.
//!
//! Sizes are known before anything is read, so that limits are checked before memory is taken.

use dlpark::ffi::DLDataTypeCode;
use heedful::hal::cpu::HostBuffer;
use pyo3::{exceptions::PyTypeError, intern, prelude::*};
use serde::{Deserialize, Serialize};

use crate::{
    array::{Foreign, Location, wrong_type},
    error::{Result, require},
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
        let array = Integers::borrow(name, object, 1, most)?;
        return array.kind.extend(values, array.row(0));
    }
    let count = len(name, object)?.min(most);
    values.try_reserve(count)?;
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
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub enum Kind {
    I32,
    U32,
    #[default]
    I64,
}

impl Kind {
    pub fn of(array: &Foreign) -> Result<Self> {
        Ok(match (array.dtype.code, array.dtype.bits) {
            (DLDataTypeCode::INT, 32) => Self::I32,
            (DLDataTypeCode::UINT, 32) => Self::U32,
            (DLDataTypeCode::INT, 64) => Self::I64,
            // An empty list makes an array of floats.
            _ if array.shape.contains(&0) => Self::I64,
            _ => return Err(wrong_type(array, "int32, uint32 or int64").into()),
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
        values.try_reserve(bytes.len() / self.size())?;
        let words = bytes.as_chunks().0.iter().copied();
        match self {
            Self::I32 => values.extend(words.map(i32::from_ne_bytes).map(i64::from)),
            Self::U32 => values.extend(words.map(u32::from_ne_bytes).map(i64::from)),
            Self::I64 => values.extend(bytes.as_chunks().0.iter().copied().map(i64::from_ne_bytes)),
        }
        Ok(())
    }
}

/// An array of integers, seen as rows along its last axis.
pub struct Integers {
    array: Foreign,
    pub kind: Kind,
    /// The array's shape, with the last axis cut to what is read.
    pub shape: Vec<usize>,
    /// In elements, for the array or for `copy`.
    row_stride: usize,
    copy: Option<HostBuffer>,
}

impl Integers {
    /// Only the first `most` entries of each row are ever read.
    pub fn borrow(
        name: &'static str,
        object: &Bound<'_, PyAny>,
        rank: usize,
        most: usize,
    ) -> Result<Self> {
        let array = Foreign::borrow(name, object, Location::Host)?;
        let mut shape = array.shape.clone();
        require!(shape.len() == rank, "{name} has shape {shape:?}, but must be {rank}-dimensional");
        let (kind, width) = (Kind::of(&array)?, shape[rank - 1].min(most));
        shape[rank - 1] = width;
        let (row_stride, copy) = match array.kernel_strides().as_deref() {
            _ if width == 0 => (0, None),
            Some(&([stride] | [stride, _])) => (stride, None),
            _ => (width, Some(array.gather(&shape)?)),
        };
        Ok(Self { array, kind, shape, row_stride, copy })
    }

    pub fn row(&self, row: usize) -> &[u8] {
        let bytes = self.copy.as_deref().unwrap_or_else(|| self.array.bytes());
        let width = self.shape[self.shape.len() - 1];
        &bytes[row * self.row_stride * self.kind.size()..][..width * self.kind.size()]
    }
}
