//! A split's keys in K or in V, wherever their pages are.

use std::{marker::PhantomData, ops::Range};

use crate::cpu::{call::Call, element::Element, lookahead::Run, rows::Rows, simd::Simd};

/// Keys that are read for all heads before the next: the commonest page size.
pub const GROUP_KEYS: usize = 16;

/// The most keys in a split.
pub const MAX_SPLIT_KEYS: usize = 1024;

/// The rows of a block's heads and keys, which are known to lie within the tensor.
pub struct Split<'a> {
    tensor: &'a Rows<'a>,
    heads: Range<usize>,
    keys: usize,
    /// Where head 0 of each key lies. The last group is filled out with its last key, so that
    /// kernels can take several keys at a time without reading a slot that may hold anything.
    offsets: &'a [[usize; GROUP_KEYS]],
}

/// One head of one group of a [`Split`].
pub struct Group<'a> {
    base: *const u8,
    offsets: &'a [usize; GROUP_KEYS],
    pub row_bytes: usize,
    /// The group's keys, counted from the first of the split.
    pub keys: Range<usize>,
}

/// One row of a [`Group`].
#[derive(Clone, Copy)]
pub struct KeyRow<'a> {
    start: *const u8,
    bytes: usize,
    tensor: PhantomData<&'a [u8]>,
}

impl<'a> Split<'a> {
    pub fn new(call: &Call<'_>, tensor: &'a Rows<'a>, offsets: &'a mut [usize]) -> Self {
        let (heads, keys) = (call.work.kv_heads.clone(), call.work.keys.len());
        let offsets = &mut offsets[..keys.next_multiple_of(GROUP_KEYS)];
        let (real, filler) = offsets.split_at_mut(keys);
        call.locate(&tensor.layout, call.work.keys.start, real);
        if let Some(&last) = real.last() {
            filler.fill(last);
            let highest = real.iter().copied().fold(0, usize::max);
            let end =
                highest + tensor.layout.offset([0, 0, heads.end - 1]) + tensor.layout.row_bytes;
            assert!(end <= tensor.bytes.len());
        }
        Self { tensor, heads, keys, offsets: offsets.as_chunks().0 }
    }

    pub fn groups(&self) -> usize {
        self.offsets.len()
    }

    /// The bytes of one group, over all the block's heads.
    pub fn group_bytes(&self) -> usize {
        GROUP_KEYS * self.heads.len() * self.tensor.layout.row_bytes
    }

    /// One group of keys, for each of the block's heads in turn.
    #[inline(always)]
    pub fn heads_of(&self, group: usize) -> impl Iterator<Item = Group<'a>> {
        let (layout, offsets) = (&self.tensor.layout, &self.offsets[group]);
        let keys = group * GROUP_KEYS..self.keys.min((group + 1) * GROUP_KEYS);
        self.heads.clone().map(move |head| Group {
            base: self.tensor.bytes.as_ptr().wrapping_add(layout.offset([0, 0, head])),
            offsets,
            row_bytes: layout.row_bytes,
            keys: keys.clone(),
        })
    }

    /// The split's bytes, group by group, and within a group in the order that memory has them.
    pub fn runs(&self) -> impl Iterator<Item = Run> {
        let (row_bytes, head_stride) =
            (self.tensor.layout.row_bytes, self.tensor.layout.byte_strides[2]);
        let (parts, len) = match self.heads.len() {
            heads if head_stride == row_bytes => (1, heads * row_bytes),
            heads => (heads, row_bytes),
        };
        let groups = self.offsets.as_flattened()[..self.keys].chunks(GROUP_KEYS);
        let parts = groups.flat_map(move |group| (0..parts).map(move |part| (group, part)));
        parts.flat_map(move |(group, part)| {
            let base =
                self.tensor.bytes.as_ptr().wrapping_add((self.heads.start + part) * head_stride);
            let adjacent = group.chunk_by(move |a, b| a + len == *b);
            adjacent.map(move |keys| Run::new(base.wrapping_add(keys[0]), keys.len() * len))
        })
    }
}

impl<'a> Group<'a> {
    /// How many whole vectors a row has, and whether a part of one follows.
    #[inline(always)]
    pub fn vectors<S: Simd, E: Element>(&self) -> (usize, bool) {
        let vector_bytes = S::LANES * E::SIZE;
        (self.row_bytes / vector_bytes, !self.row_bytes.is_multiple_of(vector_bytes))
    }

    #[inline(always)]
    pub fn row(&self, key: usize) -> KeyRow<'a> {
        let start = self.base.wrapping_add(self.offsets[key]);
        KeyRow { start, bytes: self.row_bytes, tensor: PhantomData }
    }
}

impl KeyRow<'_> {
    /// Where vector `index` starts. It is readable if [`Group::vectors`] counts it as whole.
    #[inline(always)]
    pub fn vector<S: Simd, E: Element>(self, index: usize) -> *const u8 {
        self.start.wrapping_add(index * S::LANES * E::SIZE)
    }

    /// The elements after the last whole vector.
    #[inline(always)]
    pub fn load_tail<S: Simd, E: Element>(self, simd: S) -> S::Vector {
        // SAFETY: `Split::new` checked that the row lies in the tensor.
        let row = unsafe { std::slice::from_raw_parts(self.start, self.bytes) };
        E::load_tail(simd, row.chunks_exact(S::LANES * E::SIZE).remainder())
    }
}
