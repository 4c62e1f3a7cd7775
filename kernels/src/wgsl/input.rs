//! Gives a kernel the part of an input that it reads: in place if one binding holds that part, and
//! otherwise as a copy in a stage. The kernel computes the same bits from either.

use std::ops::Range;

use heedful_hal::{
    DeviceError, View,
    wgpu::{Binding, WgpuLimits, WgpuMemory},
};

use super::{
    WgslDevice,
    launch::Kernel,
    scratch::{Scratch, scratch_budget},
    stage::Gather,
    tiling::QUAD_BYTES,
};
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
    /// Makes the part ready to bind. If it is not in place, `copy` puts it in `stage`.
    pub fn bind<'s, D: WgslDevice>(
        &self,
        copy: &Kernel<'_, D>,
        stage: &'s mut Scratch<D>,
    ) -> Result<Bound<'s>, DeviceError>
    where
        'a: 's,
    {
        self.in_place(copy.device.limits()).map_or_else(|| self.stage(copy, stage), Ok)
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
    pub fn span(&self) -> Range<usize> {
        let region = self.region.clone();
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
