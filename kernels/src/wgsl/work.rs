//! Cuts a batch into waves of work items. `work.wgsl` reads the records.
//!
//! How a sequence is tiled and split depends on it and the spec alone. Its batch-mates and the
//! bucket decide only which wave a tile is in, and that changes no bit.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use heedful_hal::wgpu::WgpuLimits;

use super::{
    scratch::scratch_budget,
    tiling::{QUAD_BYTES, state_quads},
};
use crate::{CheckedBatch, CheckedSequence, KernelKey, Spec, Tile};

/// A sequence's keys are split until it alone has about this many workgroups.
const WORKGROUPS_WANTED: usize = 256;

/// Reduce joins a row's splits one after another, so there are no more than this by choice.
const MAX_SPLITS_WANTED: usize = 64;

/// A shorter split would spend its time on its state. A longer one would hold the GPU for long,
/// lose precision in its running sums, and might not fit a stage.
const SPLIT_KEYS: Range<usize> = 256..8192;

const MAX_WAVE_TOKENS: usize = 1 << 16;

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Token {
    row: u32,
    index: u32,
    key_start: u32,
    key_end: u32,
    nearest_key: u32,
    gap: f32,
    first_slot: u32,
    slots: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    first_token: u32,
    pub first_member: u32,
    pub rows: u32,
    pub key_start: u32,
    pub key_end: u32,
    pub split_keys: u32,
    pub query_row: u32,
    pub query_index: u32,
    pub key_row: u32,
    /// With a cache this may have wrapped, since the table starts at the first page that is seen.
    pub key_index: u32,
}

/// As much of a step as one launch of one kernel takes.
#[derive(Debug, Default)]
pub struct Wave {
    pub tokens: Vec<Token>,
    pub pages: Vec<u32>,
    pub items: Vec<Item>,
    /// The items of each sequence, split after split.
    pub sequences: Vec<Range<usize>>,
    /// Sets of states, one for each token and split that it sees.
    pub slots: usize,
}

/// How many tokens one launch of an attention kernel takes.
pub fn token_capacity(key: &KernelKey, limits: &WgpuLimits) -> usize {
    let fits_list = limits.binding_bytes / 8 / size_of::<Token>();
    key.bucket.tokens.max(key.bucket.seqs).min(MAX_WAVE_TOKENS).min(fits_list).max(key.tile.rows)
}

pub fn slot_bytes(spec: &Spec) -> usize {
    spec.q_heads * state_quads(spec) * QUAD_BYTES
}

/// The waves in which the kernel that `key` names serves `sequences`.
pub fn waves<'a>(
    key: &KernelKey,
    limits: &WgpuLimits,
    batch: &CheckedBatch,
    sequences: impl Iterator<Item = &'a CheckedSequence>,
) -> Vec<Wave> {
    let capacity = token_capacity(key, limits);
    let max_slots = (scratch_budget(limits) / slot_bytes(&key.spec)).max(1);
    let max_pages = limits.binding_bytes / 8 / size_of::<u32>();
    let (mut waves, mut wave) = (Vec::new(), Wave::default());
    for sequence in sequences {
        let cuts = Cuts::new(key, batch, sequence, max_slots);
        let mut first = 0;
        for start in (0..sequence.queries.len).step_by(cuts.block_tokens) {
            let block = start..sequence.queries.len.min(start + cuts.block_tokens);
            let slots: usize =
                block.clone().map(|query| cuts.splits(&cuts.keys(query)).len()).sum();
            // A token with no keys takes no slot, but counts as one so that waves stay bounded.
            let is_full = wave.tokens.len() + block.len() > capacity
                || wave.slots.max(wave.tokens.len()) + slots.max(block.len()) > max_slots
                || wave.pages.len() > max_pages;
            if is_full && !wave.tokens.is_empty() {
                cuts.add_items(&mut wave, first..start);
                waves.push(std::mem::take(&mut wave));
                first = start;
            }
            block.for_each(|query| cuts.add_token(&mut wave, query));
        }
        cuts.add_items(&mut wave, first..sequence.queries.len);
    }
    waves.extend((!wave.tokens.is_empty()).then_some(wave));
    waves
}

/// Where one sequence's rows and keys are cut.
struct Cuts<'a> {
    spec: &'a Spec,
    tile: Tile,
    batch: &'a CheckedBatch,
    sequence: &'a CheckedSequence,
    split_keys: usize,
    /// Tiles never cross a multiple of this many tokens, so a wave may end at any such multiple.
    block_tokens: usize,
}

