//! A kind of layer on a device: the maker of plans.

use heedful_kernels::Operation;

use crate::{
    AppendPlan, Backend, Batch, Bucket, Mask, MergePlan, Plan, Result, Runtime, Spec,
    bucket::BucketSet,
    limits::{MAX_PAGES, MAX_TOKENS, check_bucket, check_range, check_spec},
    operator::Served,
    runtime::{AnyKey, Subject, erased},
    self_check::{check_attention, vouched},
};

/// Attention of one [`Spec`] on one device. It is cheap to make and to clone.
///
/// Make one for each kind of layer in a model, and [`plan`](Self::plan) with it in every step.
/// With another operator's spec, it is a layer of [linear attention](crate::linear).
///
/// ```
/// use heedful::{Attention, Batch, DType, Mask, Runtime, Sequence, Spec};
///
/// let spec = Spec::new(32, 8, 128, DType::BF16).paged(16);
/// let attention = Attention::new(&Runtime::cpu()?, spec)?;
///
/// // One new token, whose key is the twentieth of a sequence in pages 7 and 2.
/// let mut batch = Batch::new();
/// batch.push_paged(Sequence::new(1, 20), [7, 2]);
/// let append = attention.plan_append(&[2 * 16 + 3])?;
/// let plan = attention.plan(&batch, Mask::causal())?;
/// # Ok::<(), heedful::Error>(())
/// ```
pub struct Attention<D: Backend, S = Spec> {
    runtime: Runtime<D>,
    spec: S,
    buckets: Option<BucketSet>,
}

impl<D: Backend, S: Served> Attention<D, S> {
    /// Refuses here a spec that is invalid, or that the device could not run later.
    pub fn new(runtime: &Runtime<D>, spec: S) -> Result<Self> {
        spec.check()?;
        spec.keys(runtime, &Bucket::new(1, 2, 2, 2))?;
        Ok(Self { runtime: runtime.clone(), spec, buckets: None })
    }

    /// Rounds every plan up to one of `buckets`, and refuses a batch beyond their limits.
    ///
    /// Without a set, sizes are rounded up to powers of two. With one, [`Runtime::warm_up`] can
    /// compile every program ahead. A bucket that the device could not run is refused here.
    pub fn with_buckets(self, buckets: &BucketSet) -> Result<Self> {
        for bucket in buckets.buckets() {
            self.spec.keys(&self.runtime, bucket)?;
        }
        Ok(Self { buckets: Some(buckets.clone()), ..self })
    }

    /// The kind of layer.
    pub fn spec(&self) -> S {
        self.spec
    }

    /// The device and its programs.
    pub fn runtime(&self) -> &Runtime<D> {
        &self.runtime
    }

    /// The bucket that `plan` uses for a batch of this [`shape`](Batch::shape).
    pub fn bucket_for(&self, shape: &Bucket) -> Result<Bucket> {
        if let Some(buckets) = &self.buckets {
            return buckets.select(shape);
        }
        check_bucket(shape)?;
        let [seqs, tokens, keys] =
            [shape.seqs, shape.tokens, shape.keys].map(usize::next_power_of_two);
        Ok(match shape.query_len {
            0 | 1 => Bucket::new(seqs, seqs, 1, keys),
            _ => Bucket::new(seqs, tokens, tokens, keys),
        })
    }

    pub(crate) fn vouched(&self) -> Result<Runtime<D>> {
        vouched(&self.runtime, Subject::Layer(self.spec.into()))
    }
}

impl<D: Backend> Attention<D> {
    /// Checks a step's batch and prepares it to run, compiling if its bucket is new.
    ///
    /// # Errors
    ///
    /// If a length, page or key range is invalid, the batch fits no bucket, memory runs out, or the
    /// device lacks the mask or fails its [self-check](Runtime).
    pub fn plan(&self, batch: &Batch, mask: Mask) -> Result<Plan<D>> {
        Plan::new(&self.vouched()?, self.spec, batch, mask, |shape| self.bucket_for(shape))
    }

    /// Like [`plan`](Self::plan), in a bucket of the caller's choice.
    pub fn plan_in(&self, bucket: Bucket, batch: &Batch, mask: Mask) -> Result<Plan<D>> {
        Plan::new(&self.vouched()?, self.spec, batch, mask, |_| Ok(bucket))
    }

    /// Checks a step's slot mapping, and prepares to write new keys and values by it.
    ///
    /// # Errors
    ///
    /// If the spec is not paged, or two tokens have the same slot.
    pub fn plan_append(&self, slot_mapping: &[impl Copy + Into<i64>]) -> Result<AppendPlan<D>> {
        self.append_plan(slot_mapping, None)
    }

    /// Like [`plan_append`](Self::plan_append), for engines that send their padding tokens to a
    /// dummy page, as vllm-gaudi and SGLang do.
    ///
    /// The slots of `padding_page` are skipped, here and in every refill, so they may repeat and
    /// the page is never written.
    pub fn plan_append_with_padding(
        &self,
        slot_mapping: &[impl Copy + Into<i64>],
        padding_page: usize,
    ) -> Result<AppendPlan<D>> {
        check_range("padding_page", padding_page, 0..=MAX_PAGES - 1)?;
        self.append_plan(slot_mapping, Some(padding_page))
    }

    fn append_plan(
        &self,
        slot_mapping: &[impl Copy + Into<i64>],
        padding_page: Option<usize>,
    ) -> Result<AppendPlan<D>> {
        let capacity = self.token_capacity(slot_mapping.len())?;
        let mut plan = AppendPlan::new(&self.vouched()?, self.spec, capacity, padding_page)?;
        plan.refill(slot_mapping)?;
        Ok(plan)
    }

    /// Prepares to merge partial results for up to `tokens` tokens.
    pub fn plan_merge(&self, tokens: usize) -> Result<MergePlan<D>> {
        let capacity = self.token_capacity(tokens)?;
        MergePlan::new(&vouched(&self.runtime, Subject::Merge(self.spec))?, self.spec, capacity)
    }

    fn token_capacity(&self, tokens: usize) -> Result<usize> {
        if let Some(buckets) = &self.buckets {
            return buckets.token_capacity(tokens);
        }
        check_range("the number of tokens", tokens, 0..=MAX_TOKENS)?;
        Ok(tokens.next_power_of_two())
    }
}

impl Served for Spec {
    fn check(&self) -> Result<()> {
        check_spec(self)
    }

    fn keys<D: Backend>(&self, runtime: &Runtime<D>, bucket: &Bucket) -> Result<Vec<AnyKey>> {
        runtime.keys(Operation::Attend, self, bucket).map(erased)
    }

    fn self_check<D: Backend>(&self, runtime: &Runtime<D>) -> Result<()> {
        check_attention(runtime, *self)
    }
}

impl<D: Backend, S: Copy> Clone for Attention<D, S> {
    fn clone(&self) -> Self {
        Self { runtime: self.runtime.clone(), spec: self.spec, buckets: self.buckets.clone() }
    }
}

debug_fields!([D: Backend, S: std::fmt::Debug] Attention<D, S>: spec);
