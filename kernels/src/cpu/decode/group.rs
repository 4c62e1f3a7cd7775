//! Sixteen keys of K or of V, wherever their pages are.

use std::{marker::PhantomData, ops::Range};

use crate::cpu::{call::Call, element::Element, lookahead::Run, rows::Rows, simd::Simd};

/// Keys that are read for all heads before the next: the commonest page size.
pub const GROUP_KEYS: usize = 16;

/// Runs of a group beyond this many are not prefetched.
pub const MAX_RUNS: usize = 256;

pub struct Group<'a> {
    tensor: &'a Rows<'a>,
    /// Where head 0 of each key lies. A short group repeats its last key, so that kernels can
    /// take keys four at a time without reading a slot that may hold anything.
    offsets: [usize; GROUP_KEYS],
    highest_offset: usize,
    /// The group's keys, counted from the first of the split.
    keys: Range<usize>,
}

/// One head of a group, whose rows are known to lie within the tensor.
pub struct HeadKeys<'a> {
    base: *const u8,
    offsets: &'a [usize; GROUP_KEYS],
    row_bytes: usize,
    pub keys: Range<usize>,
}

/// One row of [`HeadKeys`].
#[derive(Clone, Copy)]
pub struct KeyRow<'a> {
    start: *const u8,
    bytes: usize,
    tensor: PhantomData<&'a [u8]>,
}

impl<'a> Group<'a> {
    #[inline(always)]
    pub fn new(call: &Call<'_>, tensor: &'a Rows<'a>, first_key: usize) -> Self {
        let (split, mut offsets) = (&call.work.keys, [0; GROUP_KEYS]);
        let len = GROUP_KEYS.min(split.end - first_key);
        call.locate(&tensor.layout, first_key, &mut offsets[..len]);
        let last = offsets[len - 1];
        offsets[len..].fill(last);
        let (highest_offset, start) =
            (offsets.into_iter().fold(0, usize::max), first_key - split.start);
        Self { tensor, offsets, highest_offset, keys: start..start + len }
    }

    #[inline(always)]
    pub fn head(&self, head: usize) -> HeadKeys<'_> {
        let (layout, keys) = (&self.tensor.layout, self.keys.clone());
        let bytes = &self.tensor.bytes[layout.offset([0, 0, head])..];
        assert!(self.highest_offset + layout.row_bytes <= bytes.len());
        HeadKeys { base: bytes.as_ptr(), offsets: &self.offsets, row_bytes: layout.row_bytes, keys }
    }

    /// The bytes of `heads`, in the order that they have in memory.
    #[inline(always)]
    pub fn runs<'r>(&self, heads: &Range<usize>, runs: &'r mut [Run; MAX_RUNS]) -> &'r [Run] {
        let (layout, offsets) = (&self.tensor.layout, &self.offsets[..self.keys.len()]);
        let [_, token_stride, head_stride] = layout.byte_strides;
        let base = self.tensor.bytes.as_ptr().wrapping_add(heads.start * head_stride);
        let mut count = 0;
        let mut push = |offset: usize, len: usize| {
            if let Some(run) = runs.get_mut(count) {
                (*run, count) = (Run::new(base.wrapping_add(offset), len), count + 1);
            }
        };
        if heads.len() == 1 || head_stride == layout.row_bytes {
            offsets.iter().for_each(|&offset| push(offset, heads.len() * layout.row_bytes));
        } else {
            let adjoin =
                |a: &usize, b: &usize| token_stride == layout.row_bytes && a + token_stride == *b;
            for head in 0..heads.len() {
                for keys in offsets.chunk_by(adjoin) {
                    push(keys[0] + head * head_stride, keys.len() * layout.row_bytes);
                }
            }
        }
        &runs[..count]
    }
}

impl<'a> HeadKeys<'a> {
    /// How many whole vectors a row has, and whether a part of one follows.
    #[inline(always)]
    pub fn vectors<S: Simd, E: Element>(&self) -> (usize, bool) {
        let vector_bytes = S::LANES * E::SIZE;
        (self.row_bytes / vector_bytes, !self.row_bytes.is_multiple_of(vector_bytes))
    }

    #[inline(always)]
    pub fn row(&self, key: usize) -> KeyRow<'a> {
        let start = self.base.wrapping_add(self.offsets[key % GROUP_KEYS]);
        KeyRow { start, bytes: self.row_bytes, tensor: PhantomData }
    }
}

impl KeyRow<'_> {
    /// # Safety
    ///
    /// `index` is below the count that [`HeadKeys::vectors`] gives.
    #[inline(always)]
    pub unsafe fn load<S: Simd, E: Element>(self, simd: S, index: usize) -> S::Vector {
        // SAFETY: `Group::head` checked that the row lies in the tensor, and the caller that the
        // vector lies in the row.
        unsafe { E::load(simd, self.start.add(index * S::LANES * E::SIZE)) }
    }

    /// The elements after the last whole vector.
    #[inline(always)]
    pub fn load_tail<S: Simd, E: Element>(self, simd: S) -> S::Vector {
        // SAFETY: `Group::head` checked that the row lies in the tensor.
        let row = unsafe { std::slice::from_raw_parts(self.start, self.bytes) };
        E::load_tail(simd, row.chunks_exact(S::LANES * E::SIZE).remainder())
    }
}
