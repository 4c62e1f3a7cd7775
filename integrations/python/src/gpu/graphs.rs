//! The plans that captured graphs use. Nothing tells when a graph is gone, so they are kept for ever.

use std::sync::Arc;

use heedful::{
    Plan, Spec,
    dynamic::AnyDevice,
    linear::{StateBatch, StatePlan, StateSpec},
};

use super::Queue;
use crate::{
    call::CallRecord,
    error::Result,
    step::{Room, StepRecord},
};

pub struct Captured {
    step: Arc<StepRecord>,
    spec: Spec,
    plan: Plan<AnyDevice>,
    /// What the arrays of every graph that uses the plan can hold.
    room: Room,
}

impl Captured {
    /// Whether it is a step of the same `Plan`.
    pub fn belongs_with(&self, step: &StepRecord) -> bool {
        step.owner != 0 && self.step.owner == step.owner
    }

    fn refill(&mut self, step: &Arc<StepRecord>) -> Result<()> {
        step.check_fits(self.room, self.spec.page_size)?;
        self.plan.refill(&step.batch(self.spec.page_size)?)?;
        self.step = Arc::clone(step);
        Ok(())
    }
}

impl Queue {
    pub fn captured_plan(
        &mut self,
        step: &Arc<StepRecord>,
        spec: Spec,
        call: &CallRecord,
    ) -> Option<&mut Plan<AnyDevice>> {
        let kept = self.state.graphs.iter_mut().rfind(|x| x.spec == spec && x.step == *step)?;
        if self.is_captured {
            kept.room = kept.room.and(call.room());
        }
        Some(&mut kept.plan)
    }

    pub fn keep_for_graph(
        &mut self,
        step: &Arc<StepRecord>,
        spec: Spec,
        call: &CallRecord,
        plan: Plan<AnyDevice>,
    ) {
        self.state.graphs.push(Captured { step: Arc::clone(step), spec, plan, room: call.room() });
    }

    pub fn captured_state_plan<S: StateSpec + PartialEq>(
        &mut self,
        spec: S,
        batch: &StateBatch,
    ) -> Option<&mut StatePlan<AnyDevice, S>> {
        self.state.state_plans.iter_mut().find_map(|kept| {
            let (its_spec, its_batch, plan) = kept.downcast_mut::<(S, StateBatch, _)>()?;
            (*its_spec == spec && its_batch == batch).then_some(plan)
        })
    }

    pub fn keep_state_plan_for_graph<S: StateSpec>(
        &mut self,
        spec: S,
        batch: &StateBatch,
        plan: StatePlan<AnyDevice, S>,
    ) {
        self.state.state_plans.push(Box::new((spec, batch.clone(), plan)));
    }

    /// Puts `next` in the graphs of `step`. If one of them cannot hold it, nothing changes.
    pub fn refill(&mut self, step: &Arc<StepRecord>, next: &Arc<StepRecord>) -> Result<()> {
        self.check_uncaptured("a plan is refilled: do that before each replay")?;
        let mut fill = |with| {
            let all = self.state.graphs.iter_mut();
            let mut own = all.filter(|kept| kept.belongs_with(step));
            own.try_for_each(|kept| kept.refill(with))
        };
        fill(next).or_else(|refusal| fill(step).and(Err(refusal)))
    }
}
