//! Joining results that were computed over disjoint sets of keys.

use heedful::{Attention, Spec};
use pyo3::prelude::*;

use crate::{
    array::{Input, Results, last_axes},
    error::Result,
    runtime::Runtime,
};

#[pyfunction]
pub fn merge_states(
    py: Python<'_>,
    runtime: &Runtime,
    outs: &Bound<'_, PyAny>,
    lses: &Bound<'_, PyAny>,
    out: &Bound<'_, PyAny>,
    lse: &Bound<'_, PyAny>,
) -> Result<()> {
    let states = [Input::borrow("outs", outs)?, Input::borrow("lses", lses)?];
    let mut results = Results::borrow(out, Some(lse))?;
    // SAFETY: the states are the only other arrays in use.
    let outputs = unsafe { results.outputs(states.iter(), false) }?;
    let (outs, lses) = (states[0].tensor()?, states[1].tensor()?);
    let [tokens, heads, dim] = last_axes("outs", outs.shape())?;
    py.detach(|| {
        let attention = Attention::new(runtime.cpu(), Spec::new(heads, heads, dim, outs.dtype()))?;
        Ok(attention.plan_merge(tokens)?.merge_states(outs, lses, outputs)?)
    })
}
