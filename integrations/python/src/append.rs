//! Writing new keys and values to a paged cache.

use heedful::{
    AppendPlan, AppendTensors, Attention, KvFormat, Spec,
    dynamic::{AnyDevice, AnyMemory, DeviceName},
};
use pyo3::prelude::*;

use crate::{
    array::{Array, HOST, Wanted},
    call::{Object, cache_axes, check_bytes_are_named, field, store_as},
    error::{Result, require},
    indices,
    place::Place,
};

/// What is appended for K, or for V: the new tokens, the cache, and its scale, format and scales.
type Given<'py> = [Object<'py>; 5];
const K_NAMES: [&str; 5] = ["k", "k_cache", "k_scale", "k_format", "k_scales"];
const V_NAMES: [&str; 5] = ["v", "v_cache", "v_scale", "v_format", "v_scales"];

struct Side {
    new: Array,
    cache: Array,
    scale: Option<f32>,
    format: KvFormat,
    /// Shared by many tokens.
    given_scales: Option<Array>,
    /// One for each token, which the append computes.
    computed_scales: Option<Array>,
}

#[pyfunction]
pub fn append(
    k: Given<'_>,
    v: Given<'_>,
    slot_mapping: &Object<'_>,
    heads_first: bool,
    padding_page: Option<usize>,
) -> Result<()> {
    let py = slot_mapping.py();
    let mut k = Side::read(K_NAMES, &k, heads_first, None)?;
    let mut v = Side::read(V_NAMES, &v, heads_first, Some(k.new.device))?;
    let written = || k.written().chain(v.written());
    for (index, array) in written().enumerate() {
        array.check_apart(written().take(index).chain(k.only_read()).chain(v.only_read()))?;
    }
    let (spec, tokens, pages) = (spec(&k, &v, heads_first)?, k.tokens(), k.cache.shape[0]);
    let slots = indices::len("slot_mapping", slot_mapping)?;
    require!(slots == tokens, "there are {tokens} new tokens, but slot_mapping has {slots}");

    let (place, device) = (Place::of(py, &k.new)?, k.new.device);
    let mut on_gpu = None;
    if device != HOST && indices::is_array(slot_mapping)? {
        let mapping = Array::read("slot_mapping", slot_mapping, Wanted::AsItIs)?;
        on_gpu = (mapping.device != HOST).then(|| mapping.on(device)).transpose()?;
    }
    let slots = match on_gpu {
        Some(_) => Vec::new(),
        None => indices::vector("slot_mapping", slot_mapping, tokens, "k")?,
    };
    let mut write = |plan: &AppendPlan<AnyDevice>| {
        // SAFETY: every array that is written has been checked against all the others.
        Ok(unsafe { plan.write(k.tensors(heads_first)?, v.tensors(heads_first)?) }?)
    };
    py.detach(|| {
        place.enter(|runtime, queue| {
            match (queue, &on_gpu) {
                (Some(queue), Some(mapping)) => {
                    return write(queue.plan_append(spec, mapping, pages, padding_page)?);
                }
                (Some(queue), None) => {
                    queue.check_uncaptured("slot_mapping is on the CPU: give a CUDA tensor")?;
                }
                (None, _) => {}
            }
            let attention = Attention::new(runtime, spec)?;
            write(&match padding_page {
                Some(page) => attention.plan_append_with_padding(&slots, page)?,
                None => attention.plan_append(&slots)?,
            })
        })
    })
}

fn spec(k: &Side, v: &Side, heads_first: bool) -> Result<Spec> {
    let (k_shape, v_shape) = (&k.cache.shape, &v.cache.shape);
    require!(
        k_shape[0] == v_shape[0],
        "k_cache has shape {k_shape:?} and v_cache {v_shape:?}, but both must have the same number \
         of pages"
    );
    let [kv_heads, head_dim] = k.heads_and_dim();
    Ok(Spec {
        v_head_dim: v.heads_and_dim()[1],
        k_dtype: k.cache.dtype()?,
        v_dtype: v.cache.dtype()?,
        k_format: k.format,
        v_format: v.format,
        page_size: Some(k.cache.pages(heads_first)[1]),
        ..Spec::new(kv_heads, kv_heads, head_dim, k.new.dtype()?)
    })
}

impl Side {
    fn read(
        names: [&'static str; 5],
        [new, cache, scale, format, scales]: &Given<'_>,
        heads_first: bool,
        device: Option<DeviceName>,
    ) -> Result<Self> {
        let new = Array::read(names[0], new, Wanted::AsItIs)?;
        if new.shape.len() != 4 {
            new.check_axes(&["tokens", "kv_heads", "dim"])?;
        }
        let (device, axes) = (device.unwrap_or(new.device), cache_axes(heads_first));
        let mut cache = Array::write(names[1], cache)?.on(device)?;
        cache.check_axes(axes)?;
        let mut blocks = None;
        if !format.is_none() {
            store_as(&mut cache, &mut blocks, names[3], format)?;
        }
        check_bytes_are_named(&cache, blocks)?;

        let (mut given_scales, mut computed_scales, mut scaled) = (None, None, None);
        if !scales.is_none() {
            let array = Array::read(names[4], scales, Wanted::Float32)?.on(device)?;
            array.check_axes(&[axes[0], axes[1], axes[2], "groups"])?;
            scaled = Some(KvFormat::Scaled { groups: array.shape[3] });
            if array.pages(heads_first) == cache.pages(heads_first) {
                computed_scales = Some(Array::write(names[4], scales)?);
            } else {
                given_scales = Some(array);
            }
        }
        let (scale, format) = (field(names[2], scale)?, blocks.or(scaled).unwrap_or_default());
        Ok(Self { new: new.on(device)?, cache, scale, format, given_scales, computed_scales })
    }

    fn tokens(&self) -> usize {
        self.new.shape.iter().rev().skip(2).fold(1, |tokens, &len| len.saturating_mul(tokens))
    }

    fn heads_and_dim(&self) -> [usize; 2] {
        self.new.shape.last_chunk().copied().unwrap_or_default()
    }

    fn only_read(&self) -> impl Iterator<Item = &Array> {
        [&self.new].into_iter().chain(&self.given_scales)
    }

    fn written(&self) -> impl Iterator<Item = &Array> {
        [&self.cache].into_iter().chain(&self.computed_scales)
    }

    /// # Safety
    ///
    /// What it writes must be apart from every other array in use.
    unsafe fn tensors(&mut self, heads_first: bool) -> Result<AppendTensors<'_, AnyMemory>> {
        // SAFETY: the caller's promise.
        let cache = unsafe { self.cache.tensor_mut(heads_first) }?;
        let mut tensors = AppendTensors::new(self.new.tensor(false)?, cache);
        if let Some(scale) = self.scale {
            tensors = tensors.scale(scale);
        }
        Ok(match (&self.given_scales, &mut self.computed_scales) {
            (Some(scales), _) => tensors.given_scales(scales.tensor(heads_first)?),
            // SAFETY: the caller's promise.
            (_, Some(scales)) => tensors.scales(unsafe { scales.tensor_mut(heads_first) }?),
            (None, None) => tensors,
        })
    }
}
