//! A step on the GPU. Its buffers are sized by the bucket and never move, and every program is
//! launched whether or not it has work, so a captured graph serves any batch of the bucket.

use std::ops::Range;

use heedful_hal::{Device, DeviceError, Launch, Memory, View, ViewMut, cuda::CudaMemory};

use super::{
    params::AttendParams,
    schedule::{self, Decoding},
    work::{Query, Work, WorkLists},
};
use crate::{AttendArgs, Bucket, CheckedBatch, Compiled, Role, Spec};

/// A work list's count, padded to the alignment of its items.
type ListHeader = [u32; 4];

/// The programs of a bucket, with their work lists and scratch memory.
pub struct CudaPlan<D: Device> {
    spec: Spec,
    passes: Vec<Pass<D>>,
    lists: WorkLists,
    /// The work lists, then the queries, then the pages.
    tables: D::Buffer,
    staging: Vec<u8>,
    queries: Range<usize>,
    pages: Range<usize>,
    partials: D::Buffer,
}

struct Pass<D: Device> {
    compiled: Compiled<D>,
    grid: [u32; 3],
    /// Where its work list lies in the tables.
    list: Range<usize>,
}

impl<D: Device<Memory = CudaMemory>> CudaPlan<D> {
    pub fn new(
        device: &D,
        spec: &Spec,
        bucket: &Bucket,
        programs: Vec<Compiled<D>>,
    ) -> Result<Self, DeviceError> {
        let key = |role| programs.iter().map(|compiled| compiled.key).find(|key| key.role == role);
        let no_decode = || DeviceError::Invalid("the plan was given no decode program".into());
        let decode = key(Role::Decode).ok_or_else(no_decode)?;
        let prefill_rows = key(Role::Prefill).unwrap_or(decode).tile.rows;
        let decoding = Decoding::new(spec, decode.tile);
        let states = decoding.partials(&decode.bucket) * decoding.partial_rows(&decode.bucket);
        let partial_bytes = states * spec.kv_heads * (spec.v_head_dim + 2) * size_of::<f32>();

        let mut end = 0;
        let mut reserve = |bytes| {
            end += bytes;
            end - bytes..end
        };
        let mut passes = Vec::new();
        for compiled in programs {
            let items = schedule::capacity(&compiled.key);
            let list = reserve(size_of::<ListHeader>() + items * size_of::<Work>());
            passes.push(Pass { grid: schedule::grid(&compiled.key)?, compiled, list });
        }
        let queries = reserve(bucket.tokens * size_of::<Query>());
        let pages = reserve(page_capacity(spec, bucket)? * size_of::<u32>());
        Ok(Self {
            spec: *spec,
            passes,
            lists: WorkLists::new(*spec, decoding, prefill_rows, decode.tile.rows),
            tables: device.alloc(end)?,
            staging: Vec::new(),
            queries,
            pages,
            partials: device.alloc(partial_bytes)?,
        })
    }

    pub fn lower(&mut self, device: &D, batch: &CheckedBatch) -> Result<(), DeviceError> {
        let lists = &mut self.lists;
        lists.fill(batch);
        self.staging.clear();
        let mut upload =
            Upload { device, tables: &mut self.tables, staged: &mut self.staging, start: 0 };
        for Pass { compiled, list, .. } in &self.passes {
            let items = match compiled.key.role {
                Role::Prefill => &lists.prefill,
                Role::Decode => &lists.decode,
                _ => &lists.reduce,
            };
            let header: ListHeader = [items.len() as u32, 0, 0, 0];
            upload.put(list, &[bytemuck::bytes_of(&header), bytemuck::cast_slice(items)])?;
        }
        upload.put(&self.queries, &[bytemuck::cast_slice(&lists.queries)])?;
        upload.put(&self.pages, &[bytemuck::cast_slice(&batch.pages)])?;
        upload.flush()
    }

    pub fn bytes(&self) -> usize {
        self.tables.byte_len() + self.partials.byte_len()
    }

    /// # Safety
    ///
    /// As for [`Kernels::attend`](crate::Kernels::attend).
    pub unsafe fn attend(
        &mut self,
        device: &D,
        args: AttendArgs<'_, CudaMemory>,
    ) -> Result<(), DeviceError> {
        let params = AttendParams::new(&self.spec, &args)?;
        let AttendArgs { q, k, v, mut out, mut lse, sinks, alibi_slopes, mask, bias, .. } = args;
        let tables = View::new(&*self.tables);
        let absent = tables.slice(0..0)?;
        let mut inputs = [
            absent,
            tables.slice(self.queries.clone())?,
            tables.slice(self.pages.clone())?,
            q.view,
            k.view,
            v.view,
            sinks.unwrap_or(absent),
            alibi_slopes.unwrap_or(absent),
            mask.map_or(absent, |mask| mask.view),
            bias.map_or(absent, |bias| bias.view),
        ];
        let mut nothing = super::no_memory();
        let mut outputs = [
            out.view.reborrow(),
            lse.as_mut().map_or(ViewMut::new(&mut nothing), |lse| lse.view.reborrow()),
            ViewMut::new(&mut *self.partials),
        ];
        for Pass { compiled, grid, list } in &self.passes {
            inputs[0] = tables.slice(list.clone())?;
            let launch = Launch::new(*grid, &inputs, &mut outputs, &params);
            // SAFETY: the lists name only tokens and pages of the batch, which the caller says that
            // the tensors hold. No two items share a row of the output or of the partial states.
            unsafe { device.launch(&compiled.program, launch) }?;
        }
        Ok(())
    }
}

/// Writes the tables in as few copies as it can, without sending the unused part of a large bucket.
struct Upload<'a, D: Device> {
    device: &'a D,
    tables: &'a mut D::Buffer,
    staged: &'a mut Vec<u8>,
    /// Where the staged bytes go.
    start: usize,
}

impl<D: Device> Upload<'_, D> {
    /// A gap up to this size is sent along, to save a call to the driver.
    const MAX_GAP_BYTES: usize = 32 << 10;

    /// Puts `parts` at the start of `place`, which lies after the places before it.
    fn put(&mut self, place: &Range<usize>, parts: &[&[u8]]) -> Result<(), DeviceError> {
        if place.start > self.start + self.staged.len() + Self::MAX_GAP_BYTES {
            self.flush()?;
            self.start = place.start;
        }
        self.staged.resize(place.start - self.start, 0);
        parts.iter().for_each(|part| self.staged.extend_from_slice(part));
        let end = self.start + self.staged.len();
        assert!(end <= place.end, "a batch overflows the bucket that covers it");
        Ok(())
    }

    fn flush(&mut self) -> Result<(), DeviceError> {
        let target = ViewMut::new(&mut **self.tables);
        self.device
            .write(target.slice(self.start..self.start + self.staged.len())?, self.staged)?;
        self.staged.clear();
        Ok(())
    }
}

/// Each sequence may end in a page that is not full.
pub fn page_capacity(spec: &Spec, bucket: &Bucket) -> Result<usize, DeviceError> {
    let pages = |size| bucket.keys.min(bucket.keys / size + bucket.seqs);
    Ok(schedule::check_index("pages", spec.page_size.map_or(0, pages))? as usize)
}
