//! Lowers a checked batch to the work lists that `shaders/cuda/step.cuh` describes.

use std::{cmp::Reverse, ops::Range};

use bytemuck::{Pod, Zeroable};

use super::schedule::Decoding;
use crate::{CheckedBatch, CheckedSequence, Mask, Spec};

/// What one token sees.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Query {
    first_key: i32,
    end_key: i32,
    nearest_key: i32,
    gap: f32,
}

/// Consecutive rows of one sequence, and a range of its keys.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Work {
    q_row: i32,
    first_token: i32,
    first_query: i32,
    first_head: i32,
    rows: i32,
    first_key: i32,
    end_key: i32,
    first_common_key: i32,
    end_common_key: i32,
    key_row: i32,
    key_base: i32,
    partial: i32,
}

/// The lists of one step, whose memory is kept for the next.
#[derive(Debug)]
pub struct WorkLists {
    pub queries: Vec<Query>,
    pub prefill: Vec<Work>,
    pub decode: Vec<Work>,
    /// One for each row whose keys are split. Its keys are the range of its states, and its
    /// `partial` is its row within each.
    pub reduce: Vec<Work>,
    /// How many splits leave a state.
    pub partials: usize,
    spec: Spec,
    decoding: Decoding,
    prefill_rows: usize,
    decode_rows: usize,
}

impl WorkLists {
    pub fn new(spec: Spec, decoding: Decoding, prefill_rows: usize, decode_rows: usize) -> Self {
        let (queries, prefill, decode, reduce, partials) = Default::default();
        Self {
            queries,
            prefill,
            decode,
            reduce,
            partials,
            spec,
            decoding,
            prefill_rows,
            decode_rows,
        }
    }

    pub fn fill(&mut self, batch: &CheckedBatch) {
        self.queries.clear();
        self.prefill.clear();
        self.decode.clear();
        self.reduce.clear();
        self.partials = 0;
        for sequence in batch.sequences.iter().filter(|sequence| sequence.queries.len > 0) {
            let first_query = self.queries.len();
            self.add_queries(sequence, &batch.mask);
            if sequence.queries.len <= self.decoding.max_tokens {
                self.add_decode(sequence, first_query);
            } else {
                for rows in self.row_tiles(sequence, self.prefill_rows) {
                    self.prefill.push(self.work(sequence, first_query, rows));
                }
            }
        }
        // Blocks start in order, so the longest go first and the short ones fill the gaps.
        for list in [&mut self.prefill, &mut self.decode] {
            list.sort_by_key(|work| Reverse(work.end_key - work.first_key));
        }
    }

    fn add_queries(&mut self, sequence: &CheckedSequence, mask: &Mask) {
        self.queries.extend((0..sequence.queries.len).map(|token| {
            let (keys, (nearest, gap)) =
                (sequence.visible_keys(mask, token), sequence.nearest_key(token));
            let [first_key, end_key, nearest_key] =
                [keys.start, keys.end, nearest].map(|i| i as i32);
            Query { first_key, end_key, nearest_key, gap: gap as f32 }
        }));
    }

    fn add_decode(&mut self, sequence: &CheckedSequence, first_query: usize) {
        let (decoding, first_partial) = (self.decoding, self.partials as i32);
        let count = decoding.splits(&sequence.visible).len();
        for rows in self.row_tiles(sequence, self.decode_rows) {
            let whole = self.work(sequence, first_query, rows);
            if count == 1 {
                self.decode.push(whole);
                continue;
            }
            let splits = decoding.splits(&sequence.visible).zip(first_partial..);
            self.decode.extend(splits.map(|(keys, partial)| Work {
                first_key: keys.start as i32,
                end_key: keys.end as i32,
                end_common_key: whole.end_common_key.min(keys.end as i32),
                partial,
                ..whole
            }));
        }
        if count > 1 {
            self.partials += count;
            for row in self.row_tiles(sequence, 1) {
                let (first_key, end_key) = (first_partial, self.partials as i32);
                let (partial, work) = (row.start as i32, self.work(sequence, first_query, row));
                self.reduce.push(Work { first_key, end_key, partial, ..work });
            }
        }
    }

    fn row_tiles(
        &self,
        sequence: &CheckedSequence,
        tile_rows: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = sequence.queries.len * self.spec.group_size();
        (0..rows).step_by(tile_rows).map(move |first| first..rows.min(first + tile_rows))
    }

    /// Some rows of a sequence, with every key that one of them sees.
    fn work(&self, sequence: &CheckedSequence, first_query: usize, rows: Range<usize>) -> Work {
        let group = self.spec.group_size();
        let (first_token, last_token) = (rows.start / group, (rows.end - 1) / group);
        let [first, last] = [first_token, last_token].map(|i| self.queries[first_query + i]);
        let key_base = match self.spec.page_size {
            Some(size) => sequence.pages.start as i32 - (sequence.visible.start / size) as i32,
            None => sequence.keys.start as i32,
        };
        Work {
            q_row: sequence.queries.row as i32,
            first_token: (sequence.queries.start + first_token) as i32,
            first_query: (first_query + first_token) as i32,
            first_head: (rows.start % group) as i32,
            rows: rows.len() as i32,
            first_key: first.first_key,
            end_key: last.end_key,
            first_common_key: last.first_key,
            end_common_key: first.end_key,
            key_row: sequence.keys.row as i32,
            key_base,
            partial: -1,
        }
    }
}
