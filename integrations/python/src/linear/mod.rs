//! The entries by which Python runs the delta rule and its convolution.

mod batch;

use batch::Slots;
use heedful::linear::{ConvInputs, ConvSpec, DeltaInputs, DeltaSpec, Gate, StateOrder};
use pyo3::{prelude::*, types::PyDict};

use crate::{
    array::{Array, Wanted},
    call::{Object, field},
    error::Result,
    place::Place,
};

/// `states` is the pool that is written, and `initial_state` another that sequences may start from.
#[pyfunction]
#[pyo3(signature = (
    *, q, k, v, g = None, beta = None, scale = None, normalize_qk = false, value_major = false,
    states = None, initial_state = None, **slots
))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn delta_rule<'py>(
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    g: Option<&Object<'py>>,
    beta: Option<&Object<'py>>,
    scale: Option<&Object<'py>>,
    normalize_qk: bool,
    value_major: bool,
    states: Option<&Object<'py>>,
    initial_state: Option<&Object<'py>>,
    slots: Option<&Bound<'py, PyDict>>,
) -> Result<Object<'py>> {
    let py = q.py();
    let q = Array::read("q", q, Wanted::AsItIs)?;
    let k = Array::read("k", k, Wanted::AsItIs)?.on(q.device)?;
    let v = Array::read("v", v, Wanted::AsItIs)?.on(q.device)?;
    let (token_axes, [k_heads, k_dim]) = split_axes(&q, ["k_heads", "k_dim"])?;
    let (_, [v_heads, v_dim]) = split_axes(&v, ["v_heads", "v_dim"])?;
    let g = optional("g", g, Wanted::Float32, &q)?;
    let beta = optional("beta", beta, Wanted::Float32, &q)?;
    let initial = optional("initial_state", initial_state, Wanted::Float32, &q)?;
    let mut states = pool(states, &q, [&q, &k, &v].into_iter().chain(&g).chain(&beta), &initial)?;
    let spec = DeltaSpec {
        gate: match &g {
            None => Gate::None,
            Some(g) if g.shape.get(q.shape.len() - 1).is_some_and(|&n| n > 1) => Gate::Channel,
            Some(_) => Gate::Head,
        },
        beta: beta.is_some(),
        normalize_qk,
        state_order: if value_major { StateOrder::ValueMajor } else { StateOrder::KeyMajor },
        ..DeltaSpec::new(k_heads, v_heads, k_dim, v_dim, q.dtype()?)
    };
    let batch = Slots::read(slots)?.batch(token_axes)?;
    let object = new_out(py, &v, batch.shape().tokens < token_axes.iter().product())?;
    let mut out = Array::result(&object)?;

    let inputs = DeltaInputs {
        g: g.as_ref().map(|g| g.tensor(false)).transpose()?,
        beta: beta.as_ref().map(|beta| beta.tensor(false)).transpose()?,
        initial: initial.as_ref().map(|initial| initial.tensor(false)).transpose()?,
        scale: scale.map(|scale| field("scale", scale)).transpose()?,
        ..DeltaInputs::new(q.tensor(false)?, k.tensor(false)?, v.tensor(false)?)
    };
    // SAFETY: `out` is new, and `states` has been checked against all the others.
    let (out, states) = unsafe {
        (out.tensor_mut(false)?, states.as_mut().map(|x| x.tensor_mut(false)).transpose()?)
    };
    let place = Place::of(py, &q)?;
    py.detach(|| place.with_state_plan(spec, &batch, |plan| plan.run(inputs, out, states)))?;
    Ok(object)
}

#[pyfunction]
#[pyo3(signature = (
    *, x, weight, bias = None, silu = false, channel_major = false, states = None,
    initial_state = None, **slots
))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn causal_conv<'py>(
    x: &Object<'py>,
    weight: &Object<'py>,
    bias: Option<&Object<'py>>,
    silu: bool,
    channel_major: bool,
    states: Option<&Object<'py>>,
    initial_state: Option<&Object<'py>>,
    slots: Option<&Bound<'py, PyDict>>,
) -> Result<Object<'py>> {
    let py = x.py();
    let x = Array::read("x", x, Wanted::AsItIs)?;
    let (token_axes, [channels]) = split_axes(&x, ["channels"])?;
    let weight = Array::read("weight", weight, Wanted::AsItIs)?.on(x.device)?;
    weight.check_axes(&["channels", "width"])?;
    let bias = optional("bias", bias, Wanted::AsItIs, &x)?;
    let mut initial = optional("initial_state", initial_state, Wanted::AsItIs, &x)?;
    let mut states = pool(states, &x, [&x, &weight].into_iter().chain(&bias), &initial)?;
    for pool in initial.iter_mut().chain(&mut states).filter(|_| channel_major) {
        pool.check_axes(&["slots", "channels", "width - 1"])?;
        pool.shape.swap(1, 2);
        pool.strides.swap(1, 2);
    }
    let usual = ConvSpec::new(channels, weight.shape[1], x.dtype()?);
    let spec = ConvSpec { bias: bias.is_some(), silu, ..usual };
    let batch = Slots::read(slots)?.batch(token_axes)?;
    let object = new_out(py, &x, batch.shape().tokens < token_axes.iter().product())?;
    let mut out = Array::result(&object)?;

    let inputs = ConvInputs {
        bias: bias.as_ref().map(|bias| bias.tensor(false)).transpose()?,
        initial: initial.as_ref().map(|initial| initial.tensor(false)).transpose()?,
        ..ConvInputs::new(x.tensor(false)?, weight.tensor(false)?)
    };
    // SAFETY: `out` is new, and `states` has been checked against all the others.
    let (out, states) = unsafe {
        (out.tensor_mut(false)?, states.as_mut().map(|x| x.tensor_mut(false)).transpose()?)
    };
    let place = Place::of(py, &x)?;
    py.detach(|| place.with_state_plan(spec, &batch, |plan| plan.run(inputs, out, states)))?;
    Ok(object)
}

/// The rows, of which there may be no axis, and their tokens; and the sizes of the `last` axes.
fn split_axes<const N: usize>(array: &Array, last: [&str; N]) -> Result<([usize; 2], [usize; N])> {
    let shape = &array.shape;
    let has_rows = shape.len() > N + 1;
    array.check_axes(&[&["batch", "tokens"][usize::from(!has_rows)..], &last].concat())?;
    let token_axes = if has_rows { [shape[0], shape[1]] } else { [1, shape[0]] };
    Ok((token_axes, std::array::from_fn(|axis| shape[shape.len() - N + axis])))
}

fn optional(
    name: &'static str,
    object: Option<&Object<'_>>,
    wanted: Wanted,
    first: &Array,
) -> Result<Option<Array>> {
    object.map(|object| Array::read(name, object, wanted)?.on(first.device)).transpose()
}

/// The pool that is written, if there is one.
fn pool<'a>(
    object: Option<&Object<'_>>,
    first: &Array,
    inputs: impl Iterator<Item = &'a Array>,
    initial: &'a Option<Array>,
) -> Result<Option<Array>> {
    let Some(object) = object else { return Ok(None) };
    let states = Array::write("states", object)?.on(first.device)?;
    states.check_apart(inputs.chain(initial))?;
    Ok(Some(states))
}

/// Kernels leave the tokens after the last sequence alone, and those give zeros.
fn new_out<'py>(py: Python<'py>, like: &Array, has_padding: bool) -> Result<Object<'py>> {
    let out = like.new_empty(py, &like.shape)?;
    if has_padding {
        out.set_item(py.Ellipsis(), 0)?;
    }
    Ok(out)
}
