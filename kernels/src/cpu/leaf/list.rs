//! A token's key list, whose values nothing has checked, read as a set.

use std::ops::Range;

use super::LEAF_KEYS;
use crate::{
    KeyLists, Spec,
    cpu::{call::Call, query::Query, workspace::Workspace},
};

/// The most keys that a sequence has.
const MAX_KEYS: usize = 1 << 24;

/// Read without its sign, a negative entry is past the end of any sequence.
const NO_ENTRY: [u8; 4] = [0xff; 4];

/// The entries that choose one token's keys for one KV head. None of a split's is a repeat.
pub struct List<'a> {
    entries: &'a [[u8; 4]],
    index_block: usize,
}

/// What [`List::new`] needs for a list that cannot be used as it is given.
pub struct Room<'a> {
    entries: &'a mut [[u8; 4]],
    /// A bit for each value of an entry. Only the words that a list names are ever touched.
    marks: &'a mut [u64],
}

impl<'a> Room<'a> {
    pub fn new(workspace: &mut Workspace<'a>, spec: &Spec) -> Self {
        let (entries, values) = spec
            .key_lists
            .map_or((0, 0), |lists| (lists.entries, MAX_KEYS.div_ceil(lists.index_block) + 1));
        Self { entries: workspace.take(entries), marks: workspace.take(values.div_ceil(64)) }
    }
}

impl<'a> List<'a> {
    /// The list of `query`, of which only `places` will be read.
    pub fn new(
        call: &Call<'a>,
        (query, kv_head): (&Query, usize),
        places: &Range<usize>,
        room: Room<'a>,
    ) -> Option<Self> {
        let KeyLists { index_block, .. } = call.spec.key_lists?;
        let given = Self { entries: query.list(call, kv_head), index_block };
        let entries = match call.spec.invariant {
            true => given.sorted(call, query, room.entries),
            false => given.without_repeats(query, places, room),
        };
        Some(Self { entries, index_block })
    }

    /// An invariant row must not depend on its list's order or padding, so that list is sorted,
    /// without the entries that the token does not see.
    fn sorted(&self, call: &Call<'_>, query: &Query, room: &'a mut [[u8; 4]]) -> &'a [[u8; 4]] {
        let is_seen = |&&entry: &&[u8; 4]| {
            let keys = overlap(&self.keys_of(entry), &query.keys());
            let next_range = query.ranges_after(call, keys.start).and_then(<[_]>::first);
            !keys.is_empty() && next_range.is_none_or(|range| (range.start as usize) < keys.end)
        };
        let seen = self.entries.iter().filter(is_seen);
        let len = room.iter_mut().zip(seen).map(|(to, &entry)| *to = entry).count();
        room[..len].sort_unstable_by_key(|&entry| u32::from_le_bytes(entry));
        let mut distinct = len.min(1);
        for index in 1..len {
            room[distinct] = room[index];
            distinct += usize::from(room[index] != room[distinct - 1]);
        }
        &room[..distinct]
    }

    /// The entries up to the end of `places`, within which only a value's first entry is kept.
    fn without_repeats(
        &self,
        query: &Query,
        places: &Range<usize>,
        room: Room<'a>,
    ) -> &'a [[u8; 4]] {
        let end = places.end.div_ceil(self.index_block).min(self.entries.len());
        let (entries, start) = (&self.entries[..end], end.min(places.start / self.index_block));
        // All the values that name no key share one mark.
        let past = query.keys().end.div_ceil(self.index_block);
        let marks = &mut room.marks[..=past / 64];
        let mark_of = |&entry: &[u8; 4]| {
            let value = past.min(u32::from_le_bytes(entry) as usize);
            (value / 64, 1 << (value % 64))
        };
        match marks.len() <= 8 * (end - start) {
            true => marks.fill(0),
            false => entries[start..].iter().for_each(|entry| marks[mark_of(entry).0] = 0),
        }
        entries[..start].iter().map(mark_of).for_each(|(word, bit)| marks[word] |= bit);
        for (to, entry) in room.entries[start..end].iter_mut().zip(&entries[start..]) {
            let (word, bit) = mark_of(entry);
            *to = if marks[word] & bit == 0 { *entry } else { NO_ENTRY };
            marks[word] |= bit;
        }
        &room.entries[..end]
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
