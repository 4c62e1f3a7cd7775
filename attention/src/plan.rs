//! A step that has been planned once, and runs once a layer.

use heedful_kernels::{CheckedBatch, Kernels, Operation};

use crate::{
    Backend, Batch, Bucket, Error, Inputs, Mask, Outputs, Result, Runtime, Spec,
    batch::{self, Needs},
    error::ensure,
    limits::check_bucket,
};

/// A checked batch with its programs, work list and scratch memory.
///
/// Make one for each step and kind of layer with [`Attention::plan`](crate::Attention::plan), and
/// [`run`](Self::run) it for every layer of that kind.
///
/// ```
/// use heedful::{Attention, Batch, DType, Inputs, Mask, Outputs, Runtime, Spec, Tensor, TensorMut};
///
/// let attention = Attention::new(&Runtime::cpu()?, Spec::new(1, 1, 2, DType::F32))?;
/// let mut plan = attention.plan(&Batch::packed([2]), Mask::causal())?;
///
/// let (mut out, mut lse) = ([0.0; 4], [0.0; 2]);
/// for layer in [[1.0, 0.0, 0.0, 1.0], [3.0, 4.0, 5.0, 6.0]] {
///     let x = Tensor::from_slice(&layer, &[2, 1, 2])?;
///     let outputs = Outputs::new(TensorMut::from_slice(&mut out, &[2, 1, 2])?)
///         .lse(TensorMut::from_slice(&mut lse, &[2, 1])?);
///     plan.run(Inputs::new(x, x, x), outputs)?;
///     // The first token sees only itself.
///     assert_eq!(out[..2], layer[..2]);
/// }
/// # Ok::<(), heedful::Error>(())
/// ```
pub struct Plan<D: Backend> {
    runtime: Runtime<D>,
    spec: Spec,
    mask: Mask,
    bucket: Bucket,
    batch: CheckedBatch,
    /// A refill checks into this, so that a refusal leaves `batch` whole.
    spare: CheckedBatch,
    refills: u64,
    /// `None` while `lowered` holds no whole batch.
    needs: Option<Needs>,
    lowered: <D::Source as Kernels<D>>::Plan,
}

impl<D: Backend> Plan<D> {
    pub(crate) fn new(
        runtime: &Runtime<D>,
        spec: Spec,
        batch: &Batch,
        mask: Mask,
        bucket: impl FnOnce(&Bucket) -> Result<Bucket>,
    ) -> Result<Self> {
        let _span = tracing::trace_span!("plan").entered();
        // The batch is checked first, so that a bad one compiles and allocates nothing.
        let mut checked = CheckedBatch::default();
        let needs = check(runtime.device(), &spec, batch, mask, &mut checked)?;
        let shape = batch.shape();
        let bucket = bucket(&shape)?;
        check_bucket(&bucket)?;
        check_fits(&shape, &bucket)?;

        let programs = runtime.compiled(runtime.keys(Operation::Attend, &spec, &bucket)?)?;
        let mut lowered = D::Source::new_plan(runtime.device(), &spec, &bucket, programs)?;
        D::Source::lower(runtime.device(), &mut lowered, &checked)?;
        let (runtime, spare, needs) = (runtime.clone(), CheckedBatch::default(), Some(needs));
        Ok(Self { runtime, spec, mask, bucket, batch: checked, spare, refills: 0, needs, lowered })
    }

    /// Replaces the batch with another that the plan's bucket covers.
    ///
    /// Programs, scratch memory and device addresses are kept, so captured graphs stay valid. If
    /// the batch is refused, the plan still holds the one before.
    pub fn refill(&mut self, batch: &Batch) -> Result<()> {
        let _span = tracing::trace_span!("plan").entered();
        let device = self.runtime.device();
        let needs = check(device, &self.spec, batch, self.mask, &mut self.spare)?;
        check_fits(&batch.shape(), &self.bucket)?;
        (self.needs, self.refills) = (None, self.refills + 1);
        std::mem::swap(&mut self.batch, &mut self.spare);
        D::Source::lower(device, &mut self.lowered, &self.batch)?;
        self.needs = Some(needs);
        Ok(())
    }

    /// Computes one layer's attention. On a GPU this only queues the work.
    ///
    /// Everything is checked before anything is written. Tokens of the outputs that belong to no
    /// sequence are left as they are.
    ///
    /// # Errors
    ///
    /// If a tensor does not fit the spec or the batch, or the optional inputs are not just those
    /// that the spec turns on.
    pub fn run<'a>(
        &mut self,
        inputs: Inputs<'a, D::Memory>,
        outputs: impl Into<Outputs<'a, D::Memory>>,
    ) -> Result<()> {
        let needs = self.needs.as_ref().ok_or_else(unfilled)?;
        let args = inputs.check(outputs.into(), &self.spec, &self.batch, needs)?;
        // SAFETY: `needs` is set only once a checked batch has been lowered, and the arguments
        // have just been checked against it and against the spec.
        Ok(unsafe { D::Source::attend(self.runtime.device(), &mut self.lowered, args) }?)
    }

    /// Refuses what [`run`](Self::run) would, and writes nothing.
    ///
    /// Call it before an append, and a layer that is refused leaves its cache as it was.
    pub fn check<'a>(
        &self,
        inputs: Inputs<'a, D::Memory>,
        outputs: impl Into<Outputs<'a, D::Memory>>,
    ) -> Result<()> {
        let needs = self.needs.as_ref().ok_or_else(unfilled)?;
        inputs.check(outputs.into(), &self.spec, &self.batch, needs).map(drop)
    }

    pub(crate) fn is_for(&self, spec: Spec, mask: Mask) -> bool {
        self.spec == spec && self.mask == mask
    }

    pub(crate) fn refills(&self) -> u64 {
        self.refills
    }

    /// The capacities that the plan was made for.
    pub fn bucket(&self) -> Bucket {
        self.bucket
    }

    /// The memory that the plan's batch, work list and scratch take, in bytes.
    pub fn scratch_bytes(&self) -> usize {
        let CheckedBatch { mask: _, sequences, pages, key_ranges, key_range_starts } = &self.batch;
        let ranges = size_of_val(&**key_ranges) + size_of_val(&**key_range_starts);
        let batch = size_of_val(&**sequences) + size_of_val(&**pages) + ranges;
        batch + D::Source::plan_bytes(&self.lowered)
    }
}

pub(crate) fn unfilled() -> Error {
    Error::Invalid("the plan's last refill failed on the device: refill it again".into())
}

fn check<D: Backend>(
    device: &D,
    spec: &Spec,
    batch: &Batch,
    mask: Mask,
    checked: &mut CheckedBatch,
) -> Result<Needs> {
    let needs = batch::check(batch, spec, mask, checked)?;
    needs
        .masks()
        .try_for_each(|(mask, phase)| D::Source::check_mask(device, spec, &mask, phase))?;
    Ok(needs)
}

pub(crate) fn check_fits(shape: &Bucket, bucket: &Bucket) -> Result<()> {
    ensure!(bucket.covers(shape), "the batch's shape is {shape}, but the bucket is {bucket}");
    Ok(())
}

debug_fields!([D: Backend] Plan<D>: spec, mask, bucket);
