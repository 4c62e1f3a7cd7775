//! A group of keys, which decode reads for all its heads before the next, and the rows that read it.

use std::ops::Range;

use crate::cpu::{
    format::{Offsets, Stored},
    leaf::LEAF_KEYS,
    lookahead::LINE_BYTES,
    simd::Simd,
};

/// The keys of a group: the commonest page size.
pub const GROUP_KEYS: usize = 16;

/// The floats from one row of scores to the next. A spare cache line spreads a column over L1's sets.
pub const SCORE_STRIDE: usize = LEAF_KEYS + LINE_BYTES / size_of::<f32>();

/// The keys of a whole group, four by four.
pub type Quads = [[Offsets; 4]; GROUP_KEYS / 4];

/// Some heads of up to [`GROUP_KEYS`] slots of K or of V.
pub struct Group<'a> {
    pub tensor: &'a Stored<'a>,
    pub heads: Range<usize>,
    /// The rows of each head.
    pub head_rows: usize,
    pub first_slot: usize,
    pub quads: &'a [[Offsets; 4]],
    /// The group that is read next, and so is prefetched now.
    pub ahead: Ahead<'a>,
}

/// Where the rows of a group are.
#[derive(Clone, Copy)]
pub struct Ahead<'a> {
    /// The address that the offsets of KV head 0 count from.
    pub start: usize,
    pub head_stride: usize,
    pub row_bytes: usize,
    pub quads: &'a Quads,
}

/// The rows that read a group, head after head.
pub struct Rows<'a, S: Simd> {
    /// For K the queries, and for V the sums of values.
    pub vectors: &'a mut [S::Vector],
    pub stride: usize,
    /// For K the scores to write, and for V the weights.
    pub scores: &'a mut [S::Vector],
}

impl<S: Simd> Rows<'_, S> {
    /// Those from `row` on.
    #[inline(always)]
    pub fn from(&mut self, row: usize) -> Rows<'_, S> {
        let scores = &mut self.scores[row * SCORE_STRIDE / S::LANES..];
        Rows { vectors: &mut self.vectors[row * self.stride..], stride: self.stride, scores }
    }
}
