//! Joining results that were computed over disjoint sets of keys.

use heedful::{Attention, Backend, Runtime, Spec};
use pyo3::prelude::*;

use crate::{
    array::{ArrayMemory, Input, Results, last_axes},
    error::Result,
    place::{Device, Place},
};

#[pyfunction]
pub fn merge_states(
    py: Python<'_>,
    place: Place<'_>,
    outs: &Bound<'_, PyAny>,
    lses: &Bound<'_, PyAny>,
    out: &Bound<'_, PyAny>,
    lse: &Bound<'_, PyAny>,
) -> Result<()> {
    let (device, on) = (place.device(), place.location());
    let states = [Input::borrow("outs", outs, on)?, Input::borrow("lses", lses, on)?];
    let mut results = Results::borrow(out, Some(lse), on)?;
    py.detach(|| match device {
        Device::Cpu(runtime) => merge(runtime.cpu(), &states, &mut results),
        Device::Gpu(stream) => merge(&stream.enter()?.runtime, &states, &mut results),
    })
}

fn merge<D: Backend<Memory: ArrayMemory>>(
    runtime: &Runtime<D>,
    states: &[Input; 2],
    results: &mut Results,
) -> Result<()> {
    // SAFETY: the states are the only other arrays in use.
    let outputs = unsafe { results.outputs(states.iter(), false) }?;
    let (outs, lses) = (states[0].tensor()?, states[1].tensor()?);
    let [tokens, heads, dim] = last_axes("outs", outs.shape())?;
    let attention = Attention::new(runtime, Spec::new(heads, heads, dim, outs.dtype()))?;
    Ok(attention.plan_merge(tokens)?.merge_states(outs, lses, outputs)?)
}
