//! Cuts a wave into pieces whose inputs can each be bound in place or staged.
//!
//! A wave is one piece if bindings hold all its inputs. If not, it goes a run at a time, and a run
//! is halved until its stages are small enough. A piece is made of whole items, so no result
//! depends on the cuts.

use std::{array, ops::Range};

use heedful_hal::{
    View,
    wgpu::{WgpuLimits, WgpuMemory},
};

use super::{
    bindings::{BIAS, K, K_SCALES, LISTS, MASK, PerInput, Q, STATES, V, V_SCALES, bindings},
    input::{By, Gather, Input, KeyTable, Part},
    records::{Run, Wave, hull},
};
use crate::Spec;

/// Some of a wave's items, for some of the KV heads.
pub struct Piece {
    pub items: Range<usize>,
    pub kv_heads: Range<usize>,
}

/// One wave with one layer's inputs.
pub struct WaveInputs<'a> {
    pub spec: &'a Spec,
    pub wave: &'a Wave,
    pub list: View<'a, WgpuMemory>,
    pub inputs: PerInput<Input<'a>>,
}

impl<'a> WaveInputs<'a> {
    /// The keys that each of the layer's lists has room for, which may be fewer than were planned.
    pub fn list_places(&self) -> usize {
        let lists = self.spec.key_lists.zip(self.inputs[LISTS]);
        lists.map_or(0, |(size, lists)| lists.shape[3] * size.index_block)
    }

    /// What the whole wave reads of each input that has no binding.
    pub fn spilled_parts(&self) -> Vec<(usize, Part<'a>)> {
        let (tokens, kv_heads) = (0..self.wave.tokens.len(), 0..self.spec.kv_heads);
        let inputs = self.inputs.into_iter().zip(bindings(self.spec)).enumerate();
        let spilled = inputs.filter(|(_, (_, binding))| *binding == Some(STATES));
        let part = |index, input| (index, self.for_tokens(index, input, &tokens, &kv_heads, 0..0));
        spilled.filter_map(|(index, (input, _))| Some(part(index, input?))).collect()
    }

    /// Each piece, and what it reads of the inputs that have bindings.
    pub fn pieces(&self, limits: &WgpuLimits) -> Vec<(Piece, PerInput<Part<'a>>)> {
        let all_heads = |items| Piece { items, kv_heads: 0..self.spec.kv_heads };
        let whole = self.bound_inputs().map(|input| input.map(Input::whole));
        if whole.iter().flatten().all(|part| part.in_place(limits).is_some()) {
            return vec![(all_heads(0..self.wave.items.len()), whole)];
        }
        let mut pieces = Vec::new();
        for run in &self.wave.runs {
            let mut pending = vec![all_heads(run.items.clone())];
            while let Some(piece) = pending.pop() {
                let parts = self.parts(run, &piece);
                match self.halves(&piece, &parts, limits) {
                    Some(halves) => pending.extend(halves),
                    None => pieces.push((piece, parts)),
                }
            }
        }
        pieces
    }

