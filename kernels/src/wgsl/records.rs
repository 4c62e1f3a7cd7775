//! A wave's work list, as `work.wgsl` reads it.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Token {
    pub row: u32,
    pub index: u32,
    pub key_start: u32,
    pub key_end: u32,
    pub gaps_at: u32,
    pub gaps: u32,
    pub nearest_key: u32,
    pub distance: f32,
    pub first_slot: u32,
    pub slots: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    pub first_token: u32,
    pub first_head: u32,
    pub rows: u32,
    pub key_start: u32,
    pub key_end: u32,
    pub origin: u32,
    pub split_shift: u32,
    pub key_row: u32,
    /// With a cache this may have wrapped, since the table starts at the first page that is seen.
    pub key_index: u32,
}

impl Item {
    pub fn tokens(&self, group_size: usize) -> Range<usize> {
        let first = self.first_token as usize;
        first..first + ((self.first_head + self.rows) as usize).div_ceil(group_size)
    }

    pub fn keys(&self) -> Range<usize> {
        self.key_start as usize..self.key_end as usize
    }

    pub fn split(&self) -> u32 {
        (self.origin + self.key_start) >> self.split_shift
    }
}

/// The items of one job in one wave, split after split. They all find their keys in the same way.
#[derive(Debug)]
pub struct Run {
    pub items: Range<usize>,
    /// All that its tokens see by position.
    pub keys: Range<usize>,
    /// Where the pages of those keys are among the wave's tables.
    pub pages: Range<usize>,
}

/// As much of a step as one kernel serves before the states are reduced.
#[derive(Debug, Default)]
pub struct Wave {
    pub tokens: Vec<Token>,
    /// The list has room for this many tokens before its items.
    pub token_room: usize,
    pub items: Vec<Item>,
    /// Pages, and the gaps between key ranges.
    pub tables: Vec<u32>,
    pub runs: Vec<Run>,
    /// Sets of states, one for each token and split that it sees.
    pub slots: usize,
}

impl Wave {
    /// The word of the list where the items start.
    pub fn items_at(&self) -> usize {
        self.token_room * size_of::<Token>() / size_of::<u32>()
    }

    /// The list, in which what points into the tables counts from the list's start.
    pub fn words(&self, is_paged: bool) -> Vec<u32> {
        let tables_at = self.tables_at();
        let moved = |token: &Token| Token { gaps_at: token.gaps_at + tables_at, ..*token };
        let mut words = Vec::with_capacity(tables_at as usize + self.tables.len());
        words.extend(self.tokens.iter().map(moved).flat_map(bytemuck::cast::<_, [u32; 10]>));
        words.resize(self.items_at(), 0);
        let moved = |item: &Item| Item { key_index: self.key_index(item, is_paged), ..*item };
        words.extend(self.items.iter().map(moved).flat_map(bytemuck::cast::<_, [u32; 9]>));
        words.extend(&self.tables);
        words
    }

    /// An item's `key_index` in the list.
    pub fn key_index(&self, item: &Item, is_paged: bool) -> u32 {
        item.key_index.wrapping_add(if is_paged { self.tables_at() } else { 0 })
    }

    fn tables_at(&self) -> u32 {
        (self.items_at() + size_of_val(&*self.items) / size_of::<u32>()) as u32
    }
}

/// The least range that holds all of `ranges`, or an empty one if there are none.
pub fn hull(ranges: impl IntoIterator<Item = Range<usize>>) -> Range<usize> {
    let joined = ranges.into_iter().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    joined.unwrap_or_default()
}
