//! The one route to a plan's run.
//!
//! Python's `attend` and PyTorch's dispatcher each fill in a [`CallRecord`], and allocate the
//! results in their own way. Everything between is here.

use std::sync::Arc;

use heedful::{Outputs, Plan, Spec, dynamic::AnyDevice};

use crate::{
    array::Array,
    call::{AnyInputs, CallRecord},
    error::{Result, require},
    place::Place,
    step::StepRecord,
};

/// A call with its step, and the spec that the two imply.
pub struct Ready<'a> {
    pub call: &'a CallRecord,
    pub step: Arc<StepRecord>,
    pub spec: Spec,
    inputs: AnyInputs<'a>,
}

impl<'a> Ready<'a> {
    /// With no step, each row of the batch is a sequence. It is `None` if the call is declined.
    pub fn new(call: &'a mut CallRecord, step: Option<&Arc<StepRecord>>) -> Result<Option<Self>> {
        let step = match step {
            Some(step) => call.check_axes(step.block_table.is_some()).map(|()| Arc::clone(step))?,
            None => match rows_of(call)? {
                Some(shape) => {
                    Arc::new(StepRecord::in_rows(shape, std::mem::take(&mut call.rows))?)
                }
                None => return Ok(None),
            },
        };
        let inputs = call.inputs()?;
        let page_size = step.block_table.as_ref().map(|_| call.k.pages(call.heads_first)[1]);
        let spec = step.spec(Spec { page_size, ..inputs.spec()? });
        Ok(Some(Self { call, step, spec, inputs }))
    }

    /// Whether `out` has heads before tokens, which `lse` never has.
    pub fn is_head_major(&self) -> bool {
        self.step.in_rows && self.call.token_major != Some(true)
    }

    /// Finds or makes the step's plan, and runs it. It needs no GIL.
    ///
    /// # Safety
    ///
    /// `out` and `lse` must be writable, and apart from each other and from the call's arrays.
    pub unsafe fn run(
        &self,
        place: &Place,
        out: &mut Array,
        lse: Option<&mut Array>,
    ) -> Result<()> {
        let Self { call, ref step, spec, .. } = *self;
        if step.in_rows {
            out.pad_to_four_axes();
            if out.shape.contains(&0) {
                return Ok(());
            }
        }
        // SAFETY: the caller's promise.
        let (out, lse) =
            unsafe { (out.tensor_mut(self.is_head_major())?, lse.map(|x| x.tensor_mut(false))) };
        let outputs = lse.transpose()?.into_iter().fold(Outputs::new(out), Outputs::lse);
        let run = |plan: &mut Plan<AnyDevice>| match call.only_check {
            true => plan.check(self.inputs, outputs),
            false => plan.run(self.inputs, outputs),
        };
        place.enter(|_, mut queue| {
            if let Some(plan) = queue.as_mut().and_then(|x| x.captured_plan(step, spec, call)) {
                return Ok(run(plan)?);
            }
            let mut plan = place.plans.plan_by(spec, step.mask(), Arc::clone(step), || {
                queue.as_ref().map_or(Ok(()), |queue| queue.check_may_prepare())?;
                step.batch(spec.page_size)
            })?;
            run(&mut plan)?;
            if let Some(queue) = queue.filter(|_| place.is_captured()) {
                queue.keep_for_graph(step, spec, call, plan.into_plan());
            }
            Ok(())
        })
    }
}

/// The batch, tokens and keys of a call in rows, unless it is declined.
fn rows_of(call: &mut CallRecord) -> Result<Option<[usize; 3]>> {
    let (shape, CallRecord { q, k, v, may_decline, .. }) = (call.as_rows(), &*call);
    if *may_decline {
        // PyTorch demands one type, where a `Plan` takes a cache in another.
        return Ok(shape.filter(|_| k.element == q.element && v.element == q.element));
    }
    let [q, k, v] = [&q.shape, &k.shape, &v.shape];
    require!(
        shape.is_some(),
        "as [batch, heads, tokens, dim], q is {q:?}, k {k:?} and v {v:?}, but they must agree, \
         with q's heads a multiple of k's"
    );
    Ok(shape)
}
