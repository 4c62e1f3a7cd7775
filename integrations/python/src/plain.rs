//! The usual call of the drop-in, with nothing in its way.
//!
//! A decode of a few dozen keys takes less time than the general path's checks in Python do.

use std::sync::{Arc, Mutex, PoisonError};

use heedful::Inputs;
use pyo3::prelude::*;

use crate::{
    array::{Input, Location::Host, Results},
    error::Result,
    runtime::Runtime,
    step::Step,
};

/// A step's first layer makes it, and the others find it here. The latest is last.
static RECENT: Mutex<Vec<(Key, Arc<Step>)>> = Mutex::new(Vec::new());
const MOST_RECENT: usize = 16;

/// Rows, tokens and keys; and whether it is causal.
type Key = ([usize; 3], bool);

/// Attends over `[batch, heads, tokens, dim]` arrays that need no broadcasting, with no mask.
///
/// It returns false, having written nothing, for any other call and for any that is refused: the
/// general path then serves it, or names its fault.
#[pyfunction]
pub fn attend_plain(
    runtime: &Runtime,
    arrays: [Bound<'_, PyAny>; 4],
    causal: bool,
    scale: Option<f32>,
    enable_gqa: bool,
) -> bool {
    let [q, k, v, out] = &arrays;
    let attend = || -> Result<bool> {
        let py = q.py();
        let qkv = [
            Input::borrow("q", q, Host)?,
            Input::borrow("k", k, Host)?,
            Input::borrow("v", v, Host)?,
        ];
        let [q, k, v] = &qkv;
        let (&[rows, q_heads, tokens, _], &[kv_rows, kv_heads, keys, _]) =
            (&q.foreign().shape[..], &k.foreign().shape[..])
        else {
            return Ok(false);
        };
        let is_plain = rows == kv_rows
            && (enable_gqa || q_heads == kv_heads)
            && k.foreign().shape == v.foreign().shape
            && q.dtype() == k.dtype()
            && q.dtype() == v.dtype();
        if !is_plain {
            return Ok(false);
        }
        let [q, k, v] =
            [q, k, v].map(|input| -> Result<_> { Ok(input.tensor()?.transpose(1, 2)?) });
        let inputs = Inputs::new(q?, k?, v?);
        let inputs = scale.map_or(inputs, |scale| inputs.scale(scale));
        let (spec, step) = (inputs.spec()?, step(([rows, tokens, keys], causal))?);
        let mut results = Results::borrow(out, None, Host)?;
        // SAFETY: Q, K and V are the only other arrays in use.
        let outputs = unsafe { results.outputs(qkv.iter(), true) }?;
        py.detach(|| runtime.with_plan(&step, spec, |plan| plan.run(inputs, outputs)))?;
        Ok(true)
    };
    attend().unwrap_or(false)
}

/// The lock is only ever held with the GIL, so a fork never finds it taken.
fn step(key: Key) -> Result<Arc<Step>> {
    let mut recent = RECENT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, step)) = recent.iter().rfind(|(kept, _)| *kept == key) {
        return Ok(Arc::clone(step));
    }
    let step = Arc::new(Step::in_rows(key.0, key.1.then_some(0), None)?);
    if recent.len() == MOST_RECENT {
        recent.remove(0);
    }
    recent.push((key, Arc::clone(&step)));
    Ok(step)
}
