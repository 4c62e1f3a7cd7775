//! Gives a kernel the part of an input that it reads: in place if one binding holds that part, and
//! otherwise as a copy in a stage. The kernel computes the same bits from either.

use std::{array, mem, ops::Range};

use bytemuck::{Pod, Zeroable};
use heedful_hal::{
    DeviceError, View,
    wgpu::{Binding, WgpuLimits, WgpuMemory},
};

use super::{
    WgslDevice,
    launch::{Kernel, WidePlacement, Window},
    scratch::{Scratch, scratch_budget},
    tiling::{QUAD_BYTES, WORD_THREADS},
};
use crate::{DType, Operand};

/// Indices along each axis of a tensor.
pub type Region = [Range<usize>; 4];

/// A tensor that is read. Its strides are in bytes.
#[derive(Debug, Clone, Copy)]
pub struct Input<'a> {
    view: View<'a, WgpuMemory>,
    pub shape: [usize; 4],
    strides: [usize; 4],
    /// The size of the kernel's loads, which must not be cut short by the binding's end.
    load_bytes: usize,
}

/// A view to bind, and the tensor's address in that binding followed by its first three strides.
#[derive(Debug, Clone, Copy)]
pub struct Bound<'a> {
    pub view: View<'a, WgpuMemory>,
    pub placement: [u32; 4],
    pub is_staged: bool,
}

/// The pages of a run of keys, in a work list.
#[derive(Debug, Clone, Copy)]
pub struct Pages<'a> {
    pub list: View<'a, WgpuMemory>,
    /// The word of the list that would hold the page of key 0.
    pub table_at: u32,
    pub size: usize,
    pub lowest: usize,
    pub highest: usize,
}

/// What a launch reads of an input. With pages, the region's second axis counts keys.
#[derive(Debug, Clone)]
pub struct Part<'a> {
    pub input: Input<'a>,
    pub region: Region,
    pub pages: Option<Pages<'a>>,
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
        Part { input: self, region, pages: None }
    }

    pub fn whole(self) -> Part<'a> {
        self.part(self.shape.map(|size| 0..size))
    }

    fn offset(&self, index: [usize; 4]) -> usize {
        index.iter().zip(self.strides).map(|(index, stride)| index * stride).sum()
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StageParams {
    source: WidePlacement,
    shape: [u32; 4],
    source_end: u32,
    page_size: u32,
    first_key: u32,
    page_table_at: u32,
}

impl<'a> Part<'a> {
    /// Makes the part ready to bind. If it is not in place, `copy` puts it in `stage`.
    pub fn bind<'s, D: WgslDevice>(
        &self,
        copy: &Kernel<'_, D>,
        stage: &'s mut Scratch<D>,
    ) -> Result<Bound<'s>, DeviceError>
    where
        'a: 's,
    {
        let (Self { input, region, pages }, limits) = (self, copy.device.limits());
        if let Some(bound) = self.in_place(limits) {
            return Ok(bound);
        }
        let bytes = self.staged_bytes();
        stage.reserve(copy.device, bytes, "the rows of an input that one tile reads")?;

        let [_, middle, inner, row_bytes] = self.staged_shape();
        let shape = [middle, inner, row_bytes / 4, bytes / 4].map(|size| size as u32);
        let mut first = region.each_ref().map(|axis| axis.start);
        let first_key = if pages.is_some() { mem::take(&mut first[1]) as u32 } else { 0 };
        let [a, b, c, _] = input.strides;
        let Range { start: mut done, end } = self.span();
        while let Some(window) = Window::at(input.view.slice(0..end)?, done, limits) {
            let params = StageParams {
                source: window.placement(input.offset(first), [a, b, c]),
                shape,
                source_end: window.end(),
                page_size: pages.map_or(0, |pages| pages.size as u32),
                first_key,
                page_table_at: pages.map_or(0, |pages| pages.table_at),
            };
            let source = input.view.slice(window.bytes.clone())?;
            let inputs = [pages.map_or(source, |pages| pages.list), source];
            let groups = (bytes / 4).div_ceil(WORD_THREADS);
            // SAFETY: the kernel checks each read against the window, and each thread writes one
            // word of its own among the `bytes` that the stage has just made room for.
            unsafe { copy.launch(groups, &inputs, stage.view_mut(), &params) }?;
            done = window.bytes.end;
        }
        Ok(Bound { view: stage.view(), placement: self.staged_placement(), is_staged: true })
    }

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
    fn span(&self) -> Range<usize> {
        let mut region = self.region.clone();
        if let Some(pages) = &self.pages {
            (region[0], region[1]) = (pages.lowest..pages.highest + 1, 0..pages.size);
        }
        if region.iter().any(Range::is_empty) {
            return 0..0;
        }
        let last = self.input.offset(region.each_ref().map(|axis| axis.end - 1));
        self.input.offset(region.map(|axis| axis.start))..last + self.input.strides[3]
    }

    /// Whether it is in place, or small enough for a stage that keeps to the budget.
    pub fn is_affordable(&self, limits: &WgpuLimits) -> bool {
        self.in_place(limits).is_some() || self.staged_bytes() <= scratch_budget(limits)
    }

    /// Rows along the first three axes of a staged copy, and the bytes of each.
    fn staged_shape(&self) -> [usize; 4] {
        let is_broadcast =
            |axis: usize| self.input.strides[axis] == 0 && (axis != 1 || self.pages.is_none());
        let rows = |axis: usize| if is_broadcast(axis) { 1 } else { self.region[axis].len() };
        let row_bytes = self.region[3].len() * self.input.strides[3];
        [rows(0), rows(1), rows(2), row_bytes.next_multiple_of(self.input.load_bytes)]
    }

    fn staged_bytes(&self) -> usize {
        self.staged_shape().into_iter().fold(1, usize::saturating_mul)
    }

    /// Places a staged copy so that the kernel can index it as it would the tensor.
    fn staged_placement(&self) -> [u32; 4] {
        let shape = self.staged_shape();
        let mut strides: [usize; 4] = array::from_fn(|axis| match axis {
            3 => self.input.strides[3],
            _ if shape[axis] == 1 => 0,
            _ => shape[axis + 1..].iter().product(),
        });
        let skipped: usize =
            self.region.iter().zip(strides).map(|(axis, stride)| axis.start * stride).sum();
        if let Some(pages) = &self.pages {
            strides[0] = pages.size * strides[1];
        }
        placement(skipped.wrapping_neg(), strides)
    }
}

/// The kernels' arithmetic wraps, so only the low bits matter.
fn placement(address: usize, [a, b, c, _]: [usize; 4]) -> [u32; 4] {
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
