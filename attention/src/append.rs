//! Writing new keys and values to a paged cache, by slot mapping.

use std::fmt;

use heedful_hal::{View, ViewMut};
use heedful_kernels::{AppendArgs, Compiled, Kernels, Operation, Slot};

use crate::{
    Backend, Bucket, Error, Result, Runtime, Spec, Tensor, TensorMut,
    error::ensure,
    inputs::{cache_axes, check_divisor},
    limits::MAX_PAGES,
    tensor::{
        Axis::{Any, Exactly},
        Form,
    },
};

const SKIPPED: Slot = Slot { page: -1, offset: 0 };

/// One step's slot mapping, checked and on the device. It serves every layer.
///
/// Token `i` goes to index `slot_mapping[i] % page_size` of page `slot_mapping[i] / page_size`.
/// A token with a negative slot is skipped, and nothing else in the cache is touched.
pub struct AppendPlan<D: Backend> {
    runtime: Runtime<D>,
    spec: Spec,
    page_size: usize,
    capacity: usize,
    keys: Vec<Compiled<D>>,
    values: Vec<Compiled<D>>,
    slots: D::Buffer,
    /// `None` while `slots` holds no whole mapping.
    mapping: Option<Mapping>,
}

#[derive(Debug, Clone, Copy)]
struct Mapping {
    tokens: usize,
    /// The highest slot, and the token that has it.
    highest: Option<(i64, usize)>,
}

impl<D: Backend> AppendPlan<D> {
    pub(crate) fn new(runtime: &Runtime<D>, spec: Spec, capacity: usize) -> Result<Self> {
        let page_size = crate::kv_cache::page_size(&spec)?;
        let bucket = Bucket::new(0, capacity, 0, 0);
        Ok(Self {
            keys: runtime.programs(Operation::AppendKeys, &spec, &bucket)?,
            values: runtime.programs(Operation::AppendValues, &spec, &bucket)?,
            slots: runtime.device().alloc(capacity * size_of::<Slot>())?,
            runtime: runtime.clone(),
            spec,
            page_size,
            capacity,
            mapping: None,
        })
    }

    /// The most tokens that [`refill`](Self::refill) takes.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Replaces the slot mapping, keeping device addresses as they are.
    pub fn refill(&mut self, slot_mapping: &[impl Copy + Into<i64>]) -> Result<()> {
        let (tokens, capacity, page_size) = (slot_mapping.len(), self.capacity, self.page_size);
        ensure!(
            tokens <= capacity,
            "slot_mapping has {tokens} tokens, but the plan holds {capacity}"
        );
        let numbered = slot_mapping.iter().map(|&slot| slot.into()).zip(0..);
        let mut written: Vec<(i64, usize)> = numbered.filter(|&(slot, _)| slot >= 0).collect();
        written.sort_unstable();

        let mut slots = vec![SKIPPED; capacity];
        let mut before = None;
        for &(slot, token) in &written {
            let (page, offset) = (slot / page_size as i64, slot % page_size as i64);
            ensure!(
                page < MAX_PAGES as i64,
                "slot_mapping[{token}] is {slot}, but a cache has at most {MAX_PAGES} pages of \
                 {page_size} slots"
            );
            if let Some((same, other)) = before.replace((slot, token)) {
                ensure!(
                    same != slot,
                    "slot_mapping[{other}] and slot_mapping[{token}] are both {slot}, but a slot \
                     holds one token"
                );
            }
            slots[token] = Slot { page: page as i32, offset: offset as i32 };
        }
        self.mapping = None;
        self.runtime.device().write(ViewMut::new(&mut self.slots), bytemuck::cast_slice(&slots))?;
        self.mapping = Some(Mapping { tokens, highest: written.last().copied() });
        Ok(())
    }

