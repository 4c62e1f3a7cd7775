//! Planning a step once.

use std::mem::MaybeUninit;

use heedful::{Bucket, Mask, Plan, Result, dynamic::AnyDevice};

use crate::{
    attention::heedful_attention,
    batch::{flagged, heedful_batch},
    pointer::{Growable, create, given},
    runtime::AnyRuntime,
    status::{destroy, guard, heedful_status},
};

/// Which keys a query sees, by position. A key is visible if every rule that is set holds.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_mask {
    pub struct_size: usize,
    /// With `has_window_left`, at most this many keys before the query's own are visible. A
    /// model's `sliding_window` is one more than this.
    pub window_left: usize,
    /// With `has_window_right`, at most this many keys after the query's own are visible.
    pub window_right: usize,
    /// Unless it is 0, positions are cut into chunks of this many, and nothing is seen across a cut.
    pub chunk: usize,
    /// No key after the query's own position is visible.
    pub causal: bool,
    pub has_window_left: bool,
    pub has_window_right: bool,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_mask {}

impl heedful_mask {
    fn to_mask(self) -> Result<Mask> {
        let mut mask = if self.causal { Mask::causal() } else { Mask::full() };
        mask.window_left = flagged("window_left", self.has_window_left, self.window_left)?;
        mask.window_right = flagged("window_right", self.has_window_right, self.window_right)?;
        mask.chunk = (self.chunk != 0).then_some(self.chunk);
        Ok(mask)
    }
}

/// The largest batch that a plan can be refilled with.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_bucket {
    pub struct_size: usize,
    /// Sequences.
    pub seqs: usize,
    /// New tokens, summed over the batch.
    pub tokens: usize,
    /// New tokens of any one sequence.
    pub query_len: usize,
    /// Keys, new ones included, summed over the batch.
    pub keys: usize,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_bucket {}

/// A checked batch with its programs and scratch memory. Run it for each layer of its kind.
pub struct heedful_plan {
    pub(crate) plan: Plan<AnyDevice>,
    pub(crate) runtime: AnyRuntime,
}

/// Checks a step's batch and prepares it to run, compiling if need be. On a GPU, a spec's first
/// plan waits for a self-check.
///
/// `mask` may be NULL, to hide nothing by position. `bucket` may be NULL, for the batch's own sizes
/// rounded up to powers of two.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_plan_create(
    attention: Option<&heedful_attention>,
    batch: Option<&heedful_batch>,
    mask: *const heedful_mask,
    bucket: *const heedful_bucket,
    plan: Option<&mut MaybeUninit<*mut heedful_plan>>,
) -> heedful_status {
    create("plan", plan, || {
        let (attention, batch) = (&given("attention", attention)?.0, &given("batch", batch)?.0);
        // SAFETY: the header's rules.
        let (mask, bucket) = unsafe {
            (Growable::read_optional("mask", mask)?, Growable::read_optional("bucket", bucket)?)
        };
        let mask = mask.map_or(Ok(Mask::full()), heedful_mask::to_mask)?;
        let plan = match bucket {
            Some(heedful_bucket { seqs, tokens, query_len, keys, .. }) => {
                attention.plan_in(Bucket::new(seqs, tokens, query_len, keys), batch, mask)
            }
            None => attention.plan(batch, mask),
        };
        Ok(heedful_plan { plan: plan?, runtime: attention.runtime().clone() })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn heedful_plan_destroy(plan: Option<Box<heedful_plan>>) {
    destroy(plan);
}

/// Replaces the batch with another that fits the plan's bucket, under the same mask.
///
/// Device addresses are kept, so a captured graph stays valid. If the batch is refused, the plan
/// still holds the one before.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_plan_refill(
    plan: Option<&mut heedful_plan>,
    batch: Option<&heedful_batch>,
) -> heedful_status {
    guard(|| given("plan", plan)?.plan.refill(&given("batch", batch)?.0))
}
