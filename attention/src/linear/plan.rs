//! Planning a step, which is the same for both operators.

use heedful_kernels::{CheckedStateBatch, Operator, OperatorPlan};

use super::{
    StateBatch,
    check::{Needs, check_batch},
};
use crate::{
    Attention, Backend, Bucket, Error, Result, Runtime,
    limits::check_bucket,
    operator::Served,
    plan::{check_fits, unfilled},
};

/// The spec of an operator that carries states: [`DeltaSpec`](super::DeltaSpec) or
/// [`ConvSpec`](super::ConvSpec).
pub trait StateSpec: Served + Operator<Batch = CheckedStateBatch> {}

/// Checks that `spec` is one that Heedful could serve, given a device that has its operator.
pub fn check_spec(spec: &impl Served) -> Result<()> {
    spec.check()
}

/// A kind of layer on a device, and the maker of its plans: a [`DeltaRule`](super::DeltaRule) or a
/// [`CausalConv`](super::CausalConv). It is cheap to make and to clone.
pub type Recurrence<D, S> = Attention<D, S>;

impl<D: Backend, S: StateSpec> Recurrence<D, S> {
    /// Checks a step's batch and prepares it to run, compiling if its bucket is new.
    ///
    /// # Errors
    ///
    /// If a slot is written twice, a save or a place is invalid, the batch fits no bucket, memory
    /// runs out, or the device fails its [self-check](Runtime).
    pub fn plan(&self, batch: &StateBatch) -> Result<StatePlan<D, S>> {
        self.plan_by(batch, |shape| self.bucket_for(shape))
    }

    /// Like [`plan`](Self::plan), in a bucket of the caller's choice.
    pub fn plan_in(&self, bucket: Bucket, batch: &StateBatch) -> Result<StatePlan<D, S>> {
        self.plan_by(batch, |_| Ok(bucket))
    }

    fn plan_by(
        &self,
        batch: &StateBatch,
        bucket: impl FnOnce(&Bucket) -> Result<Bucket>,
    ) -> Result<StatePlan<D, S>> {
        let _span = tracing::trace_span!("plan").entered();
        // The batch is checked first, so that a bad one compiles and allocates nothing.
        let mut checked = CheckedStateBatch::default();
        let needs = Some(check_batch(batch, &mut checked)?);
        let (shape, spec) = (batch.shape(), self.spec());
        let bucket = bucket(&shape)?;
        check_bucket(&bucket)?;
        check_fits(&shape, &bucket)?;

        let runtime = self.vouched()?;
        let (device, kernels) = (runtime.device(), runtime.kernels()?);
        let programs = runtime.compiled(kernels.keys(device, &spec, &bucket)?)?;
        let mut lowered = kernels.new_plan(device, &spec, &bucket, programs)?;
        lowered.lower(device, &checked)?;
        let spare = CheckedStateBatch::default();
        Ok(StatePlan { runtime, spec, bucket, batch: checked, spare, needs, lowered })
    }
}

/// A checked batch with its programs: a [`DeltaPlan`](super::DeltaPlan) or a
/// [`ConvPlan`](super::ConvPlan). Make one for each step, and run it for every layer of its kind.
pub struct StatePlan<D: Backend, S: StateSpec> {
    runtime: Runtime<D>,
    spec: S,
    bucket: Bucket,
    batch: CheckedStateBatch,
    /// A refill checks into this, so that a refusal leaves `batch` whole.
    spare: CheckedStateBatch,
    /// `None` while `lowered` holds no whole batch.
    needs: Option<Needs>,
    lowered: Box<dyn OperatorPlan<D, S>>,
}

impl<D: Backend, S: StateSpec> StatePlan<D, S> {
    /// Replaces the batch with another that the plan's bucket covers.
    ///
    /// Programs and device addresses are kept, so captured graphs stay valid. If the batch is
    /// refused, the plan still holds the one before.
    pub fn refill(&mut self, batch: &StateBatch) -> Result<()> {
        let _span = tracing::trace_span!("plan").entered();
        let needs = check_batch(batch, &mut self.spare)?;
        check_fits(&batch.shape(), &self.bucket)?;
        self.needs = None;
        std::mem::swap(&mut self.batch, &mut self.spare);
        self.lowered.lower(self.runtime.device(), &self.batch)?;
        self.needs = Some(needs);
        Ok(())
    }

    /// The capacities that the plan was made for.
    pub fn bucket(&self) -> Bucket {
        self.bucket
    }

    /// The device and its programs.
    pub fn runtime(&self) -> &Runtime<D> {
        &self.runtime
    }

    /// The memory that the plan's batch, work list and scratch take, in bytes.
    pub fn scratch_bytes(&self) -> usize {
        let CheckedStateBatch { sequences, saves } = &self.batch;
        size_of_val(&**sequences) + size_of_val(&**saves) + self.lowered.bytes()
    }

    /// Whether it holds just this batch for this spec.
    pub(crate) fn is_for(&mut self, spec: S, batch: &StateBatch) -> bool {
        self.spec.into() == spec.into()
            && self.needs.is_some()
            && check_batch(batch, &mut self.spare).is_ok()
            && self.spare == self.batch
    }

    /// Runs a layer on the arguments that `check` gives.
    ///
    /// # Safety
    ///
    /// They are as their type describes for this spec and batch, and meet the needs.
    pub(super) unsafe fn run_checked<'a>(
        &'a mut self,
        check: impl FnOnce(&S, &'a CheckedStateBatch, &Needs) -> Result<S::Args<'a, D::Memory>>,
    ) -> Result<()> {
        let args = check(&self.spec, &self.batch, self.needs.as_ref().ok_or_else(unfilled)?)?;
        // SAFETY: `needs` is set only once a checked batch has been lowered; the rest is the caller's.
        unsafe { self.lowered.run(self.runtime.device(), args) }.map_err(Error::from)
    }
}

debug_fields!([D: Backend, S: StateSpec] StatePlan<D, S>: spec, bucket);
