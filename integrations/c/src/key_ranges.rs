//! Giving each query of a batch the ranges of keys that it may see.

use std::mem::MaybeUninit;

use heedful::{Batch, KeyRanges, Result, ensure, hal::reserve};

use crate::{
    batch::heedful_batch,
    pointer::{array, given},
    status::{guard, heedful_status},
    tensor::{heedful_tensor, on_host},
};

fn set(
    batch: Option<&mut heedful_batch>,
    make: impl FnOnce(&Batch) -> Result<KeyRanges>,
) -> heedful_status {
    guard(|| {
        let batch = &mut given("batch", batch)?.0;
        batch.set_key_ranges(make(batch)?);
        Ok(())
    })
}

/// Gives each new token `per_query` half-open ranges of keys, for a spec with `key_ranges`.
///
/// `bounds` is `[tokens][per_query][2]`, sequence after sequence. Keys count from each sequence's
/// first. Ranges may be empty, unsorted or overlapping, and may reach past the last key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_batch_set_key_ranges(
    batch: Option<&mut heedful_batch>,
    bounds: *const i32,
    tokens: usize,
    per_query: usize,
) -> heedful_status {
    set(batch, |_| {
        let count = tokens.saturating_mul(per_query).saturating_mul(2);
        // SAFETY: the header's rules.
        KeyRanges::from_array(unsafe { array("bounds", bounds, count) }?, tokens, per_query)
    })
}

/// Sets the key ranges that say the same as a dense mask on the host, if there are any.
///
/// `mask` is `[tokens, keys]` or `[rows, tokens, keys]`: bool, or floats where 0 shows a key and
/// -inf hides it. `per_query` gets the `key_ranges` that the spec needs. It gets 0, and the batch
/// is left as it was, if the mask holds another number or a query needs more than `most_per_query`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_batch_set_key_ranges_from_mask(
    batch: Option<&mut heedful_batch>,
    mask: *const heedful_tensor,
    most_per_query: usize,
    per_query: Option<&mut MaybeUninit<usize>>,
) -> heedful_status {
    guard(|| {
        let (batch, per_query) = (given("batch", batch)?, given("per_query", per_query)?.write(0));
        // SAFETY: the header's rules.
        let mask = unsafe { on_host(("mask", mask)) }?;
        if let Some(ranges) = KeyRanges::from_mask(mask, most_per_query)? {
            *per_query = ranges.most_per_query().max(1);
            batch.0.set_key_ranges(ranges);
        }
        Ok(())
    })
}

/// Sets one range a query: causal, except that the tokens of a span, such as an image, all see each
/// other. Push the sequences first. The mask's own causality gives way to the spans.
///
/// `spans` is `[count][3]`: a sequence's index, the span's first key, and the key after its last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_batch_set_spans(
    batch: Option<&mut heedful_batch>,
    spans: *const usize,
    count: usize,
) -> heedful_status {
    set(batch, |batch| {
        // SAFETY: the header's rules.
        let (spans, _) = unsafe { array("spans", spans, count.saturating_mul(3)) }?.as_chunks();
        let seqs = batch.shape().seqs;
        let mut by_sequence = Vec::new();
        reserve(&mut by_sequence, seqs)?;
        by_sequence.resize(seqs, Vec::new());
        for (index, &[seq, start, end]) in spans.iter().enumerate() {
            ensure!(seq < seqs, "spans[{index}][0] is {seq}, but the batch has {seqs} sequences");
            by_sequence[seq].push(start..end);
        }
        KeyRanges::from_spans(batch, &by_sequence)
    })
}

/// Sets one range a query: causal for the sequences whose flag is true, and full for the others.
/// Push the sequences first. The flags take the place of the mask's own causality.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_batch_set_causal_for(
    batch: Option<&mut heedful_batch>,
    causal: *const bool,
    seqs: usize,
) -> heedful_status {
    // SAFETY: the header's rules.
    set(batch, |batch| KeyRanges::causal_for(batch, unsafe { array("causal", causal, seqs) }?))
}

/// Sets two ranges a query, as in StreamingLLM: the sequence's `first` keys, and a `window` of keys
/// that ends with the query's own. Push the sequences first.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_batch_set_first_keys_and_window(
    batch: Option<&mut heedful_batch>,
    first: usize,
    window: usize,
) -> heedful_status {
    set(batch, |batch| KeyRanges::first_keys_and_window(batch, first, window))
}

/// Sets the ranges of trees of draft tokens: each sees its context, its ancestors and itself, in at
/// most one range more than the tree's depth. Push the sequences first.
///
/// `parents` gives each new token's parent among its own sequence's new tokens, or -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_batch_set_parents(
    batch: Option<&mut heedful_batch>,
    parents: *const i32,
    tokens: usize,
) -> heedful_status {
    set(batch, |batch| {
        // SAFETY: the header's rules.
        KeyRanges::from_parents(batch, unsafe { array("parents", parents, tokens) }?)
    })
}
