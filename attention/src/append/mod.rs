//! Writing new keys and values to a paged cache, by slot mapping.

mod tensors;

use std::sync::Arc;

use heedful_hal::{DeviceKind, View, ViewMut, reserve};
use heedful_kernels::{AppendArgs, Compiled, Kernels, Operation, Slot};

pub use tensors::AppendTensors;

use crate::{
    Backend, Result, Runtime, Spec, error::ensure, ledger::Slots, limits::MAX_PAGES,
    plan::unfilled, stored::Stored,
};

const SKIPPED: Slot = Slot { page: -1, offset: 0 };

/// One step's slot mapping, checked and on the device. It serves every layer.
///
/// Token `i` goes to index `slot_mapping[i] % page_size` of page `slot_mapping[i] / page_size`.
/// A token with a negative slot is skipped, and nothing else in the cache is touched.
///
/// ```
/// use heedful::{AppendTensors, Attention, DType, Runtime, Spec, Tensor, TensorMut};
///
/// let attention = Attention::new(&Runtime::cpu()?, Spec::new(1, 1, 2, DType::F32).paged(2))?;
/// let plan = attention.plan_append(&[3, -1])?;
///
/// let new = Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0], &[2, 1, 2])?;
/// let (mut k_cache, mut v_cache) = ([0.0; 8], [0.0; 8]);
/// plan.write(
///     AppendTensors::new(new, TensorMut::from_slice(&mut k_cache, &[2, 2, 1, 2])?),
///     AppendTensors::new(new, TensorMut::from_slice(&mut v_cache, &[2, 2, 1, 2])?),
/// )?;
/// assert_eq!(k_cache, [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 2.0]);
/// # Ok::<(), heedful::Error>(())
/// ```
pub struct AppendPlan<D: Backend> {
    runtime: Runtime<D>,
    spec: Spec,
    page_size: usize,
    capacity: usize,
    padding_page: Option<usize>,
    keys: Vec<Compiled<D>>,
    values: Vec<Compiled<D>>,
    slots: D::Buffer,
    /// `None` while `slots` holds no whole mapping.
    mapping: Option<Mapping>,
}

#[derive(Debug)]
struct Mapping {
    tokens: usize,
    /// `None` if the device fills them.
    written: Option<Slots>,
}

impl<D: Backend> AppendPlan<D> {
    pub(crate) fn new(
        runtime: &Runtime<D>,
        spec: Spec,
        capacity: usize,
        padding_page: Option<usize>,
    ) -> Result<Self> {
        let page_size = crate::limits::page_size(&spec)?;
        let programs = |side| runtime.compiled(runtime.keys_for_tokens(side, &spec, capacity)?);
        Ok(Self {
            keys: programs(Operation::AppendKeys)?,
            values: programs(Operation::AppendValues)?,
            slots: crate::tensor::alloc(runtime.device(), capacity * size_of::<Slot>())?,
            runtime: runtime.clone(),
            spec,
            page_size,
            capacity,
            padding_page,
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
        self.check_fits(tokens)?;
        let numbered = slot_mapping.iter().map(|&slot| slot.into()).zip(0..);
        let is_padding = |slot: i64| self.padding_page == Some(slot as usize / page_size);
        let (mut written, mut slots) = (Vec::<(i64, usize)>::new(), Vec::new());
        reserve(&mut written, tokens)?;
        reserve(&mut slots, capacity)?;
        written.extend(numbered.filter(|&(slot, _)| slot >= 0 && !is_padding(slot)));
        written.sort_unstable();

        slots.resize(capacity, SKIPPED);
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
                     holds one token. If page {page} is for padding, name it as the padding_page"
                );
            }
            slots[token] = Slot { page: page as i32, offset: offset as i32 };
        }
        self.mapping = None;
        self.runtime.device().write(ViewMut::new(&mut self.slots), bytemuck::cast_slice(&slots))?;
        self.mapping = Some(Mapping { tokens, written: Some(Arc::new(written)) });
        Ok(())
    }

    /// Hands out the plan's slots, so that the device can fill them and the host need not wait to
    /// read a slot mapping. They then stand for `tokens` tokens, in place of the last refill's.
    ///
    /// # Errors
    ///
    /// If `tokens` is over the plan's [`capacity`](Self::capacity).
    ///
    /// # Safety
    ///
    /// Before each later [`write`](Self::write), the view must hold `capacity` [`Slot`]s. Each is
    /// skipped or lies inside the caches of that write, and no two that are kept are the same.
    pub unsafe fn slots_mut(&mut self, tokens: usize) -> Result<ViewMut<'_, D::Memory>> {
        self.check_fits(tokens)?;
        self.mapping = Some(Mapping { tokens, written: None });
        Ok(ViewMut::new(&mut self.slots))
    }

    pub(crate) fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The slots that a write fills, if the host knows all that this plan writes. A GPU may replay
    /// a write from a graph, with other slots.
    pub(crate) fn written(&self) -> Option<&Slots> {
        let is_cpu = self.runtime.device().info().kind == DeviceKind::Cpu;
        self.mapping.as_ref()?.written.as_ref().filter(|_| is_cpu)
    }

    fn check_fits(&self, tokens: usize) -> Result<()> {
        let capacity = self.capacity;
        ensure!(
            tokens <= capacity,
            "slot_mapping has {tokens} tokens, but the plan holds {capacity}"
        );
        Ok(())
    }

    /// Stores new keys and new values in the spec's formats, or neither if either is refused.
    ///
    /// Either may be `None`. Latent attention, whose V is a view of K's memory, has only keys.
    ///
    /// # Errors
    ///
    /// If a tensor does not fit the spec or the slot mapping, or scales are given without
    /// [`KvFormat::Scaled`](crate::KvFormat::Scaled) or missing with it.
    pub fn write<'a>(
        &'a self,
        keys: impl Into<Option<AppendTensors<'a, D::Memory>>>,
        values: impl Into<Option<AppendTensors<'a, D::Memory>>>,
    ) -> Result<()> {
        let [k_stored, v_stored] = Stored::of(&self.spec);
        let keys = keys.into().map(|keys| self.checked(k_stored, keys)).transpose()?;
        let values = values.into().map(|values| self.checked(v_stored, values)).transpose()?;
        for (programs, args) in [(&self.keys, keys), (&self.values, values)] {
            let Some(args) = args else { continue };
            // SAFETY: `checked` has matched the tensors to the spec that the programs were compiled
            // for, and to slots that `refill` found distinct.
            unsafe { D::Source::append(self.runtime.device(), programs, args) }?;
        }
        Ok(())
    }

    fn checked<'a>(
        &'a self,
        stored: Stored,
        tensors: AppendTensors<'a, D::Memory>,
    ) -> Result<AppendArgs<'a, D::Memory>> {
        let &Mapping { tokens, ref written } = self.mapping.as_ref().ok_or_else(unfilled)?;
        let args = tensors.check((&self.spec, self.page_size), stored, View::new(&*self.slots))?;
        let given = args.new.shape[0].saturating_mul(args.new.shape[1]);
        ensure!(given == tokens, "there are {given} new tokens, but slot_mapping has {tokens}");
        if let Some(&(slot, token)) = written.as_ref().and_then(|slots| slots.last()) {
            let held = args.cache.shape[0].saturating_mul(self.page_size);
            ensure!(
                (slot as u64) < held as u64,
                "slot_mapping[{token}] is {slot}, but the cache has {held} slots"
            );
        }
        Ok(args)
    }
}

debug_fields!([D: Backend] AppendPlan<D>: spec, capacity);