    /// Stores `k / scale`, rounded to the cache's type. The 8-bit floats saturate.
    ///
    /// `k` is `[tokens, kv_heads, head_dim]` in the spec's `dtype`, or padded rows of that, with
    /// one slot for each token. `cache` is `[pages, page_size, kv_heads, head_dim]`. Attend with
    /// the same `scale` in [`Inputs::kv_scales`](crate::Inputs::kv_scales).
    pub fn write_keys<'a>(
        &'a self,
        k: Tensor<'a, D::Memory>,
        cache: TensorMut<'a, D::Memory>,
        scale: f32,
    ) -> Result<()> {
        self.launch(self.checked_keys(k, cache, scale)?)
    }

    /// Like [`write_keys`](Self::write_keys), for V. Latent attention, whose V is a view of K's
    /// memory, has no use for it.
    pub fn write_values<'a>(
        &'a self,
        v: Tensor<'a, D::Memory>,
        cache: TensorMut<'a, D::Memory>,
        scale: f32,
    ) -> Result<()> {
        self.launch(self.checked_values(v, cache, scale)?)
    }

    /// Refuses what [`write_values`](Self::write_values) would, and writes nothing. Call it before
    /// [`write_keys`](Self::write_keys), and a bad V cannot leave a cache with K alone.
    pub fn check_values<'a>(
        &'a self,
        v: Tensor<'a, D::Memory>,
        cache: TensorMut<'a, D::Memory>,
        scale: f32,
    ) -> Result<()> {
        self.checked_values(v, cache, scale).map(drop)
    }

    pub(crate) fn checked_keys<'a>(
        &'a self,
        k: Tensor<'a, D::Memory>,
        cache: TensorMut<'a, D::Memory>,
        scale: f32,
    ) -> Result<CheckedAppend<'a, D>> {
        check_divisor("k_scale", scale)?;
        let forms = self.forms(["k", "k_cache", "head_dim"], self.spec.k_dtype, self.spec.head_dim);
        self.check(&self.keys, forms, k, cache, scale)
    }

    pub(crate) fn checked_values<'a>(
        &'a self,
        v: Tensor<'a, D::Memory>,
        cache: TensorMut<'a, D::Memory>,
        scale: f32,
    ) -> Result<CheckedAppend<'a, D>> {
        check_divisor("v_scale", scale)?;
        let names = ["v", "v_cache", "v_head_dim"];
        let forms = self.forms(names, self.spec.v_dtype, self.spec.v_head_dim);
        self.check(&self.values, forms, v, cache, scale)
    }

    fn forms(&self, names: [&'static str; 3], stored: crate::DType, dim: usize) -> [Form; 2] {
        let new_axes = [Any("rows"), Any("tokens"), Exactly("kv_heads", self.spec.kv_heads)];
        let dim = Exactly(names[2], dim);
        [
            Form::rows(names[0], self.spec.dtype, new_axes, dim),
            Form::rows(names[1], stored, cache_axes(&self.spec, self.page_size), dim),
        ]
    }

    fn check<'a>(
        &'a self,
        programs: &'a [Compiled<D>],
        [new_form, cache_form]: [Form; 2],
        new: Tensor<'a, D::Memory>,
        cache: TensorMut<'a, D::Memory>,
        scale: f32,
    ) -> Result<CheckedAppend<'a, D>> {
        let unfilled = || Error::Invalid("the plan's last refill failed: refill it again".into());
        let Mapping { tokens, highest } = self.mapping.ok_or_else(unfilled)?;
        let (new, cache) = (new.operand(new_form)?, cache.operand(cache_form)?);
        let given = new.shape[0].saturating_mul(new.shape[1]);
        ensure!(given == tokens, "there are {given} new tokens, but slot_mapping has {tokens}");
        if let Some((slot, token)) = highest {
            let held = cache.shape[0].saturating_mul(self.page_size);
            ensure!(
                (slot as u64) < held as u64,
                "slot_mapping[{token}] is {slot}, but the cache has {held} slots"
            );
        }
        let args = AppendArgs::new(new, cache, View::new(&*self.slots), scale);
        Ok(CheckedAppend { programs, args })
    }

    pub(crate) fn launch(&self, checked: CheckedAppend<'_, D>) -> Result<()> {
        // SAFETY: only `check` makes a `CheckedAppend`. It has matched both tensors to the spec
        // that the programs were compiled for, and to slots that `refill` found distinct.
        Ok(unsafe { D::Source::append(self.runtime.device(), checked.programs, checked.args) }?)
    }
}

/// An append that can no longer be refused, so that K and V can be written both or neither.
pub(crate) struct CheckedAppend<'a, D: Backend> {
    programs: &'a [Compiled<D>],
    args: AppendArgs<'a, D::Memory>,
}

impl<D: Backend> fmt::Debug for AppendPlan<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut plan = f.debug_struct("AppendPlan");
        plan.field("spec", &self.spec).field("capacity", &self.capacity).finish_non_exhaustive()
    }
}
