//! Lengths, offsets and page tables, from lists or from arrays of integers.

use dlpark::ffi::DLDataTypeCode;
use pyo3::{exceptions::PyTypeError, intern, prelude::*};

use crate::{
    array::{Foreign, wrong_type},
    error::{Result, require},
};

/// One integer for each sequence or token.
pub fn vector(name: &'static str, object: &Bound<'_, PyAny>) -> Result<Vec<i64>> {
    if is_array(object)? {
        return Ok(read::<1>(name, object)?.1);
    }
    object.extract().map_err(|error| not_integers(name, &error).into())
}

/// A row of integers for each sequence. Lists may be ragged.
pub fn rows(name: &'static str, object: &Bound<'_, PyAny>, count: usize) -> Result<Vec<Vec<i64>>> {
    if is_array(object)? {
        let ([rows, width], values) = read::<2>(name, object)?;
        check_count(name, rows, count)?;
        return Ok((0..rows).map(|row| values[row * width..][..width].to_vec()).collect());
    }
    let rows: Vec<Bound<'_, PyAny>> = object.extract().map_err(|e| not_integers(name, &e))?;
    check_count(name, rows.len(), count)?;
    rows.iter().map(|row| vector(name, row)).collect()
}

pub fn check_count(name: &str, given: usize, sequences: usize) -> Result<()> {
    require!(given == sequences, "{name} has {given} entries, but seq_lens has {sequences}");
    Ok(())
}

fn is_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.hasattr(intern!(object.py(), "__dlpack__"))
}

fn not_integers(name: &str, error: &PyErr) -> PyErr {
    PyTypeError::new_err(format!("{name} must be a list or an array of 64-bit integers ({error})"))
}

fn read<const RANK: usize>(
    name: &'static str,
    object: &Bound<'_, PyAny>,
) -> Result<([usize; RANK], Vec<i64>)> {
    fn widen<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> i64) -> Vec<i64> {
        bytes.as_chunks().0.iter().copied().map(value).collect()
    }
    let array = Foreign::borrow(name, object)?;
    let shape = &array.shape;
    require!(shape.len() == RANK, "{name} has shape {shape:?}, but must be {RANK}-dimensional");
    let bytes = array.gather(shape)?;
    let values = match (array.dtype.code, array.dtype.bits) {
        (DLDataTypeCode::INT, 32) => widen(&bytes, |bytes| i32::from_ne_bytes(bytes).into()),
        (DLDataTypeCode::UINT, 32) => widen(&bytes, |bytes| u32::from_ne_bytes(bytes).into()),
        (DLDataTypeCode::INT, 64) => widen(&bytes, i64::from_ne_bytes),
        // An empty list makes an array of floats.
        _ if bytes.is_empty() => Vec::new(),
        _ => return Err(wrong_type(&array, "int32, uint32 or int64").into()),
    };
    Ok((std::array::from_fn(|axis| shape[axis]), values))
}
