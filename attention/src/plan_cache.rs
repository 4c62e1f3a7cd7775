//! The last few plans, for callers who bring their whole batch to every layer.

use std::{
    any::Any,
    borrow::Borrow,
    collections::VecDeque,
    fmt,
    ops::{Deref, DerefMut},
    sync::Mutex,
};

use crate::{
    Attention, Backend, Batch, Error, Mask, Plan, Result, Runtime, Spec,
    linear::{StateBatch, StatePlan, StateSpec},
    runtime::lock,
};

/// Enough for the kinds of layer in a few models.
const MAX_PLANS: usize = 16;
/// Older plans are dropped while they hold more than this together. The newest always stays.
const MAX_BYTES: usize = 256 << 20;

/// A bounded cache in which a step's layers find the plan that the first one made.
///
/// It is for interfaces like FlashAttention's, which have no place to keep a plan. Threads may
/// share it, and never wait for each other's runs. A plan that a captured graph uses must outlive
/// the graph, so [take it out](CachedPlan::into_plan).
///
/// ```
/// use heedful::{Batch, DType, Inputs, Mask, PlanCache, Runtime, Spec, Tensor, TensorMut};
///
/// let plans = PlanCache::new(&Runtime::cpu()?);
/// let (x, mut out) = (Tensor::from_slice(&[1.0, 3.0], &[2, 1, 1])?, [0.0; 2]);
/// for _layer in 0..2 {
///     let inputs = Inputs::new(x, x, x);
///     let mut plan = plans.plan(inputs.spec()?, Mask::causal(), Batch::packed([2]))?;
///     plan.run(inputs, TensorMut::from_slice(&mut out, &[2, 1, 1])?)?;
/// }
/// assert_eq!(out[0], 1.0);
/// # Ok::<(), heedful::Error>(())
/// ```
pub struct PlanCache<D: Backend, K = Batch> {
    runtime: Runtime<D>,
    /// Newest first. A plan that is in use is not here.
    idle: Mutex<VecDeque<Entry<D, K>>>,
    /// The same for [`StatePlan`]s of any spec, which have no scratch to bound.
    idle_state_plans: Mutex<VecDeque<Box<dyn Any + Send>>>,
}

type Entry<D, K> = Box<(K, Plan<D>)>;

/// A [`Plan`] on loan from a [`PlanCache`], to which it returns when this is dropped.
pub struct CachedPlan<'a, D: Backend, K = Batch> {
    cache: &'a PlanCache<D, K>,
    /// `None` only while it is dropped.
    entry: Option<Entry<D, K>>,
    /// The plan's count of refills when it was lent. One more, and its key is no longer true.
    refills: u64,
}

impl<D: Backend> PlanCache<D> {
    /// The plan for this batch, made now if need be.
    ///
    /// # Errors
    ///
    /// As [`Attention::new`] and [`Attention::plan`].
    pub fn plan(
        &self,
        spec: Spec,
        mask: Mask,
        batch: impl Borrow<Batch>,
    ) -> Result<CachedPlan<'_, D>> {
        let batch = batch.borrow();
        let entry = match self.take(spec, mask, batch) {
            Some(entry) => entry,
            None => Box::new((batch.try_clone()?, self.make(spec, mask, batch)?)),
        };
        Ok(self.lend(entry))
    }
}

impl<D: Backend, K: PartialEq> PlanCache<D, K> {
    /// An empty cache.
    pub fn new(runtime: &Runtime<D>) -> Self {
        Self {
            runtime: runtime.clone(),
            idle: Mutex::default(),
            idle_state_plans: Mutex::default(),
        }
    }

    /// The device and its programs.
    pub fn runtime(&self) -> &Runtime<D> {
        &self.runtime
    }

    /// Like [`plan`](PlanCache::plan), for callers with a `key` that is cheaper than the batch and
    /// decides it. `batch` is called only if a plan has to be made.
    pub fn plan_by<E: From<Error>>(
        &self,
        spec: Spec,
        mask: Mask,
        key: K,
        batch: impl FnOnce() -> Result<Batch, E>,
    ) -> Result<CachedPlan<'_, D, K>, E> {
        let entry = match self.take(spec, mask, &key) {
            Some(entry) => entry,
            None => Box::new((key, self.make(spec, mask, &batch()?)?)),
        };
        Ok(self.lend(entry))
    }

    fn take(&self, spec: Spec, mask: Mask, key: &K) -> Option<Entry<D, K>> {
        let mut idle = lock(&self.idle);
        let index = idle.iter().position(|entry| entry.1.is_for(spec, mask) && entry.0 == *key)?;
        idle.remove(index)
    }

    /// A full cache refills the plan that it would have dropped, where that can hold the batch.
    fn make(&self, spec: Spec, mask: Mask, batch: &Batch) -> Result<Plan<D>> {
        let oldest = Some(lock(&self.idle)).filter(|idle| idle.len() == MAX_PLANS);
        let oldest = oldest.and_then(|mut idle| idle.pop_back()).map(|entry| entry.1);
        let fits = |plan: &Plan<D>| plan.is_for(spec, mask) && plan.bucket().covers(&batch.shape());
        match oldest.filter(fits) {
            Some(mut plan) => plan.refill(batch).map(|()| plan),
            None => Attention::new(&self.runtime, spec)?.plan(batch, mask),
        }
    }

    fn lend(&self, entry: Entry<D, K>) -> CachedPlan<'_, D, K> {
        CachedPlan { cache: self, refills: entry.1.refills(), entry: Some(entry) }
    }
}

