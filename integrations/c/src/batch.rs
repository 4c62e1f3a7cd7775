//! One step's sequences.

use std::mem::MaybeUninit;

use heedful::{Batch, Result, Sequence, ensure};

use crate::{
    pointer::{Growable, array, create, given},
    status::{destroy, guard, heedful_status},
};

/// The sequences of one step. Their lengths and pages are checked when it is planned.
pub struct heedful_batch(pub(crate) Batch);

/// Some new tokens, and the keys that they attend to.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_sequence {
    pub struct_size: usize,
    /// New tokens.
    pub query_len: usize,
    /// Keys, those of the new tokens included.
    pub seq_len: usize,
    /// For a paged spec, its row of the block table. Pages that no query sees may be anything.
    pub pages: *const i32,
    pub page_count: usize,
    /// With `has_query_place`, the row of Q and of the outputs that holds its tokens, and the
    /// first's index there.
    pub query_row: usize,
    pub query_start: usize,
    /// With `has_key_place`, the same for its keys, in K and V that are not paged.
    pub key_row: usize,
    pub key_start: usize,
    /// With `has_q_offset`, the position of its first query.
    pub q_offset: i64,
    /// The position of its first stored key, for callers who have dropped older ones.
    pub k_offset: i64,
    /// Without this, its tokens directly follow those of the sequence before it.
    pub has_query_place: bool,
    /// Likewise for its keys.
    pub has_key_place: bool,
    /// Without this, its last query stands at the position of its last key.
    pub has_q_offset: bool,
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_sequence {}

impl heedful_sequence {
    fn to_sequence(self) -> Result<Sequence> {
        let mut sequence = Sequence::new(self.query_len, self.seq_len).k_offset(self.k_offset);
        let (queries, keys) = ([self.query_row, self.query_start], [self.key_row, self.key_start]);
        if let Some([row, start]) = flagged("query_place", self.has_query_place, queries)? {
            sequence = sequence.queries_at(row, start);
        }
        if let Some([row, start]) = flagged("key_place", self.has_key_place, keys)? {
            sequence = sequence.keys_at(row, start);
        }
        let q_offset = flagged("q_offset", self.has_q_offset, self.q_offset)?;
        Ok(q_offset.map_or(sequence, |position| sequence.q_offset(position)))
    }
}

/// A field for which zero is no default. A value without its flag would be dropped, so is refused.
pub(crate) fn flagged<T>(name: &str, flag: bool, value: T) -> Result<Option<T>>
where
    T: Default + PartialEq + std::fmt::Debug,
{
    ensure!(flag || value == T::default(), "{name} is {value:?}, but has_{name} is false");
    Ok(flag.then_some(value))
}

/// Makes a batch with no sequences.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_batch_create(
    batch: Option<&mut MaybeUninit<*mut heedful_batch>>,
) -> heedful_status {
    create("batch", batch, || Ok(heedful_batch(Batch::new())))
}

#[unsafe(no_mangle)]
pub extern "C" fn heedful_batch_destroy(batch: Option<Box<heedful_batch>>) {
    destroy(batch);
}

/// Adds a sequence.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_batch_push(
    batch: Option<&mut heedful_batch>,
    sequence: *const heedful_sequence,
) -> heedful_status {
    guard(|| {
        // SAFETY: the header's rules.
        let (sequence, pages) = unsafe {
            let sequence = heedful_sequence::read("sequence", sequence)?;
            (sequence, array("sequence->pages", sequence.pages, sequence.page_count)?)
        };
        given("batch", batch)?.0.push_paged(sequence.to_sequence()?, pages.iter().copied());
        Ok(())
    })
}

/// Removes every sequence and the key ranges, and keeps the memory for the next step.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_batch_clear(batch: Option<&mut heedful_batch>) -> heedful_status {
    guard(|| given("batch", batch).map(|batch| batch.0.clear()))
}
