//! Writing new keys and values to a paged cache.

use heedful::{Attention, Spec};
use pyo3::prelude::*;

use crate::{
    array::{Input, Output, last_axes, tokens_first},
    error::{Result, require},
    indices,
    runtime::Runtime,
};

/// Each pair is for K, then for V.
#[pyfunction]
pub fn append(
    py: Python<'_>,
    runtime: &Runtime,
    new: [Bound<'_, PyAny>; 2],
    caches: [Bound<'_, PyAny>; 2],
    scales: [f32; 2],
    slot_mapping: &Bound<'_, PyAny>,
    heads_first: bool,
) -> Result<()> {
    let slots = indices::vector("slot_mapping", slot_mapping)?;
    let new = [Input::borrow("k", &new[0])?, Input::borrow("v", &new[1])?];
    let mut k_cache = Output::borrow("k_cache", &caches[0])?;
    let mut v_cache = Output::borrow("v_cache", &caches[1])?;
    k_cache.check_apart(new.iter().map(Input::foreign))?;
    v_cache.check_apart(new.iter().map(Input::foreign))?;

    let (k, v) = (new[0].tensor()?, new[1].tensor()?);
    let [_, kv_heads, head_dim] = last_axes("k", k.shape())?;
    let [.., v_head_dim] = last_axes("v", v.shape())?;
    let (k_shape, v_shape) = (&k_cache.foreign().shape, &v_cache.foreign().shape);
    require!(
        k_shape.len() == 4 && v_shape.len() == 4 && k_shape[0] == v_shape[0],
        "k_cache has shape {k_shape:?} and v_cache {v_shape:?}, but both must have four axes and \
         the same number of pages"
    );
    let page_size = k_shape[if heads_first { 2 } else { 1 }];
    let mut spec = Spec::new(kv_heads, kv_heads, head_dim, k.dtype()).with_v_head_dim(v_head_dim);
    (spec.k_dtype, spec.v_dtype) = (k_cache.dtype(), v_cache.dtype());

    py.detach(|| {
        let attention = Attention::new(&runtime.0, spec.paged(page_size))?;
        let plan = attention.plan_append(&slots)?;
        // SAFETY: both caches are apart from `k` and `v`. They may interleave with each other, as
        // the halves of one array do, so only one has a tensor at a time.
        unsafe {
            plan.check_values(v, tokens_first(v_cache.tensor()?, heads_first)?, scales[1])?;
            plan.write_keys(k, tokens_first(k_cache.tensor()?, heads_first)?, scales[0])?;
            plan.write_values(v, tokens_first(v_cache.tensor()?, heads_first)?, scales[1])?;
        }
        Ok(())
    })
}
