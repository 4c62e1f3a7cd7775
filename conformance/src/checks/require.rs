//! Turns a comparison into a verdict that says where a result is wrong.

use std::fmt::Display;

use heedful::{Error, Result};

use crate::{Comparison, HostTensor};

/// Turns a failed comparison of a named result into an error that names the element.
pub(crate) fn require(
    results: [(&str, &HostTensor); 2],
    comparisons: [Option<Comparison>; 2],
) -> Result<()> {
    for ((name, tensor), comparison) in results.into_iter().zip(comparisons) {
        if let Some(worst) = comparison.filter(|comparison| !comparison.passed()) {
            let (at, expected) = (unflatten(worst.index, tensor.shape()), worst.expected);
            let message = format!("{name}{at:?} is {:?}, but should be {expected:?}", worst.actual);
            return Err(Error::SelfCheck(message));
        }
    }
    Ok(())
}

/// `again` holds just these flat `indices` of `first`. One NaN is as good as another.
pub(crate) fn require_bits(
    (name, first): (&str, &HostTensor),
    indices: impl Iterator<Item = usize>,
    again: &HostTensor,
    how: &str,
) -> Result<()> {
    let values = first.to_f32();
    for (index, other) in indices.zip(again.to_f32()) {
        let value = values[index];
        if value.to_bits() != other.to_bits() && !(value.is_nan() && other.is_nan()) {
            let at = unflatten(index, first.shape());
            return Err(Error::SelfCheck(format!(
                "{name}{at:?} is {value:?}, but {other:?} {how}"
            )));
        }
    }
    Ok(())
}

/// Says how a wrong result was found. Any other error stays as it is.
pub(crate) fn found(how: impl Display, error: Error) -> Error {
    match error {
        Error::SelfCheck(why) => Error::SelfCheck(format!("{how} {why}")),
        other => other,
    }
}

fn unflatten(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (i, &size) in index.iter_mut().zip(shape).rev() {
        (*i, flat) = (flat % size.max(1), flat / size.max(1));
    }
    index
}