    fn bound_inputs(&self) -> PerInput<Input<'a>> {
        let bindings = bindings(self.spec);
        array::from_fn(|index| self.inputs[index].filter(|_| bindings[index] != Some(STATES)))
    }

    /// What a piece of one run reads.
    fn parts(&self, run: &Run, Piece { items, kv_heads }: &Piece) -> PerInput<Part<'a>> {
        let items = &self.wave.items[items.clone()];
        let tokens = hull(items.iter().map(|item| item.tokens(self.spec.group_size())));
        let places = hull(items.iter().map(|item| item.keys()));
        let table = KeyTable {
            row: items[0].key_row,
            index: self.wave.key_index(&items[0], self.spec.page_size.is_some()),
            page_size: self.spec.page_size.unwrap_or(0) as u32,
        };
        // Only the device knows which keys a list names, so it is copied by that list.
        let (keys, by, axes) = match self.spec.key_lists {
            None => (places.clone(), By::Key(table), [0..1, places]),
            Some(lists) => {
                let places = places.start..places.end.min(self.list_places()).max(places.start);
                (run.keys.clone(), By::List(table, lists.index_block), [tokens.clone(), places])
            }
        };
        let [rows, in_row] = self.bounds_of_keys(run, table, &keys);
        let gather = Some(Gather { by, table: self.list, axes, lists: None });

        let inputs = self.bound_inputs();
        array::from_fn(|index| {
            let input = inputs[index]?;
            if ![K, V, K_SCALES, V_SCALES].contains(&index) {
                return Some(self.for_tokens(index, input, &tokens, kv_heads, keys.clone()));
            }
            let region = [rows.clone(), in_row.clone(), kv_heads.clone(), 0..input.shape[3]];
            Some(Part { input, region, gather: gather.clone() })
        })
    }

    /// The indices along the first two axes of K that hold `keys`.
    fn bounds_of_keys(&self, run: &Run, table: KeyTable, keys: &Range<usize>) -> [Range<usize>; 2] {
        let Some(size) = self.spec.page_size else {
            let (row, first) = (table.row as usize, table.index as usize);
            return [row..row + 1, first + keys.start..first + keys.end];
        };
        let column = |key: usize| key / size - run.keys.start / size;
        let pages = &self.wave.tables[run.pages.clone()][column(keys.start)..=column(keys.end - 1)];
        [hull(pages.iter().map(|&page| page as usize..page as usize + 1)), 0..size]
    }

    /// What some of the wave's tokens read of an input that is not indexed as K is.
    fn for_tokens(
        &self,
        index: usize,
        input: Input<'a>,
        tokens: &Range<usize>,
        kv_heads: &Range<usize>,
        keys: Range<usize>,
    ) -> Part<'a> {
        let group = self.spec.group_size();
        let q_heads = kv_heads.start * group..kv_heads.end * group;
        let (heads, columns) = match index {
            LISTS => (kv_heads.clone(), 0..input.shape[3]),
            Q => (q_heads, 0..input.shape[3]),
            MASK | BIAS => (q_heads, keys),
            _ => return input.whole(),
        };
        let records = self.wave.tokens[tokens.clone()].iter();
        let just = |index: u32| index as usize..index as usize + 1;
        let rows = hull(records.clone().map(|token| just(token.row)));
        let region = [rows, hull(records.map(|token| just(token.index))), heads, columns];
        let axes = [0..1, tokens.clone()];
        Part {
            input,
            region,
            gather: Some(Gather { by: By::Token, table: self.list, axes, lists: None }),
        }
    }

    /// Cuts a piece that would need too large a stage, if it can be cut.
    fn halves(
        &self,
        Piece { items, kv_heads }: &Piece,
        parts: &PerInput<Part<'_>>,
        limits: &WgpuLimits,
    ) -> Option<[Piece; 2]> {
        let affordable = |parts: &[Option<Part<'_>>]| {
            parts.iter().flatten().all(|part| part.is_affordable(limits))
        };
        if affordable(parts) {
            return None;
        }
        // The tiles of one split read the same keys, so parting them would only copy those twice.
        let [first, last] = [items.start, items.end - 1].map(|item| self.wave.items[item].split());
        let share_keys = first == last && self.spec.key_lists.is_none();
        let prefers_heads = items.len() == 1 || (share_keys && !affordable(&parts[K..=V_SCALES]));
        let halve = |Range { start, end }: Range<usize>| {
            [start..start.midpoint(end), start.midpoint(end)..end]
        };
        if prefers_heads && kv_heads.len() > 1 {
            return Some(
                halve(kv_heads.clone()).map(|kv_heads| Piece { items: items.clone(), kv_heads }),
            );
        }
        (items.len() > 1)
            .then(|| halve(items.clone()).map(|items| Piece { items, kv_heads: kv_heads.clone() }))
    }
}
