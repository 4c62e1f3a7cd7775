//! What the two operators' functions share.

use heedful::{
    Bucket, Result, Tensor,
    dynamic::{AnyDevice, AnyMemory},
    linear::{Recurrence, StatePlan, StateSpec},
};

use super::batch::heedful_state_batch;
use crate::{
    plan::heedful_bucket,
    pointer::{Growable, given},
    runtime::heedful_runtime,
    tensor::Borrowed,
};

/// # Safety
///
/// `bucket` is null or valid.
pub(super) unsafe fn new_plan<S: StateSpec>(
    runtime: Option<&heedful_runtime>,
    spec: S,
    batch: Option<&heedful_state_batch>,
    bucket: *const heedful_bucket,
) -> Result<StatePlan<AnyDevice, S>> {
    let layer = Recurrence::new(&given("runtime", runtime)?.runtime, spec)?;
    let batch = &given("batch", batch)?.0;
    // SAFETY: the caller's promise.
    match unsafe { Growable::read_optional("bucket", bucket) }? {
        Some(heedful_bucket { seqs, tokens, query_len, keys, .. }) => {
            layer.plan_in(Bucket::new(seqs, tokens, query_len, keys), batch)
        }
        None => layer.plan(batch),
    }
}

pub(super) fn if_given(tensor: &Option<Borrowed>) -> Result<Option<Tensor<'_, AnyMemory>>> {
    tensor.as_ref().map(Borrowed::tensor).transpose()
}
