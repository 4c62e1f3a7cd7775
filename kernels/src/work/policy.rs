//! What a device tells the planner about its kernels.

use std::ops::{Range, RangeInclusive};

use super::job::parts;
use crate::Phase;

/// How a device wants a step to be cut.
#[derive(Debug, Clone)]
pub struct Policy {
    pub prefill: KernelPolicy,
    pub decode: KernelPolicy,
    /// A sequence decodes if it has at most this many rows. With key lists, a token's rows count.
    pub most_decode_rows: usize,
    pub joins: Joins,
}

/// How one kernel wants its items.
#[derive(Debug, Clone)]
pub struct KernelPolicy {
    /// The most rows in a tile.
    pub rows: usize,
    /// The same, for a tile of several sequences that share a prefix. Zero turns sharing off.
    pub shared_rows: usize,
    /// The shortest and the longest split, both powers of two.
    pub split_keys: RangeInclusive<usize>,
    /// A split also has at least this many keys for each row of its sequence, which bounds the
    /// partial results by the keys that are read.
    pub keys_per_row: usize,
    /// A sequence is split until it alone has about this many items, over all its KV heads.
    pub items_wanted: usize,
    /// What is different for a sequence with few rows.
    pub few_rows: Option<FewRows>,
    /// Whether an item that has several splits' keys joins them just as the reduction would. A
    /// sequence that has enough items without splits is then left whole, however long it is.
    pub joins_within_item: bool,
}

/// What is done for a sequence with `at_most` this many rows, whose time goes on reading its keys.
#[derive(Debug, Clone, Copy)]
pub enum FewRows {
    /// It takes several KV heads at once, and wants its items for each of them.
    TakeHeads { at_most: usize, heads_at_once: usize },
    /// It decodes if it has at least `from_keys`. So do any rows that have at most `few_keys`.
    Decode { at_most: usize, from_keys: usize, few_keys: usize },
}

/// How a device joins the results of a row's splits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Joins {
    /// In the order of their keys. The splits decide the rounding, so the policy must not depend
    /// on the batch, and only whole splits are shared. To be invariant, it has one split length.
    #[cfg_attr(not(any(test, feature = "cuda", feature = "wgpu")), allow(dead_code))]
    InOrder,
    /// Pairwise, in a binary tree over positions that goes on within a split, down to leaves of
    /// this many keys. Any subtree is then a split that changes no bit.
    AsTree { leaf_keys: usize },
}

impl Policy {
    /// The kernel for `rows` that share `keys`.
    pub fn phase(&self, rows: usize, keys: usize) -> Phase {
        let most_rows = match self.decode.few_rows {
            Some(FewRows::Decode { few_keys, .. }) if keys <= few_keys => usize::MAX,
            Some(FewRows::Decode { at_most, from_keys, .. }) if keys >= from_keys => at_most,
            _ => self.most_decode_rows,
        };
        if rows <= most_rows { Phase::Decode } else { Phase::Prefill }
    }

    pub fn kernel(&self, phase: Phase) -> &KernelPolicy {
        match phase {
            Phase::Prefill => &self.prefill,
            Phase::Decode => &self.decode,
        }
    }
}

impl KernelPolicy {
    /// The length of the splits that make enough items of `rows` over `keys`, given the items in
    /// each split.
    pub fn split_len(&self, items_per_split: usize, rows: usize, keys: usize) -> usize {
        let heads = match self.few_rows {
            Some(FewRows::TakeHeads { at_most, heads_at_once }) if rows <= at_most => heads_at_once,
            _ => 1,
        };
        let len = match parts(self.items_wanted * heads, items_per_split.max(1)) {
            1 => keys,
            splits => keys.div_ceil(splits),
        };
        len.next_power_of_two().clamp(*self.split_keys.start(), *self.split_keys.end())
    }
}

impl Joins {
    /// A shared prefix must end at a multiple of this many keys, if there may be one at all.
    pub(super) fn sharing_step(self, split_keys: Option<usize>) -> Option<usize> {
        match self {
            Self::InOrder => split_keys,
            Self::AsTree { leaf_keys } => Some(leaf_keys),
        }
    }

    /// Cuts `keys` into runs, each with a split length that divides it into valid splits.
    ///
    /// `cuts` says whether a sequence has more keys before and after these. At such an end, a tree
    /// needs whole subtrees, so the splits there are as short as the end's position requires.
    pub(super) fn even_runs(
        self,
        origin: usize,
        keys: Range<usize>,
        split_keys: Option<usize>,
        cuts: [bool; 2],
    ) -> impl Iterator<Item = (Range<usize>, Option<usize>)> {
        let [mut cut_before, cut_after] = cuts.map(|cut| cut && self != Self::InOrder);
        let mut next = Some(keys.start);
        std::iter::from_fn(move || {
            let start = next.take()?;
            if !cut_before && !cut_after {
                return Some((start..keys.end, split_keys));
            }
            let (from, to) = (origin + start, origin + keys.end);
            let longest = split_keys.unwrap_or(1 << 62);
            let mut len = longest;
            if cut_before {
                len = len.min(1 << from.trailing_zeros());
            }
            if cut_after {
                len = len.min(1 << (from ^ to).ilog2());
            }
            let end = match (len == longest, cut_after) {
                (true, true) => to / len * len,
                (true, false) => to,
                (false, _) => to.min((from / len + 1) * len),
            };
            (next, cut_before) = ((end < to).then_some(end - origin), true);
            Some((start..end - origin, Some(len)))
        })
    }
}
