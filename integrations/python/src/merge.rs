//! Joining results that were computed over disjoint sets of keys.

use heedful::{Attention, Outputs, Spec};
use pyo3::prelude::*;

use crate::{
    array::{Array, Wanted},
    error::Result,
    library::ask,
    place::Place,
};

#[pyfunction]
pub fn merge_states<'py>(
    outs: &Bound<'py, PyAny>,
    lses: &Bound<'py, PyAny>,
) -> Result<[Bound<'py, PyAny>; 2]> {
    let (py, outs) = (outs.py(), Array::read("outs", outs, Wanted::AsItIs)?);
    let lses = Array::read("lses", lses, Wanted::Float32)?.on(outs.device)?;
    outs.check_axes(&["states", "tokens", "heads", "dim"])?;
    lses.check_axes(&["states", "tokens", "heads"])?;
    let [tokens, heads, dim] = [1, 2, 3].map(|axis| outs.shape[axis]);
    let lse = ask(py, "empty_lse", (outs.object(py), (tokens, heads)))?;
    let results = [outs.new_empty(py, &outs.shape[1..])?, lse];
    let (mut out, mut lse) = (Array::result(&results[0])?, Array::result(&results[1])?);
    let place = Place::of(py, &outs)?;
    py.detach(|| {
        place.enter(|runtime, _| {
            let attention = Attention::new(runtime, Spec::new(heads, heads, dim, outs.dtype()?))?;
            // SAFETY: both are new arrays.
            let outputs =
                unsafe { Outputs::new(out.tensor_mut(false)?).lse(lse.tensor_mut(false)?) };
            let plan = attention.plan_merge(tokens)?;
            Ok(plan.merge_states(outs.tensor(false)?, lses.tensor(false)?, outputs)?)
        })
    })?;
    Ok(results)
}
