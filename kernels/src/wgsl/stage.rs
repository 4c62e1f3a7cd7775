//! Copies a part of an input to scratch memory, where its rows lie end to end. A kernel computes
//! the same bits from the copy.

use std::{array, ops::Range};

use bytemuck::{Pod, Zeroable};
use heedful_hal::{
    DeviceError, ViewMut,
    wgpu::{WgpuLimits, WgpuMemory},
};

use super::{
    input::{Bound, By, Gather, KeyTable, Part, Region, placement},
    launch::{Kernel, WgslDevice, WidePlacement, Window},
    scratch::{Scratch, scratch_budget},
    tiling::WORD_THREADS,
};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StageParams {
    source: WidePlacement,
    shape: [u32; 4],
    first: [u32; 4],
    lists: [u32; 4],
    source_end: u32,
    gather: u32,
    table_at: u32,
    key_row: u32,
    page_size: u32,
    index_block: u32,
}

impl Gather<'_> {
    fn params(&self) -> StageParams {
        let (gather, keys, index_block) = match self.by {
            By::Slot(at) => (1, KeyTable { index: at, ..KeyTable::default() }, 0),
            By::Token => (2, KeyTable::default(), 0),
            By::Key(keys) => (3, keys, 0),
            By::List(keys, index_block) => (4, keys, index_block as u32),
        };
        StageParams {
            lists: self.lists.map_or([0; 4], |lists| lists.placement),
            gather,
            table_at: keys.index,
            key_row: keys.row,
            page_size: keys.page_size,
            index_block,
            ..Zeroable::zeroed()
        }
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

    /// Whether it is in place, or small enough for a stage that keeps to the budget.
    pub fn is_affordable(&self, limits: &WgpuLimits) -> bool {
        self.in_place(limits).is_some() || self.staged_bytes() <= scratch_budget(limits)
    }

    /// Says where the key lists are, in case the part is gathered by them.
    pub fn with_lists(mut self, lists: Bound<'a>) -> Self {
        self.gather = self.gather.map(|gather| Gather { lists: Some(lists), ..gather });
        self
    }

    /// Copies the part to the start of `stage`, which grows if it must.
    pub fn stage<'s, D: WgslDevice>(
        &self,
        copy: &Kernel<'_, D>,
        stage: &'s mut Scratch<D>,
    ) -> Result<Bound<'s>, DeviceError> {
        let what = "the rows of an input that one tile reads";
        stage.reserve(copy.device, self.staged_bytes(), what)?;
        let placement = self.copy_to(copy, stage.view_mut(), 0)?;
        Ok(Bound { view: stage.view(), placement, is_staged: true })
    }

    /// Copies the part to byte `at` of `scratch`, which is a whole binding, and places it there.
    pub fn copy_to<D: WgslDevice>(
        &self,
        copy: &Kernel<'_, D>,
        mut scratch: ViewMut<'_, WgpuMemory>,
        at: usize,
    ) -> Result<[u32; 4], DeviceError> {
        let (Self { input, gather, .. }, bytes) = (self, self.staged_bytes());
        scratch.as_view().slice(at..at + bytes)?;
        let [_, middle, inner, row_bytes] = self.staged_shape();
        let [a, b, c, column] = self.staged_region().map(|axis| axis.start);
        let mut params = StageParams {
            shape: [middle, inner, row_bytes / 4, bytes / 4].map(|size| size as u32),
            first: [a, b, c, at / 4].map(|index| index as u32),
            ..gather.as_ref().map_or(Zeroable::zeroed(), Gather::params)
        };
        let [a, b, c, element] = input.strides;
        let Range { start: mut done, end } = self.span();
        while let Some(window) = Window::at(input.view.slice(0..end)?, done, copy.device.limits()) {
            params.source = window.placement(column * element, [a, b, c]);
            params.source_end = window.end();
            let source = input.view.slice(window.bytes.clone())?;
            let table = gather.as_ref().map_or(source, |gather| gather.table);
            let lists = gather.as_ref().and_then(|gather| gather.lists);
            let inputs = [table, source, lists.map_or(source, |lists| lists.view)];
            let groups = (bytes / 4).div_ceil(WORD_THREADS);
            // SAFETY: the kernel checks each read against the window, and each thread writes one
            // word of its own among the `bytes` that the scratch has been seen to hold.
            unsafe { copy.launch(groups, &inputs, scratch.reborrow(), &params) }?;
            done = window.bytes.end;
        }
        Ok(self.staged_placement(at))
    }

    pub fn staged_bytes(&self) -> usize {
        self.staged_shape().into_iter().fold(1, usize::saturating_mul)
    }

    /// The indices by which a kernel reads the copy.
    fn staged_region(&self) -> Region {
        let mut region = self.region.clone();
        if let Some(gather) = &self.gather {
            region[..2].clone_from_slice(&gather.axes);
        }
        region
    }

    /// Rows along the first three axes of the copy, and the bytes of each.
    pub fn staged_shape(&self) -> [usize; 4] {
        let (region, strides) = (self.staged_region(), self.input.strides);
        let is_broadcast = |axis: usize| match self.gather.as_ref().map(|gather| gather.by) {
            // A first row might be skipped, and each head may have a list of its own.
            Some(By::List(..) | By::Slot(_)) => false,
            Some(By::Token | By::Key(_)) if axis < 2 => strides[..2] == [0, 0],
            Some(By::Token | By::Key(_)) | None => strides[axis] == 0,
        };
        let rows = |axis: usize| if is_broadcast(axis) { 1 } else { region[axis].len() };
        let row_bytes = region[3].len() * strides[3];
        [rows(0), rows(1), rows(2), row_bytes.next_multiple_of(self.input.load_bytes)]
    }

    fn staged_placement(&self, at: usize) -> [u32; 4] {
        let shape = self.staged_shape();
        let strides: [usize; 4] = array::from_fn(|axis| match axis {
            3 => self.input.strides[3],
            _ if shape[axis] == 1 => 0,
            _ => shape[axis + 1..].iter().product(),
        });
        let starts = self.staged_region().map(|axis| axis.start);
        let skipped: usize = starts.iter().zip(strides).map(|(start, stride)| start * stride).sum();
        placement(at.wrapping_sub(skipped), strides)
    }
}
