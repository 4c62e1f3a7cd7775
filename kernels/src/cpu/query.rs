//! One row of a block: where its query is, what it sees, and where its result goes.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{call::Call, element::widen_each, format::padded_vectors, simd::Simd};
use crate::{CheckedSequence, work::Row};

/// Stands for a result that goes to the output.
const NO_PARTIAL: usize = usize::MAX;

/// A row, for whichever KV head a block is at. With all fields zero, it sees nothing.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Query {
    sequence: usize,
    /// Its token's index among its sequence's new ones.
    query: usize,
    /// Its token's place in Q, the outputs, the mask, the bias and the key lists.
    token: [usize; 2],
    /// Its query head, counted from the first of the block's current KV head.
    head: usize,
    partial: usize,
    /// It sees no key outside these.
    keys: [u32; 2],
    /// Whether its key ranges leave a gap in `keys`.
    has_gaps: u16,
    /// Whether the mask or the bias may hide one of `keys`.
    has_holes: u16,
    /// Whether the bias may have anything but zeros for the keys that it shows.
    has_bias: u32,
}

impl Query {
    /// The query of `row`, which is to attend to no key outside `keys`.
    pub fn new(call: &Call<'_>, row: Row, keys: &Range<usize>) -> Self {
        let sequence = &call.batch.sequences[row.sequence];
        let mut ranges = call.batch.ranges_of(sequence, row.query);
        let (first, last) = (ranges.next().unwrap_or(0..0), ranges.next_back());
        let mut start = first.start.max(keys.start) as u32;
        let mut end = last.as_ref().unwrap_or(&first).end.min(keys.end) as u32;
        let (mut has_holes, mut has_bias) = (call.spec.mask || call.spec.bias, call.spec.bias);
        if let Some(bounds) = call.bounds.get(sequence.first_query + row.query) {
            (start, end) = (start.max(bounds.start), end.min(bounds.end));
            (has_holes, has_bias) = (bounds.has_holes != 0, bounds.has_bias != 0);
        }
        Self {
            sequence: row.sequence,
            query: row.query,
            token: [sequence.queries.row, sequence.queries.start + row.query],
            head: row.head,
            partial: row.partial.unwrap_or(NO_PARTIAL),
            keys: [start, end.max(start)],
            has_gaps: last.is_some().into(),
            has_holes: has_holes.into(),
            has_bias: has_bias.into(),
        }
    }

    /// Fills `queries` with those of `rows`, working out what a token sees just once.
    pub fn fill(
        queries: &mut [Self],
        call: &Call<'_>,
        rows: impl Iterator<Item = Row>,
        keys: &Range<usize>,
    ) {
        let mut before: Option<Self> = None;
        for (query, row) in queries.iter_mut().zip(rows) {
            *query = match before.filter(|_| row.head > 0) {
                Some(same) => {
                    Self { head: row.head, partial: row.partial.unwrap_or(NO_PARTIAL), ..same }
                }
                None => Self::new(call, row, keys),
            };
            before = Some(*query);
        }
    }

    /// The same row of a KV head that comes `kv_heads` later.
    #[inline(always)]
    pub fn moved(self, call: &Call<'_>, kv_heads: usize) -> Self {
        let partial = self.partial.saturating_add(kv_heads * call.schedule.work.partials);
        Self { head: self.head + kv_heads * call.group_size, partial, ..self }
    }

    #[inline(always)]
    pub fn sequence<'a>(&self, call: &Call<'a>) -> &'a CheckedSequence {
        &call.batch.sequences[self.sequence]
    }

    /// Its place in Q, the outputs, the mask and the bias. The last index is its query head.
    #[inline(always)]
    pub fn index(&self, call: &Call<'_>, kv_head: usize) -> [usize; 3] {
        [self.token[0], self.token[1], kv_head * call.group_size + self.head]
    }

    /// Its token's key list.
    pub fn list<'a>(&self, call: &Call<'a>, kv_head: usize) -> &'a [[u8; 4]] {
        if call.key_indices.layout.row_bytes == 0 {
            return &[];
        }
        call.key_indices.row([self.token[0], self.token[1], kv_head]).as_chunks().0
    }

    /// Which partial result it leaves, unless it writes the output.
    #[inline(always)]
    pub fn partial(&self, call: &Call<'_>, kv_head: usize) -> Option<usize> {
        let per_head = call.schedule.work.partials;
        (self.partial != NO_PARTIAL).then(|| kv_head * per_head + self.partial)
    }

    /// As [`CheckedSequence::nearest_key`] gives it.
    #[inline(always)]
    pub fn nearest_key(&self, call: &Call<'_>) -> (usize, u64) {
        self.sequence(call).nearest_key(self.query)
    }

    #[inline(always)]
    pub fn keys(&self) -> Range<usize> {
        self.keys[0] as usize..self.keys[1] as usize
    }

    /// Its key ranges that end after `key`, if they leave a gap in [`keys`](Self::keys).
    #[inline(always)]
    pub fn ranges_after<'a>(&self, call: &Call<'a>, key: usize) -> Option<&'a [Range<u32>]> {
        (self.has_gaps != 0).then(|| {
            let starts =
                &call.batch.key_range_starts[self.sequence(call).first_query + self.query..];
            let ranges = &call.batch.key_ranges[starts[0]..starts[1]];
            &ranges[ranges.partition_point(|keys| keys.end as usize <= key)..]
        })
    }

    /// Whether it sees every one of [`keys`](Self::keys).
    #[inline(always)]
    pub fn is_solid(&self) -> bool {
        self.has_gaps == 0 && self.has_holes == 0
    }

    #[inline(always)]
    pub fn has_holes(&self) -> bool {
        self.has_holes != 0
    }

    #[inline(always)]
    pub fn has_bias(&self) -> bool {
        self.has_bias != 0
    }

    /// Whether it is a row of the same token as `other`, and bounded alike.
    #[inline(always)]
    pub fn has_token_of(&self, other: &Self) -> bool {
        (self.token, self.keys) == (other.token, other.keys)
    }

    /// Widens it, times `scale`, into every `stride`th of `to`, and fills the last block with zeros.
    #[inline(always)]
    pub fn widen<S: Simd>(
        &self,
        simd: S,
        call: &Call<'_>,
        (kv_head, scale): (usize, f32),
        (to, stride): (&mut [S::Vector], usize),
    ) {
        let (row, dim) = (call.q.row(self.index(call, kv_head)), call.spec.head_dim);
        widen_each(
            simd,
            call.spec.dtype,
            row,
            #[inline(always)]
            |index, vector| to[index * stride] = simd.mul(vector, simd.splat(scale)),
        );
        for index in dim.div_ceil(S::LANES)..padded_vectors::<S>(dim) {
            to[index * stride] = simd.zero();
        }
    }
}
