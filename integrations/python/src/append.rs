//! Writing new keys and values to a paged cache.

use heedful::{AppendTensors, Attention, KvFormat, Spec};
use pyo3::{prelude::*, pybacked::PyBackedStr};

use crate::{
    array::{Foreign, Format, Input, Output, last_axes, tokens_first},
    error::{Result, require},
    indices,
    runtime::Runtime,
};

/// Python's `heedful._call.Written`: what is appended for K, or for V.
#[derive(FromPyObject)]
pub struct Written<'py> {
    new: Bound<'py, PyAny>,
    cache: Bound<'py, PyAny>,
    scale: f32,
    format: Option<PyBackedStr>,
    scales: Option<Bound<'py, PyAny>>,
}

struct Side {
    new: Input,
    cache: Output,
    scale: f32,
    format: KvFormat,
    scales: Option<Scales>,
}

enum Scales {
    /// Shared by many tokens.
    Given(Input),
    /// One for each token, which the append computes.
    Computed(Output),
}

#[pyfunction]
pub fn append(
    py: Python<'_>,
    runtime: &Runtime,
    sides: [Written<'_>; 2],
    slot_mapping: &Bound<'_, PyAny>,
    heads_first: bool,
    padding_page: Option<usize>,
) -> Result<()> {
    let slot_axis = if heads_first { 2 } else { 1 };
    let mut k = Side::borrow(["k", "k_cache", "k_format", "k_scales"], &sides[0], slot_axis)?;
    let mut v = Side::borrow(["v", "v_cache", "v_format", "v_scales"], &sides[1], slot_axis)?;
    for output in k.outputs().chain(v.outputs()) {
        output.check_apart(k.inputs().chain(v.inputs()))?;
    }
    let (k_shape, v_shape) = (&k.cache.foreign().shape, &v.cache.foreign().shape);
    require!(
        k_shape[0] == v_shape[0],
        "k_cache has shape {k_shape:?} and v_cache {v_shape:?}, but both must have the same number \
         of pages"
    );

    let new_shape = &k.new.foreign().shape;
    let [_, kv_heads, head_dim] = last_axes("k", new_shape)?;
    let tokens = new_shape[..new_shape.len() - 2].iter().fold(1, |n, &size| size.saturating_mul(n));
    let slots = indices::len("slot_mapping", slot_mapping)?;
    require!(slots == tokens, "there are {tokens} new tokens, but slot_mapping has {slots}");
    let slots = indices::vector("slot_mapping", slot_mapping, tokens, "k")?;

    let mut spec = Spec::new(kv_heads, kv_heads, head_dim, k.new.dtype()).paged(k_shape[slot_axis]);
    spec.v_head_dim = last_axes("v", &v.new.foreign().shape)?[2];
    (spec.k_dtype, spec.v_dtype) = (k.cache.dtype(), v.cache.dtype());
    (spec.k_format, spec.v_format) = (k.format, v.format);

    py.detach(|| {
        let attention = Attention::new(runtime.cpu(), spec)?;
        let plan = match padding_page {
            Some(page) => attention.plan_append_with_padding(&slots, page)?,
            None => attention.plan_append(&slots)?,
        };
        // SAFETY: every output is apart from every input. The two sides may interleave with each
        // other, as the halves of one array do, so only one has tensors at a time.
        unsafe {
            plan.check(None, v.tensors(heads_first)?)?;
            plan.write(k.tensors(heads_first)?, None)?;
            plan.write(None, v.tensors(heads_first)?)?;
        }
        Ok(())
    })
}

impl Side {
    fn borrow(names: [&'static str; 4], given: &Written<'_>, slot_axis: usize) -> Result<Self> {
        let [new_name, cache_name, format_name, scales_name] = names;
        let format = Format::parse(format_name, given.format.as_deref())?;
        let cache = Output::borrow(cache_name, &given.cache)?.stored_as(format)?;
        let slots = slot_shape(cache.foreign(), slot_axis)?;
        let (mut scales, mut scaled) = (None, None);
        if let Some(object) = &given.scales {
            let input = Input::borrow(scales_name, object)?;
            let is_per_token = slot_shape(input.foreign(), slot_axis)? == slots;
            scaled = Some(KvFormat::Scaled { groups: input.foreign().shape[3] });
            scales = Some(if is_per_token {
                let output = Output::borrow(scales_name, object)?;
                output.check_apart([cache.foreign()])?;
                Scales::Computed(output)
            } else {
                Scales::Given(input)
            });
        }
        let (new, format) = (Input::borrow(new_name, &given.new)?, format.blocks().or(scaled));
        Ok(Self { new, cache, scale: given.scale, format: format.unwrap_or_default(), scales })
    }

    fn inputs(&self) -> impl Iterator<Item = &Foreign> {
        let given =
            if let Some(Scales::Given(scales)) = &self.scales { Some(scales) } else { None };
        [&self.new].into_iter().chain(given).map(Input::foreign)
    }

    fn outputs(&self) -> impl Iterator<Item = &Output> {
        let computed =
            if let Some(Scales::Computed(all)) = &self.scales { Some(all) } else { None };
        [&self.cache].into_iter().chain(computed)
    }

    /// # Safety
    ///
    /// Its outputs must be apart from its inputs, and from any other tensor that is in use.
    unsafe fn tensors(&mut self, heads_first: bool) -> Result<AppendTensors<'_>> {
        // SAFETY: the caller rules out overlap with others, and `borrow` that with the scales.
        let cache = tokens_first(unsafe { self.cache.tensor() }?, heads_first)?;
        let tensors = AppendTensors::new(self.new.tensor()?, cache).scale(self.scale);
        Ok(match &mut self.scales {
            None => tensors,
            Some(Scales::Given(scales)) => {
                tensors.given_scales(tokens_first(scales.tensor()?, heads_first)?)
            }
            Some(Scales::Computed(scales)) => {
                // SAFETY: as for the cache.
                tensors.scales(tokens_first(unsafe { scales.tensor() }?, heads_first)?)
            }
        })
    }
}

/// The pages of a cache or of its scales, and the slots in each.
fn slot_shape(Foreign { name, shape, .. }: &Foreign, slot_axis: usize) -> Result<[usize; 2]> {
    require!(shape.len() == 4, "{name} has shape {shape:?}, but must have four axes");
    Ok([shape[0], shape[slot_axis]])
}
