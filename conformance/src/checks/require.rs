//! Turns a comparison into a verdict that says where a result is wrong.

use heedful::{Error, Result};

use crate::{Comparison, Results};

/// Turns a failed comparison of `out` or `lse` into an error that names the element.
pub(super) fn require(results: &Results, comparisons: [Option<Comparison>; 2]) -> Result<()> {
    let tensors = [("out", &results.out), ("lse", &results.lse)];
    for ((name, tensor), comparison) in tensors.into_iter().zip(comparisons) {
        if let Some(worst) = comparison.filter(|comparison| !comparison.passed()) {
            let (at, expected) = (unflatten(worst.index, tensor.shape()), worst.expected);
            let message = format!("{name}{at:?} is {:?}, but should be {expected:?}", worst.actual);
            return Err(Error::SelfCheck(message));
        }
    }
    Ok(())
}

pub(crate) fn unflatten(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (i, &size) in index.iter_mut().zip(shape).rev() {
        (*i, flat) = (flat % size.max(1), flat / size.max(1));
    }
    index
}
