//! A step on the GPU. Its buffers are sized by the bucket and never move, and every program is
//! launched whether or not it has work, so a captured graph serves any batch of the bucket.

use std::ops::Range;

use bytemuck::{NoUninit, cast_slice};
use heedful_hal::{Device, DeviceError, Launch, Memory, View, ViewMut, cuda::CudaMemory};

use super::{
    params::{AttendParams, no_memory},
    program::Program,
    records::{Capacities, Item, PHASES, Pair, Query, Recorder, Segment, Tables, index_of},
    source::THREADS,
    tiling::WARP,
};
use crate::{AttendArgs, Bucket, CheckedBatch, Compiled, Operand, Phase, Spec};

/// The alignment of every table, and so the room that a list's count takes before its entries.
const ALIGNMENT: usize = 16;
/// Reduce's blocks go round its rows, so this many serve any bucket.
const MAX_REDUCE_BLOCKS: usize = 2048;

/// The programs of a bucket, with their tables and scratch memory.
pub struct CudaPlan<D: Device> {
    spec: Spec,
    passes: Vec<Pass<D>>,
    recorder: Recorder,
    tables: D::Buffer,
    staging: Vec<u8>,
    /// Where in `tables` the lists of prefill, decode and reduce lie.
    lists: [Range<usize>; 3],
    /// The same for the queries, members, ranges, segments and pages.
    places: [Range<usize>; 5],
    states: D::Buffer,
    survey: D::Buffer,
}

struct Pass<D: Device> {
    compiled: Compiled<D>,
    blocks: u32,
    /// Which of the lists it works on.
    list: usize,
}

impl<D: Device<Memory = CudaMemory>> CudaPlan<D> {
    pub fn new(
        device: &D,
        spec: &Spec,
        bucket: &Bucket,
        programs: Vec<Compiled<D>>,
    ) -> Result<Self, DeviceError> {
        let invalid = || DeviceError::Invalid("the plan was not given attention's programs".into());
        let tile = |wanted| {
            let serves =
                |program| matches!(program, Program::Attend { phase, .. } if phase == wanted);
            programs.iter().find(|each| serves(Program::of(&each.key))).map(|each| each.key.tile)
        };
        let decode = tile(Phase::Decode).ok_or_else(invalid)?;
        let tiles = PHASES.map(|phase| tile(phase).unwrap_or(decode));
        let most = Capacities::new(spec, bucket, tiles)?;

        let pass = |compiled: Compiled<D>| {
            let (list, blocks) = match Program::of(&compiled.key).phase() {
                Some(phase) => (index_of(phase), most.items[index_of(phase)] * spec.kv_heads),
                None => {
                    let blocks = (most.split_queries * spec.q_heads).div_ceil(THREADS / WARP);
                    (PHASES.len(), blocks.min(MAX_REDUCE_BLOCKS))
                }
            };
            Pass { compiled, blocks: blocks as u32, list }
        };
        let mut end = 0;
        let mut reserve = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(ALIGNMENT);
            start..end
        };
        let [prefill, decode] = most.items.map(|items| items * size_of::<Item>());
        let lists = [prefill, decode, most.split_queries * size_of::<i32>()];
        let lists = lists.map(|bytes| reserve(ALIGNMENT + bytes));
        let places = [
            bucket.tokens * size_of::<Query>(),
            most.members * size_of::<i32>(),
            most.ranges * size_of::<Pair>(),
            most.segments * size_of::<Segment>(),
            // The kernels read the first entry in place of a key that has no page.
            most.pages.max(1) * size_of::<u32>(),
        ];
        let places = places.map(reserve);
        let state_bytes = (spec.v_head_dim + 2) * size_of::<f32>();
        Ok(Self {
            spec: *spec,
            passes: programs.into_iter().map(pass).collect(),
            recorder: Recorder::new(spec, tiles),
            tables: device.alloc(end)?,
            staging: Vec::new(),
            lists,
            places,
            states: device.alloc(most.states * spec.kv_heads * state_bytes)?,
            survey: device.alloc(most.survey_words * spec.kv_heads * size_of::<u32>())?,
        })
    }

    pub fn lower(&mut self, device: &D, batch: &CheckedBatch) -> Result<(), DeviceError> {
        self.recorder.record(batch)?;
        let Tables { items: [prefill, decode], split_queries, queries, members, ranges, segments } =
            &self.recorder.tables;
        self.staging.clear();
        let mut upload =
            Upload { device, tables: &mut self.tables, staged: &mut self.staging, start: 0 };
        upload.put_list(&self.lists[0], prefill)?;
        upload.put_list(&self.lists[1], decode)?;
        upload.put_list(&self.lists[2], split_queries)?;
        let tables = [
            cast_slice(queries),
            cast_slice(members),
            cast_slice(ranges),
            cast_slice(segments),
            cast_slice(&batch.pages),
        ];
        for (place, table) in self.places.iter().zip(tables) {
            upload.put(place, &[table])?;
        }
        upload.flush()
    }

    pub fn bytes(&self) -> usize {
        self.tables.byte_len() + self.states.byte_len() + self.survey.byte_len()
    }

    /// # Safety
    ///
    /// As for [`Kernels::attend`](crate::Kernels::attend).
    pub unsafe fn attend<'a>(
        &'a mut self,
        device: &D,
        mut args: AttendArgs<'a, CudaMemory>,
    ) -> Result<(), DeviceError> {
        let params = AttendParams::new(&self.spec, &args)?;
        let tables = View::new(&*self.tables);
        let absent = tables.slice(0..0)?;
        let [queries, members, ranges, segments, pages] =
            self.places.clone().map(|at| tables.slice(at));
        let given = |operand: Option<Operand<_>>| operand.map_or(absent, |operand| operand.view);
        let mut inputs = [
            absent,
            queries?,
            members?,
            ranges?,
            segments?,
            pages?,
            args.q.view,
            args.k.view,
            args.v.view,
            given(args.k_scales),
            given(args.v_scales),
            args.sinks.unwrap_or(absent),
            args.alibi_slopes.unwrap_or(absent),
            given(args.mask),
            given(args.bias),
            given(args.key_indices),
        ];
        let mut nothing = no_memory();
        let mut outputs = [
            args.out.view.reborrow(),
            args.lse.as_mut().map_or(ViewMut::new(&mut nothing), |lse| lse.view.reborrow()),
            ViewMut::new(&mut *self.states),
            ViewMut::new(&mut *self.survey),
        ];
        for Pass { compiled, blocks, list } in &self.passes {
            inputs[0] = tables.slice(self.lists[*list].clone())?;
            let launch = Launch::new([*blocks, 1, 1], &inputs, &mut outputs, &params);
            // SAFETY: the tables name only tokens and pages of the batch, which the caller says
            // that the tensors hold, and a listed key is read only if its token sees it. No two
            // items share a row of the output, a state or a word of the survey.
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

    fn put_list(
        &mut self,
        place: &Range<usize>,
        list: &[impl NoUninit],
    ) -> Result<(), DeviceError> {
        self.put(place, &[&(list.len() as u128).to_le_bytes(), cast_slice(list)])
    }

    fn flush(&mut self) -> Result<(), DeviceError> {
        let target = ViewMut::new(&mut **self.tables);
        self.device
            .write(target.slice(self.start..self.start + self.staged.len())?, self.staged)?;
        self.staged.clear();
        Ok(())
    }
}
