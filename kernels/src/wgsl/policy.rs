//! What the planner is told of the WGSL kernels.

use std::ops::RangeInclusive;

use heedful_hal::wgpu::WgpuLimits;

use super::tiling::decode_rows;
use crate::{
    KernelKey, KeyLists, Spec,
    work::{Joins, KernelPolicy, Policy},
};

/// A sequence's keys are split until it alone has about this many workgroups.
const WORKGROUPS_WANTED: usize = 256;

/// Reduce joins a row's splits one after another, so there are no more than this by choice.
const MAX_SPLITS_WANTED: usize = 64;

/// A shorter split would spend its time on its state. A longer one would hold the GPU for long,
/// lose precision in its running sums, and might not fit a stage.
pub const SPLIT_KEYS: RangeInclusive<usize> = 256..=8192;

/// One length must serve an invariant row in decode, which wants many workgroups, and in prefill,
/// which wants few states.
const INVARIANT_SPLIT_KEYS: usize = 2048;

/// What prefill and decode need of `spec`. Reduce adds the sinks, and the rest is the plan's.
pub fn compiled_in(spec: &Spec) -> Spec {
    Spec {
        sinks: false,
        invariant: false,
        key_ranges: spec.key_ranges.map(|_| 0),
        key_lists: spec.key_lists.map(|lists| KeyLists { entries: 0, ..lists }),
        ..*spec
    }
}

/// The policy for a plan with these programs, one of which may be missing.
pub fn policy(
    spec: &Spec,
    [prefill, decode]: [Option<&KernelKey>; 2],
    limits: &WgpuLimits,
) -> Policy {
    let kernel = |rows, shared_rows| KernelPolicy {
        rows,
        shared_rows,
        split_keys: match spec.invariant {
            true => INVARIANT_SPLIT_KEYS..=INVARIANT_SPLIT_KEYS,
            false => SPLIT_KEYS,
        },
        keys_per_row: 0,
        items_wanted: WORKGROUPS_WANTED.min(MAX_SPLITS_WANTED * spec.kv_heads),
        few_rows: None,
        joins_within_item: false,
    };
    let group = spec.group_size();
    let prefill_rows = prefill.map_or(group, |key| key.tile.rows);
    Policy {
        prefill: kernel(prefill_rows, prefill_rows),
        decode: kernel(group, decode.map_or(group, |key| decode_rows(spec, key.tile, limits))),
        most_decode_rows: decode.map_or(0, |_| group),
        joins: Joins::InOrder,
    }
}
