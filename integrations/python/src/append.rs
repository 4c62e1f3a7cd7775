//! Writing new keys and values to a paged cache.

use heedful::{AppendPlan, AppendTensors, Attention, Backend, KvFormat, Runtime, Spec};
use pyo3::{prelude::*, pybacked::PyBackedStr};

use crate::{
    array::{ArrayMemory, Foreign, Format, Input, Location, Output, last_axes, tokens_first},
    error::{Result, require},
    indices,
    place::{Device, Place},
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
    place: Place<'_>,
    sides: [Written<'_>; 2],
    slot_mapping: &Bound<'_, PyAny>,
    slots_on_gpu: bool,
    heads_first: bool,
    padding_page: Option<usize>,
) -> Result<()> {
    let (slot_axis, on) = (if heads_first { 2 } else { 1 }, place.location());
    let mut k = Side::borrow(["k", "k_cache", "k_format", "k_scales"], &sides[0], slot_axis, on)?;
    let mut v = Side::borrow(["v", "v_cache", "v_format", "v_scales"], &sides[1], slot_axis, on)?;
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

    let mut spec = Spec::new(kv_heads, kv_heads, head_dim, k.new.dtype()).paged(k_shape[slot_axis]);
    spec.v_head_dim = last_axes("v", &v.new.foreign().shape)?[2];
    (spec.k_dtype, spec.v_dtype) = (k.cache.dtype(), v.cache.dtype());
    (spec.k_format, spec.v_format) = (k.format, v.format);

    let pages = k_shape[0];

    if let (Device::Gpu(stream), true) = (place.device(), slots_on_gpu) {
        let mapping = Foreign::borrow("slot_mapping", slot_mapping, on)?;
        return py.detach(|| {
            let mut gpu = stream.enter()?;
            let plan = gpu.plan_append(spec, &mapping, pages, padding_page)?;
            // SAFETY: every output has been checked against every input.
            unsafe { write(plan, &mut k, &mut v, heads_first) }
        });
    }
    let (slots, device) =
        (indices::vector("slot_mapping", slot_mapping, tokens, "k")?, place.device());
    // SAFETY: as above.
    py.detach(|| unsafe {
        match device {
            Device::Cpu(runtime) => write(
                &plan(runtime.cpu(), spec, &slots, padding_page)?,
                &mut k,
                &mut v,
                heads_first,
            ),
            Device::Gpu(stream) => {
                let gpu = stream.enter()?;
                gpu.check_uncaptured("slot_mapping is on the CPU: give a CUDA tensor")?;
                write(&plan(&gpu.runtime, spec, &slots, padding_page)?, &mut k, &mut v, heads_first)
            }
        }
    })
}

fn plan<D: Backend>(
    runtime: &Runtime<D>,
    spec: Spec,
    slots: &[i64],
    padding_page: Option<usize>,
) -> Result<AppendPlan<D>> {
    let attention = Attention::new(runtime, spec)?;
    Ok(match padding_page {
        Some(page) => attention.plan_append_with_padding(slots, page)?,
        None => attention.plan_append(slots)?,
    })
}

/// # Safety
///
/// Each side's outputs must be apart from the inputs of both.
unsafe fn write<D: Backend<Memory: ArrayMemory>>(
    plan: &AppendPlan<D>,
    k: &mut Side,
    v: &mut Side,
    heads_first: bool,
) -> Result<()> {
    // SAFETY: the caller's promise. The two sides may interleave with each other, as the halves of
    // one array do, so only one has tensors at a time.
    unsafe {
        plan.check(None, v.tensors(heads_first)?)?;
        plan.write(k.tensors(heads_first)?, None)?;
        plan.write(None, v.tensors(heads_first)?)?;
    }
    Ok(())
}

impl Side {
    fn borrow(
        names: [&'static str; 4],
        given: &Written<'_>,
        slot_axis: usize,
        on: Location,
    ) -> Result<Self> {
        let [new_name, cache_name, format_name, scales_name] = names;
        let format = Format::parse(format_name, given.format.as_deref())?;
        let cache = Output::borrow(cache_name, &given.cache, on)?.stored_as(format)?;
        let slots = slot_shape(cache.foreign(), slot_axis)?;
        let (mut scales, mut scaled) = (None, None);
        if let Some(object) = &given.scales {
            let input = Input::borrow(scales_name, object, on)?;
            let is_per_token = slot_shape(input.foreign(), slot_axis)? == slots;
            scaled = Some(KvFormat::Scaled { groups: input.foreign().shape[3] });
            scales = Some(if is_per_token {
                let output = Output::borrow(scales_name, object, on)?;
                output.check_apart([cache.foreign()])?;
                Scales::Computed(output)
            } else {
                Scales::Given(input)
            });
        }
        let (new, format) = (Input::borrow(new_name, &given.new, on)?, format.blocks().or(scaled));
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
    unsafe fn tensors<M: ArrayMemory + ?Sized>(
        &mut self,
        heads_first: bool,
    ) -> Result<AppendTensors<'_, M>> {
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
