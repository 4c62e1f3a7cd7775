//! The plans that are on a GPU, and what captured graphs need of them.

use std::sync::{Arc, Weak};

use heedful::{Plan, Spec, hal::cuda::Cuda};

use super::{NOT_WARMED_UP, State};
use crate::{
    error::Result,
    step::{Room, Step},
};

pub struct Planned {
    step: Weak<Step>,
    spec: Spec,
    plan: Plan<Cuda>,
    /// What the arrays of every graph that uses the plan can hold. Nothing tells when a graph is
    /// gone, so such a plan is kept for ever.
    in_graphs: Option<Room>,
}

impl Planned {
    fn is_of(&self, step: &Arc<Step>) -> bool {
        self.step.as_ptr() == Arc::as_ptr(step)
    }

    fn refill(&mut self, step: &Arc<Step>) -> Result<()> {
        if let Some(room) = self.in_graphs {
            step.check_fits(room, self.spec.page_size)?;
        }
        self.plan.refill(&step.batch(self.spec.page_size)?)?;
        self.step = Arc::downgrade(step);
        Ok(())
    }
}

impl State {
    /// Lends out the plan of `step` for `spec`, which is made the first time.
    pub fn attend(
        &mut self,
        step: &Arc<Step>,
        spec: Spec,
        room: Room,
        run: impl FnOnce(&mut Plan<Cuda>) -> heedful::Result<()>,
    ) -> Result<()> {
        self.plans.retain(|kept| kept.in_graphs.is_some() || kept.step.strong_count() > 0);
        let found = self.plans.iter().rposition(|kept| kept.is_of(step) && kept.spec == spec);
        let index = found.unwrap_or(self.plans.len());
        if found.is_none() {
            self.check_uncaptured(NOT_WARMED_UP)?;
            let plan = step.plan(&self.runtime, spec)?;
            self.plans.push(Planned { step: Arc::downgrade(step), spec, plan, in_graphs: None });
        }
        let kept = &mut self.plans[index];
        run(&mut kept.plan)?;
        if self.runtime.device().is_captured()? {
            kept.in_graphs = Some(kept.in_graphs.map_or(room, |before| before.and(room)));
        }
        Ok(())
    }

    /// Puts `next` in the plans of `step`. If a graph's plan cannot hold it, nothing changes.
    pub fn refill(&mut self, step: &Arc<Step>, next: &Arc<Step>) -> Result<()> {
        self.check_uncaptured("a plan is refilled: do that before each replay")?;
        let refused = self.plans.iter_mut().filter(|kept| kept.is_of(step)).find_map(|kept| {
            // A plan that no graph uses is simply made again.
            kept.refill(next).err().filter(|_| kept.in_graphs.is_some())
        });
        let Some(error) = refused else { return Ok(()) };
        let mut refilled = self.plans.iter_mut().filter(|kept| kept.is_of(next));
        refilled.try_for_each(|kept| kept.refill(step)).and(Err(error))
    }
}
