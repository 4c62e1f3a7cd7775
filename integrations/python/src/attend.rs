//! Attention on Python's arrays.

use pyo3::{
    intern,
    prelude::*,
    types::{PyDict, PySlice, PyTuple},
};
use smallvec::smallvec;

use crate::{
    array::{Array, Axes},
    call::{CallRecord, Object},
    error::Result,
    library::ask,
    place::Place,
    plan::Plan,
    run::Ready,
};

/// Gives `out`, and `lse` if it is asked for; or `None` if the call is declined.
#[pyfunction]
#[pyo3(signature = (plan, q, k, v, options, out = None))]
pub fn attend<'py>(
    plan: Option<&Plan>,
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    options: &Bound<'py, PyDict>,
    out: Option<Object<'py>>,
) -> Result<Option<(Object<'py>, Option<Object<'py>>)>> {
    let py = q.py();
    let names = if plan.is_some() { ["q", "k", "v"] } else { ["query", "key", "value"] };
    let mut call = CallRecord::read(names, [q, k, v], options)?;
    let Some(ready) = &Ready::new(&mut call, plan.map(|plan| &plan.0))? else { return Ok(None) };
    let (call @ CallRecord { q, .. }, step) = (ready.call, &ready.step);

    let lse_shape = || -> Axes<_> {
        match *q.shape {
            [batch, heads, tokens, _] => smallvec![batch, tokens, heads],
            _ => q.shape[..2].into(),
        }
    };
    let is_callers = out.is_some();
    let object = match out {
        Some(out) => out,
        None if step.in_rows && call.token_major.is_none() => match suits_empty_like(call) {
            true => q.empty_like(py)?,
            false => return Ok(None),
        },
        None => {
            let mut shape = if ready.is_head_major() { q.shape[..3].into() } else { lse_shape() };
            shape.push(ready.spec.v_head_dim);
            q.new_empty(py, &shape)?
        }
    };
    let mut out = if is_callers { callers_out(&object, call)? } else { Array::result(&object)? };
    let new_lse = || ask(py, "empty_lse", (q.object(py), PyTuple::new(py, lse_shape())?));
    let lse_object = call.with_lse.then(new_lse).transpose()?;
    let mut lse = lse_object.as_ref().map(Array::result).transpose()?;

    // Tokens after the last sequence give zeros, and a graph may be replayed with fewer tokens.
    let place = Place::of(py, q)?;
    if place.is_captured() && !step.in_rows {
        out.object(py).call_method0(intern!(py, "zero_"))?;
    }
    // SAFETY: both are new arrays, or `out` has been checked against all the others.
    py.detach(|| unsafe { ready.run(&place, &mut out, lse.as_mut()) })?;
    if !place.is_captured() && !step.in_rows && q.shape[0] > step.tokens() {
        out.object(py).set_item(PySlice::new(py, step.tokens() as isize, isize::MAX, 1), 0)?;
    }
    Ok(Some((object, lse_object)))
}

/// Whether an array like Q has the result's shape, and would have a contiguous last axis.
fn suits_empty_like(CallRecord { q, v, .. }: &CallRecord) -> bool {
    let mut outer = q.shape.iter().zip(&q.strides).take(3);
    v.shape[3] == q.shape[3] && outer.all(|(&len, &stride)| len == 1 || stride >= q.shape[3])
}

fn callers_out(object: &Object<'_>, call: &CallRecord) -> Result<Array> {
    let out = Array::write("out", object)?.on(call.q.device)?;
    out.check_axes(&["tokens", "q_heads", "v_head_dim"])?;
    out.check_apart(call.arrays())?;
    Ok(out)
}
