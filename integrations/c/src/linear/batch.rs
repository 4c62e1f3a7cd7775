//! One step's sequences, and the slots of their states.

use std::mem::MaybeUninit;

use heedful::{
    Bucket, Result,
    dynamic::AnyDevice,
    linear::{Recurrence, StateBatch, StatePlan, StateSequence, StateSpec},
};

use crate::{
    batch::flagged,
    plan::heedful_bucket,
    pointer::{Growable, array, create, given},
    runtime::heedful_runtime,
    status::{destroy, guard, heedful_status},
};

/// The sequences of one step of linear attention. They are checked when it is planned.
///
/// No slot may be written twice in a step. Any number of sequences may start from one slot, but not
/// from one that another sequence writes.
pub struct heedful_state_batch(pub(super) StateBatch);

/// A place on its way where a sequence also leaves its state.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_state_save {
    /// How many of its tokens the state has taken in.
    pub after: usize,
    pub slot: usize,
}

/// Some new tokens, the state that they continue, and where they leave it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_state_sequence {
    pub struct_size: usize,
    /// New tokens. With none, the state is only copied.
    pub tokens: usize,
    /// With `has_from_slot`, the slot of the pool that it starts from.
    pub from_slot: usize,
    /// With `has_to_slot`, the slot for its final state: the same one, or another for a fork.
    pub to_slot: usize,
    /// Their `after` must rise, from 1 to `tokens`.
    pub saves: *const heedful_state_save,
    pub save_count: usize,
    /// With `has_place`, the row of the tensors that holds its tokens, and the first's index there.
    pub row: usize,
    pub start: usize,
    /// Without this, it starts from zeros.
    pub has_from_slot: bool,
    /// Without this, its final state is dropped.
    pub has_to_slot: bool,
    /// Without this, its tokens directly follow those of the sequence before it.
    pub has_place: bool,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_state_sequence {}

/// Makes a batch with no sequences.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_state_batch_create(
    batch: Option<&mut MaybeUninit<*mut heedful_state_batch>>,
) -> heedful_status {
    create("batch", batch, || Ok(heedful_state_batch(StateBatch::new())))
}

#[unsafe(no_mangle)]
pub extern "C" fn heedful_state_batch_destroy(batch: Option<Box<heedful_state_batch>>) {
    destroy(batch);
}

/// Adds a sequence.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_state_batch_push(
    batch: Option<&mut heedful_state_batch>,
    sequence: *const heedful_state_sequence,
) -> heedful_status {
    guard(|| {
        // SAFETY: the header's rules.
        let (new, saves) = unsafe {
            let new = heedful_state_sequence::read("sequence", sequence)?;
            (new, array("sequence->saves", new.saves, new.save_count)?)
        };
        let sequence = StateSequence {
            tokens: new.tokens,
            from: flagged("from_slot", new.has_from_slot, new.from_slot)?,
            to: flagged("to_slot", new.has_to_slot, new.to_slot)?,
            place: flagged("place", new.has_place, [new.row, new.start])?,
        };
        let saves = saves.iter().map(|save| (save.after, save.slot));
        given("batch", batch).map(|batch| batch.0.push_saving(sequence, saves))
    })
}

/// Removes every sequence, and keeps the memory for the next step.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_state_batch_clear(
    batch: Option<&mut heedful_state_batch>,
) -> heedful_status {
    guard(|| given("batch", batch).map(|batch| batch.0.clear()))
}

/// Plans a batch for either operator.
///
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
