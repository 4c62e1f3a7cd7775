//! How the planner is to cut a step for these kernels.

use super::tiling::Family;
use crate::{
    Bucket, Phase, Spec,
    work::{Joins, KernelPolicy, Policy},
};

/// The longest sum on tensor cores. They cut where other units round, and over this many keys that
/// costs up to a quarter of f16's tolerance.
pub const LONG_SPAN: usize = 1 << 16;
/// The longest sum in f32, and the length of every split of an invariant row.
const SHORT_SPAN: usize = 512;
/// The shortest split, whose state is still small beside the keys that it reads.
const LEAST_SPLIT: usize = 256;
/// Scratch memory is then a state for every 16 keys of the bucket, besides two for each row.
const KEYS_PER_ROW: usize = 16;

/// The policy for tiles of these numbers of rows.
pub fn policy(spec: &Spec, prefill_rows: usize, decode_rows: usize) -> Policy {
    let (group, has_lists) = (spec.group_size(), spec.key_lists.is_some());
    // Enough blocks to fill the largest GPUs: two of prefill's on a multiprocessor, or eight of
    // decode's.
    let mut prefill = KernelPolicy {
        rows: prefill_rows,
        shared_rows: prefill_rows,
        split_keys: 2 * LEAST_SPLIT..=1 << 24,
        keys_per_row: KEYS_PER_ROW,
        items_wanted: 256,
        few_rows: None,
        joins_within_item: true,
    };
    let mut decode = KernelPolicy {
        rows: decode_rows,
        shared_rows: decode_rows,
        split_keys: LEAST_SPLIT..=LONG_SPAN,
        // One token always gets the shortest splits, however large its group.
        keys_per_row: if has_lists { 0 } else { KEYS_PER_ROW.min(LEAST_SPLIT / group) },
        items_wanted: 1024,
        few_rows: None,
        // Whole prompts take this kernel when they have lists, and must not all be split.
        joins_within_item: has_lists,
    };
    let mut most_decode_rows = match Family::of(spec) {
        Family::TensorCore => 32,
        Family::General => 8,
    };
    if spec.invariant {
        for kernel in [&mut prefill, &mut decode] {
            (kernel.split_keys, kernel.keys_per_row) = (SHORT_SPAN..=SHORT_SPAN, 0);
        }
        // Such short splits of many rows would outgrow the cache itself, so only decode splits.
        prefill.items_wanted = 0;
        most_decode_rows *= 2;
    }
    Policy { prefill, decode, most_decode_rows: most_decode_rows.max(group), joins: Joins::InOrder }
}

/// The keys after which an item's sums restart.
pub fn span_keys(spec: &Spec) -> usize {
    match Family::of(spec) {
        Family::TensorCore if !spec.invariant => LONG_SPAN,
        Family::TensorCore | Family::General => SHORT_SPAN,
    }
}

/// Whether an item of this bucket may have several spans. A program that need not join them has no
/// local memory, and gives the same bits.
pub fn joins_spans(spec: &Spec, bucket: &Bucket, phase: Phase) -> bool {
    match (spec.key_lists, Family::of(spec), phase) {
        (Some(lists), ..) => lists.entries * lists.index_block > span_keys(spec),
        (None, Family::General, _) => true,
        (None, Family::TensorCore, Phase::Prefill) => spec.invariant || bucket.keys > LONG_SPAN,
        (None, Family::TensorCore, Phase::Decode) => false,
    }
}

/// Whether a kernel looks at the masks first, to find the tiles that they hide.
pub fn is_surveyed(spec: &Spec) -> bool {
    (spec.mask || spec.bias) && spec.key_lists.is_none()
}
