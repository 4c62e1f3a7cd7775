//! A token's key list, whose values nothing has checked.

use std::ops::Range;

use super::LEAF_KEYS;
use crate::{
    KeyLists, Spec,
    cpu::{call::Call, query::Query},
};

/// The entries that choose one token's keys for one KV head.
pub struct List<'a> {
    entries: &'a [[u8; 4]],
    index_block: usize,
}

impl<'a> List<'a> {
    /// The entries that [`new`](Self::new) needs room for.
    pub fn room(spec: &Spec) -> usize {
        spec.key_lists.filter(|_| spec.invariant).map_or(0, |lists| lists.entries)
    }

    /// An invariant row must not depend on its list's order or padding, so that list is sorted in
    /// `room`, without the entries that the token does not see.
    pub fn new(
        call: &Call<'a>,
        query: &Query,
        kv_head: usize,
        room: &'a mut [[u8; 4]],
    ) -> Option<Self> {
        let KeyLists { index_block, .. } = call.spec.key_lists?;
        let given = Self { entries: query.list(call, kv_head), index_block };
        if !call.spec.invariant {
            return Some(given);
        }
        let is_seen = |&&entry: &&[u8; 4]| {
            let keys = overlap(&given.keys_of(entry), &query.keys());
            let next_range = query.ranges_after(call, keys.start).and_then(<[_]>::first);
            !keys.is_empty() && next_range.is_none_or(|range| (range.start as usize) < keys.end)
        };
        let seen = given.entries.iter().filter(is_seen);
        let len = room.iter_mut().zip(seen).map(|(to, &entry)| *to = entry).count();
        room[..len].sort_unstable_by_key(|&entry| u32::from_le_bytes(entry));
        Some(Self { entries: &room[..len], index_block })
    }

    /// How many places the entries take.
    pub fn places(&self) -> usize {
        self.entries.len() * self.index_block
    }

    /// The runs of keys in the leaf that starts at `place`, each after the slot of its first key.
    /// They may lie anywhere past the sequence's end.
    #[inline(always)]
    pub fn runs(&self, place: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (mut slot, mut skipped) = (0, place % self.index_block);
        self.entries[place / self.index_block..].iter().map_while(move |&entry| {
            let len = (self.index_block - skipped).min(LEAF_KEYS - slot);
            let run = (slot, self.keys_of(entry).start + skipped);
            (slot, skipped) = (slot + len, 0);
            (len > 0).then_some((run.0, run.1..run.1 + len))
        })
    }

    /// Read without its sign, a negative entry is past the end of any sequence.
    #[inline(always)]
    fn keys_of(&self, entry: [u8; 4]) -> Range<usize> {
        let start = u32::from_le_bytes(entry) as usize * self.index_block;
        start..start + self.index_block
    }
}

/// The part of `keys` that lies in `bounds`.
#[inline(always)]
pub fn overlap(keys: &Range<usize>, bounds: &Range<usize>) -> Range<usize> {
    keys.start.max(bounds.start)..keys.end.min(bounds.end)
}
