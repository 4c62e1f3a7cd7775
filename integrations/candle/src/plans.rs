//! The last few plans. A flash call brings its whole batch for every layer, and a step's layers
//! find here the plan that the first one made.

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
};

use heedful::{Attention, Backend, Batch, Inputs, Mask, Plan, Result, Runtime, Spec, TensorMut};

/// Enough for the kinds of layer in a model or two.
const KEPT: usize = 4;

pub(crate) struct Plans<D: Backend> {
    runtime: Runtime<D>,
    /// Newest first. A run takes its plan out, so that threads never wait for each other.
    idle: Mutex<VecDeque<Kept<D>>>,
}

struct Kept<D: Backend> {
    kind: (Spec, Mask),
    batch: Batch,
    plan: Plan<D>,
}

impl<D: Backend> Plans<D> {
    pub fn new(runtime: Runtime<D>) -> Self {
        Self { runtime, idle: Mutex::default() }
    }

    pub fn run<'a>(
        &self,
        kind @ (spec, mask): (Spec, Mask),
        batch: &Batch,
        inputs: Inputs<'a, D::Memory>,
        out: TensorMut<'a, D::Memory>,
    ) -> Result<()> {
        let mut kept = match self.take(kind, batch) {
            Some(kept) => kept,
            None => {
                let plan = Attention::new(&self.runtime, spec)?.plan(batch, mask)?;
                Kept { kind, batch: batch.clone(), plan }
            }
        };
        kept.plan.run(inputs, out)?;
        let mut idle = self.idle();
        idle.truncate(KEPT - 1);
        idle.push_front(kept);
        Ok(())
    }

    fn take(&self, kind: (Spec, Mask), batch: &Batch) -> Option<Kept<D>> {
        let mut idle = self.idle();
        let index = idle.iter().position(|kept| kept.kind == kind && kept.batch == *batch)?;
        idle.remove(index)
    }

    fn idle(&self) -> MutexGuard<'_, VecDeque<Kept<D>>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
