//! The part of an input that a launch reads, and its place if one binding holds it.

use std::ops::Range;

use heedful_hal::{
    View,
    wgpu::{Binding, WgpuLimits, WgpuMemory},
};

use super::tiling::QUAD_BYTES;
use crate::{DType, Operand};

/// Indices along each axis of a tensor.
pub type Region = [Range<usize>; 4];

/// A tensor that is read. Its strides are in bytes.
#[derive(Debug, Clone, Copy)]
pub struct Input<'a> {
    pub view: View<'a, WgpuMemory>,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
    /// The size of the kernel's loads, which must not be cut short by the binding's end.
    pub load_bytes: usize,
}

/// A view to bind, and the tensor's address in that binding followed by its first three strides.
#[derive(Debug, Clone, Copy)]
pub struct Bound<'a> {
    pub view: View<'a, WgpuMemory>,
    pub placement: [u32; 4],
    pub is_staged: bool,
}

/// What a launch reads of an input: all or some of the rows in a region.
#[derive(Debug, Clone)]
pub struct Part<'a> {
    pub input: Input<'a>,
    pub region: Region,
    pub gather: Option<Gather<'a>>,
}

/// Indexes the first two axes of a copy otherwise than the tensor's, so that rows which are
/// scattered in the tensor make a small copy.
#[derive(Debug, Clone)]
pub struct Gather<'a> {
    pub by: By,
    /// The work list, or the slots.
    pub table: View<'a, WgpuMemory>,
    pub axes: [Range<usize>; 2],
    pub lists: Option<Bound<'a>>,
}

/// What the second axis of a copy counts.
#[derive(Debug, Clone, Copy)]
pub enum By {
    /// An append's tokens, whose slots start at this byte of their binding.
    Slot(u32),
    /// A wave's tokens.
    Token,
    Key(KeyTable),
    /// Places in key lists, with this many keys to an entry. The first axis counts tokens.
    List(KeyTable, usize),
}

/// How a sequence's keys are found: the arguments of `locate_key` in `work.wgsl`.
#[derive(Debug, Clone, Copy, Default)]
pub struct KeyTable {
    pub row: u32,
    pub index: u32,
    pub page_size: u32,
}

impl<'a> Input<'a> {
    pub fn new(
        Operand { view, shape, strides }: Operand<View<'a, WgpuMemory>>,
        dtype: DType,
    ) -> Self {
        let strides = [strides[0], strides[1], strides[2], 1].map(|stride| stride * dtype.size());
        Self { view, shape, strides, load_bytes: size_of::<u32>() }
    }

    /// Words that lie end to end, along the last axis.
    pub fn words(view: View<'a, WgpuMemory>) -> Self {
        let shape = [1, 1, 1, view.byte_len() / size_of::<u32>()];
        Self::new(Operand { view, shape, strides: [0; 3] }, DType::F32)
    }

    /// For a kernel that reads it in vectors.
    pub fn in_vectors(self) -> Self {
        Self { load_bytes: QUAD_BYTES, ..self }
    }

    pub fn part(self, region: Region) -> Part<'a> {
        Part { input: self, region, gather: None }
    }

    pub fn whole(self) -> Part<'a> {
        self.part(self.shape.map(|size| 0..size))
    }

    fn offset(&self, index: [usize; 4]) -> usize {
        index.iter().zip(self.strides).map(|(index, stride)| index * stride).sum()
    }
}

impl<'a> Part<'a> {
    /// The part where it lies, if one binding holds it.
    pub fn in_place(&self, limits: &WgpuLimits) -> Option<Bound<'a>> {
        let (input, bytes) = (&self.input, self.span());
        let view = input.view.slice(bytes.clone()).ok()?;
        let Binding { lead, held, size, .. } = Binding::of(view, limits);
        let loads_fit = (lead + held).next_multiple_of(input.load_bytes) <= size;
        let placement = placement(lead.wrapping_sub(bytes.start), input.strides);
        (held == bytes.len() && loads_fit).then_some(Bound { view, placement, is_staged: false })
    }

    /// The bytes of the input from the part's first to its last.
    pub fn span(&self) -> Range<usize> {
        let region = self.region.clone();
        if region.iter().any(Range::is_empty) {
            return 0..0;
        }
        let last = self.input.offset(region.each_ref().map(|axis| axis.end - 1));
        self.input.offset(region.map(|axis| axis.start))..last + self.input.strides[3]
    }
}

/// The kernels' arithmetic wraps, so only the low bits matter.
pub fn placement(address: usize, [a, b, c, _]: [usize; 4]) -> [u32; 4] {
    [address, a, b, c].map(|value| value as u32)
}

/// Cuts `tokens` into runs, as few as halving gives, for each of which `fits` holds if it can.
pub fn runs_that_fit(
    tokens: Range<usize>,
    fits: impl Fn(Range<usize>) -> bool,
) -> impl Iterator<Item = Range<usize>> {
    let mut start = tokens.start;
    std::iter::from_fn(move || {
        let mut run = start..tokens.end;
        while run.len() > 1 && !fits(run.clone()) {
            run.end = run.start + run.len() / 2;
        }
        start = run.end;
        (!run.is_empty()).then_some(run)
    })
}
