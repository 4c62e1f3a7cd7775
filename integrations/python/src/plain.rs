//! The usual call of the drop-in, with nothing in its way.
//!
//! A decode of a few dozen keys takes less time than the general path's checks in Python do.

use std::sync::{Arc, Mutex, PoisonError};

use dlpark::python::consumer::exchange::ExchangeApi;
use heedful::{DType, Inputs};
use pyo3::prelude::*;

use crate::{array::Viewed, error::Result, runtime::Runtime, step::Step};

/// A step's first layer makes it, and the others find it here. The latest is last.
static RECENT: Mutex<Vec<(Key, Arc<Step>)>> = Mutex::new(Vec::new());
const MOST_RECENT: usize = 16;

/// Rows, tokens and keys; and whether it is causal.
type Key = ([usize; 3], bool);

/// Attends over `[batch, heads, tokens, dim]` arrays that need no broadcasting, except the mask's.
///
/// It returns false, having written nothing, for any other call and for any that is refused: the
/// general path then serves it, or names its fault.
#[pyfunction]
pub fn attend_plain(
    runtime: &Runtime,
    arrays: (Bound<'_, PyAny>, Bound<'_, PyAny>, Bound<'_, PyAny>, Bound<'_, PyAny>),
    attn_mask: Option<Bound<'_, PyAny>>,
    causal: bool,
    scale: Option<f32>,
    enable_gqa: bool,
) -> bool {
    let (q, k, v, out) = &arrays;
    let attend = || {
        let (py, api) = (q.py(), ExchangeApi::from_object(q.as_borrowed()).ok()??);
        let mut others = [k, v, out].into_iter().chain(&attn_mask);
        others.all(|x| x.get_type_ptr() == q.get_type_ptr()).then_some(())?;
        let (q, k, v) = (Viewed::of(&api, q)?, Viewed::of(&api, k)?, Viewed::of(&api, v)?);
        let ([rows, tokens, q_heads, _], [kv_rows, keys, kv_heads, _]) = (q.shape, k.shape);
        let is_plain = rows == kv_rows
            && (enable_gqa || q_heads == kv_heads)
            && q.rank >= 2
            && [k.rank, v.rank] == [q.rank; 2]
            && k.shape == v.shape
            && q.dtype == k.dtype
            && q.dtype == v.dtype;
        is_plain.then_some(())?;
        let inputs = Inputs::new(q.tensor()?, k.tensor()?, v.tensor()?);
        let mut inputs = scale.map_or(inputs, |scale| inputs.scale(scale));
        let mask =
            attn_mask.as_ref().map(|mask| Viewed::of(&api, mask).ok_or(())).transpose().ok()?;
        if let Some(mask) = &mask {
            (mask.rank <= q.rank && mask.shape[3] == keys).then_some(())?;
            let give = if mask.dtype == DType::Bool { Inputs::mask } else { Inputs::bias };
            inputs = give(inputs, mask.tensor()?);
        }
        let (spec, step) = (inputs.spec().ok()?, step(([rows, tokens, keys], causal)).ok()?);
        let mut out = Viewed::of(&api, out)?;
        // SAFETY: these are the only other arrays in use.
        let out = unsafe { out.tensor_mut([&q, &k, &v].into_iter().chain(&mask)) }?;
        py.detach(|| runtime.with_plan(&step, spec, |plan| plan.run(inputs, out))).ok()
    };
    attend().is_some()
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