impl<'a> Cuts<'a> {
    fn new(
        KernelKey { spec, tile, .. }: &'a KernelKey,
        batch: &'a CheckedBatch,
        sequence: &'a CheckedSequence,
        max_slots: usize,
    ) -> Self {
        let (group, keys) = (spec.group_size(), sequence.visible.len());
        let workgroups = (sequence.queries.len * group).div_ceil(tile.rows) * spec.kv_heads;
        let wanted = (WORKGROUPS_WANTED / workgroups.max(1)).clamp(1, MAX_SPLITS_WANTED);
        let split_keys = keys.div_ceil(wanted).clamp(SPLIT_KEYS.start, SPLIT_KEYS.end);
        let split_keys = split_keys.next_multiple_of(tile.keys);

        let fills_tiles = |tokens: &usize| (tokens * group).is_multiple_of(tile.rows);
        let whole_tiles = (1..tile.rows).find(fills_tiles).unwrap_or(tile.rows);
        let block_tokens = whole_tiles.min(max_slots / keys.div_ceil(split_keys).max(1)).max(1);
        Self { spec, tile: *tile, batch, sequence, split_keys, block_tokens }
    }

    fn keys(&self, query: usize) -> Range<usize> {
        self.sequence.visible_keys(&self.batch.mask, query)
    }

    /// The keys that any of `queries` sees.
    fn keys_of(&self, queries: &Range<usize>) -> Range<usize> {
        self.keys(queries.start).start..self.keys(queries.end - 1).end
    }

    /// The splits that hold `keys`.
    fn splits(&self, keys: &Range<usize>) -> Range<usize> {
        if keys.is_empty() {
            return 0..0;
        }
        let origin = self.sequence.visible.start;
        (keys.start - origin) / self.split_keys..(keys.end - origin).div_ceil(self.split_keys)
    }

    fn add_token(&self, wave: &mut Wave, query: usize) {
        let (keys, (nearest, gap)) = (self.keys(query), self.sequence.nearest_key(query));
        let slots = self.splits(&keys).len();
        wave.tokens.push(Token {
            row: self.sequence.queries.row as u32,
            index: (self.sequence.queries.start + query) as u32,
            key_start: keys.start as u32,
            key_end: keys.end as u32,
            nearest_key: nearest as u32,
            gap: gap as f32,
            first_slot: wave.slots as u32,
            slots: slots as u32,
        });
        wave.slots += slots;
    }

    /// Adds the items of `queries`, which are the last tokens that the wave was given.
    fn add_items(&self, wave: &mut Wave, queries: Range<usize>) {
        if queries.is_empty() || self.keys_of(&queries).is_empty() {
            return;
        }
        let key_index = self.place_keys(wave, self.keys_of(&queries));
        let (first_item, group) = (wave.items.len(), self.spec.group_size());
        // Later tiles see more keys, so they are started first.
        for start in queries.clone().step_by(self.block_tokens).rev() {
            let end = queries.end.min(start + self.block_tokens) * group;
            for first_row in (start * group..end).step_by(self.tile.rows) {
                let rows = self.tile.rows.min(end - first_row);
                let tokens = first_row / group..(first_row + rows).div_ceil(group);
                let keys = self.keys_of(&tokens);
                wave.items.extend(self.splits(&keys).map(|split| {
                    let split_start = self.sequence.visible.start + split * self.split_keys;
                    Item {
                        first_token: (wave.tokens.len() - (queries.end - tokens.start)) as u32,
                        first_member: (first_row % group) as u32,
                        rows: rows as u32,
                        key_start: keys.start.max(split_start) as u32,
                        key_end: keys.end.min(split_start + self.split_keys) as u32,
                        split_keys: self.split_keys as u32,
                        query_row: self.sequence.queries.row as u32,
                        query_index: (self.sequence.queries.start + tokens.start) as u32,
                        key_row: self.sequence.keys.row as u32,
                        key_index,
                    }
                }));
            }
        }
        // Workgroups that run together then read the same keys.
        let split_of =
            |item: &Item| (item.key_start as usize - self.sequence.visible.start) / self.split_keys;
        wave.items[first_item..].sort_by_key(split_of);
        wave.sequences.push(first_item..wave.items.len());
    }

    /// Gives the wave the pages of `keys`, if there are pages, and returns an item's `key_index`.
    fn place_keys(&self, wave: &mut Wave, keys: Range<usize>) -> u32 {
        let Some(page_size) = self.spec.page_size else {
            return self.sequence.keys.start as u32;
        };
        let columns = keys.start / page_size..keys.end.div_ceil(page_size);
        let key_index = wave.pages.len().wrapping_sub(columns.start) as u32;
        let table = &self.batch.pages[self.sequence.pages.clone()];
        let skipped = columns.start - self.sequence.visible.start / page_size;
        wave.pages.extend(&table[skipped..][..columns.len()]);
        key_index
    }
}
