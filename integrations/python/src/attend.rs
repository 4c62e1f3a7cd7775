//! The one entry by which Python runs attention.

use std::sync::Arc;

use heedful::Outputs;
use pyo3::{
    intern,
    prelude::*,
    types::{PyDict, PySlice, PyTuple},
};
use smallvec::smallvec;

use crate::{
    array::{Array, Axes},
    call::{LayerInputs, field},
    error::{Result, require},
    library::ask,
    place::Place,
    plan::Plan,
    step::{Rows, StepRecord},
};

type Object<'py> = Bound<'py, PyAny>;

/// The fields of Python's `Call` that are no input of the kernels.
#[derive(Default)]
struct Request<'py> {
    out: Option<Object<'py>>,
    with_lse: bool,
    only_check: bool,
    rows: Rows<'py>,
    may_decline: bool,
    enable_gqa: Option<bool>,
    token_major: Option<bool>,
}

impl<'py> Request<'py> {
    fn read(fields: &Bound<'py, PyDict>, call: &mut LayerInputs) -> Result<Self> {
        let mut request = Self::default();
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_none()) {
            match name.extract::<&str>()? {
                "out" => request.out = Some(value),
                "with_lse" => request.with_lse = value.is_truthy()?,
                "only_check" => request.only_check = value.is_truthy()?,
                "may_decline" => request.may_decline = value.is_truthy()?,
                "enable_gqa" => request.enable_gqa = Some(value.is_truthy()?),
                "token_major" => request.token_major = Some(value.is_truthy()?),
                "key_ranges" => request.rows.key_ranges = Some(value),
                name @ "causal_offset" => request.rows.causal_offset = field(name, &value)?,
                name @ "window_left" => request.rows.window_left = field(name, &value)?,
                name @ "window_right" => request.rows.window_right = field(name, &value)?,
                name => call.set(name, &value)?,
            }
        }
        Ok(request)
    }

    /// The batch, tokens and keys of a call in rows, unless it is declined.
    fn rows_of(&self, call: &mut LayerInputs) -> Result<Option<[usize; 3]>> {
        let shape = call.as_rows(self.enable_gqa.unwrap_or(true));
        if self.may_decline {
            let has_layout = || self.token_major.is_some() || suits_empty_like(call);
            return Ok(shape.filter(|_| call.has_one_type() && has_layout()));
        }
        let [q, k, v] = [&call.q.shape, &call.k.shape, &call.v.shape];
        require!(
            shape.is_some(),
            "as [batch, heads, tokens, dim], q is {q:?}, k {k:?} and v {v:?}, but they must agree, \
             with q's heads a multiple of k's"
        );
        Ok(shape)
    }
}

/// Gives `out`, and `lse` if it is asked for.
///
/// With no `plan`, each row of the batch is a sequence. A call that says `may_decline` then gets
/// `None` if its arrays need broadcasting or casting first.
#[pyfunction]
pub fn attend<'py>(
    plan: Option<&Plan>,
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    fields: &Bound<'py, PyDict>,
) -> Result<Option<(Object<'py>, Option<Object<'py>>)>> {
    let py = q.py();
    let names = if plan.is_some() { ["q", "k", "v"] } else { ["query", "key", "value"] };
    let mut call = LayerInputs::read(names, [q, k, v])?;
    let request = Request::read(fields, &mut call)?;
    let step = match plan {
        Some(Plan(step)) => call.check_axes(step.block_table.is_some()).map(|()| step.clone())?,
        None => match request.rows_of(&mut call)? {
            Some(shape) => Arc::new(StepRecord::in_rows(shape, &request.rows)?),
            None => return Ok(None),
        },
    };
    let (spec, inputs) = call.inputs(&step)?;
    let q = &call.q;

    let heads_first = plan.is_none() && request.token_major != Some(true);
    let lse_shape: Axes<_> = match *q.shape {
        [batch, heads, tokens, _] => smallvec![batch, tokens, heads],
        _ => q.shape[..2].into(),
    };
    let object = match request.out.clone() {
        Some(out) => out,
        None if plan.is_none() && request.token_major.is_none() => q.empty_like(py)?,
        None => {
            let mut shape = if heads_first { q.shape[..3].into() } else { lse_shape.clone() };
            shape.push(spec.v_head_dim);
            q.new_empty(py, &shape)?
        }
    };
    let mut out = match request.out {
        Some(_) => callers_out(&object, &call)?,
        None => Array::in_place("out", &object)?,
    };
    let new_lse = || ask(py, "empty_lse", (q.object(py), PyTuple::new(py, &lse_shape)?));
    let lse_object = request.with_lse.then(new_lse).transpose()?;
    let mut lse = lse_object.as_ref().map(|lse| Array::in_place("lse", lse)).transpose()?;
    if plan.is_none() {
        out.pad_to_four_axes();
        if out.shape.contains(&0) {
            return Ok(Some((object, lse_object)));
        }
    }

    let place = Place::of(py, q)?;
    // Tokens after the last sequence give zeros, and a graph may be replayed with fewer tokens.
    let is_captured = place.is_captured();
    if is_captured && plan.is_some() {
        out.object(py).call_method0(intern!(py, "zero_"))?;
    }
    // SAFETY: both are new arrays, or `out` has been checked against all the others.
    let outputs = unsafe {
        let outputs = Outputs::new(out.tensor_mut(heads_first)?);
        match &mut lse {
            Some(lse) => outputs.lse(lse.tensor_mut(false)?),
            None => outputs,
        }
    };
    let only_check = request.only_check;
    py.detach(|| {
        place.with_plan(&step, spec, &call, |plan| match only_check {
            true => plan.check(inputs, outputs),
            false => plan.run(inputs, outputs),
        })
    })?;
    if !is_captured && plan.is_some() && q.shape[0] > step.tokens() {
        out.object(py).set_item(PySlice::new(py, step.tokens() as isize, isize::MAX, 1), 0)?;
    }
    Ok(Some((object, lse_object)))
}

/// Whether an array like Q has the result's shape, and would have a contiguous last axis.
fn suits_empty_like(LayerInputs { q, v, .. }: &LayerInputs) -> bool {
    let mut outer = q.shape.iter().zip(&q.strides).take(3);
    v.shape[3] == q.shape[3] && outer.all(|(&len, &stride)| len == 1 || stride >= q.shape[3])
}

fn callers_out(object: &Object<'_>, call: &LayerInputs) -> Result<Array> {
    let out = Array::write("out", object)?.on(call.q.device)?;
    out.check_axes(&["tokens", "q_heads", "v_head_dim"])?;
    out.check_apart(call.arrays())?;
    Ok(out)
}