impl<D: Backend, K> PlanCache<D, K> {
    /// Takes out the plan of [linear attention](crate::linear) that was
    /// [kept](Self::keep_state_plan) for this spec and batch, if it is still here.
    pub fn take_state_plan<S: StateSpec>(
        &self,
        spec: S,
        batch: &StateBatch,
    ) -> Option<StatePlan<D, S>> {
        let mut idle = lock(&self.idle_state_plans);
        let index = idle.iter_mut().position(|plan| {
            plan.downcast_mut::<StatePlan<D, S>>().is_some_and(|plan| plan.is_for(spec, batch))
        })?;
        idle.remove(index)?.downcast().ok().map(|plan| *plan)
    }

    /// Keeps a plan of this cache's [runtime](Self::runtime) for the step's other layers.
    pub fn keep_state_plan<S: StateSpec>(&self, plan: StatePlan<D, S>) {
        let mut idle = lock(&self.idle_state_plans);
        idle.truncate(MAX_PLANS - 1);
        idle.push_front(Box::new(plan));
    }

    fn keep(&self, entry: Entry<D, K>) {
        let (mut idle, mut bytes) = (lock(&self.idle), 0);
        let fits = |entry: &&Entry<D, K>| {
            bytes += entry.1.scratch_bytes();
            bytes <= MAX_BYTES
        };
        let kept = idle.iter().take(MAX_PLANS - 1).take_while(fits).count();
        idle.truncate(kept);
        idle.push_front(entry);
    }
}

impl<D: Backend, K> CachedPlan<'_, D, K> {
    /// Takes the plan out of the cache for good, as a captured graph needs.
    pub fn into_plan(mut self) -> Plan<D> {
        self.entry.take().expect("only drop takes it otherwise").1
    }
}

impl<D: Backend, K> Deref for CachedPlan<'_, D, K> {
    type Target = Plan<D>;

    fn deref(&self) -> &Plan<D> {
        &self.entry.as_ref().expect("only drop takes it").1
    }
}

impl<D: Backend, K> DerefMut for CachedPlan<'_, D, K> {
    fn deref_mut(&mut self) -> &mut Plan<D> {
        &mut self.entry.as_mut().expect("only drop takes it").1
    }
}

impl<D: Backend, K> Drop for CachedPlan<'_, D, K> {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take().filter(|entry| entry.1.refills() == self.refills) {
            self.cache.keep(entry);
        }
    }
}

impl<D: Backend, K> fmt::Debug for PlanCache<D, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlanCache").field("plans", &lock(&self.idle).len()).finish_non_exhaustive()
    }
}

impl<D: Backend, K> fmt::Debug for CachedPlan<'_, D, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        DType, Inputs, Tensor, TensorMut,
        linear::{CausalConv, ConvSpec, StateSequence},
    };

    #[test]
    fn the_cache_stays_bounded_and_each_batch_gets_its_own_plan() -> Result<()> {
        let plans = PlanCache::new(&Runtime::cpu()?);
        let spec = Spec::new(1, 1, 1, DType::F32);
        let (zeros, v) = ([0.0; 64], Vec::from_iter((0..64).map(|key| key as f32)));
        let [k, v] = [&zeros[..], &v].map(|x| Tensor::from_slice(x, &[64, 1, 1]).unwrap());
        for keys in (1..=64).rev().chain([5, 64, 5]) {
            let mut out = [f32::NAN; 64];
            let mut plan = plans.plan(spec, Mask::full(), Batch::packed([keys]))?;
            plan.run(Inputs::new(k, k, v), TensorMut::from_slice(&mut out, &[64, 1, 1])?)?;
            assert!((out[0] - (keys - 1) as f32 / 2.0).abs() < 1e-4);
            if keys == 5 {
                plan.refill(&Batch::packed([1]))?;
            }
            assert!(lock(&plans.idle).len() <= MAX_PLANS);
        }
        Ok(())
    }

    #[test]
    fn a_state_plan_is_found_only_by_its_own_spec_and_batch() -> Result<()> {
        let plans = PlanCache::<_>::new(&Runtime::cpu()?);
        let spec = ConvSpec::new(1, 2, DType::F32);
        let batch = |slot| StateBatch::from_iter([StateSequence::new(1, slot)]);
        for slot in 0..=MAX_PLANS {
            plans.keep_state_plan(CausalConv::new(plans.runtime(), spec)?.plan(&batch(slot))?);
        }
        assert!(plans.take_state_plan(ConvSpec { bias: true, ..spec }, &batch(1)).is_none());
        let found = [0, 1, 1].map(|slot| plans.take_state_plan(spec, &batch(slot)).is_some());
        assert_eq!(found, [false, true, false]);
        Ok(())
    }

    #[test]
    fn a_known_key_builds_no_batch() -> Result<()> {
        let plans = PlanCache::new(&Runtime::cpu()?);
        let (spec, mut built) = (Spec::new(1, 1, 1, DType::F32), 0);
        for (key, mask) in [(7, Mask::full()), (7, Mask::causal()), (7, Mask::full())] {
            let batch = || {
                built += 1;
                Ok::<_, Error>(Batch::packed([key]))
            };
            plans.plan_by(spec, mask, key, batch)?;
        }
        assert_eq!(built, 2);
        Ok(())
    }
}
