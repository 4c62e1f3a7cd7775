//! A step of either operator: how it is shared out among blocks, and what a block is given.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use heedful_hal::{
    DeviceError, View, ViewMut,
    cpu::{Block, CpuLimits, CpuSource},
    reserve,
};

use super::{
    matrix::{Input, Layout, Matrix, Output, Part},
    subnormals,
};
use crate::{
    Bucket, CheckedStateBatch, CheckedStateSequence, Compiled, DType, KernelKey, Operand, Operator,
    OperatorKernels, OperatorPlan, Role, Save,
    cpu::launch::{self, CpuDevice, Size, params_of},
};

/// Reading and writing a state takes about as long as this many tokens.
const TOKENS_PER_STATE: usize = 4;

/// No block should have more than this share of a thread's work, or the others would wait for it.
const BLOCKS_PER_THREAD: usize = 4;

/// What the plan needs of an operator.
pub trait Kernel: Operator<Batch = CheckedStateBatch> {
    /// What a block reads besides the states.
    type Inputs<'a>: Sync;

    /// This is not generic, so the kernels are built once, in this crate and with its optimisation.
    fn source(&self, limits: &CpuLimits) -> Result<CpuSource, DeviceError>;

    fn extent(&self, limits: &CpuLimits) -> Extent;

    fn split<'a>(&self, args: Self::Args<'a, [u8]>) -> (Self::Inputs<'a>, Shared<'a>);
}

/// The size of a sequence's state.
#[derive(Clone, Copy)]
pub struct Extent {
    /// Equal parts, of which a block takes one at a time.
    pub heads: usize,
    /// The columns of each.
    pub columns: usize,
    /// Columns are shared out in whole multiples of this.
    pub column_step: usize,
    /// The multiply-adds of one token in one column, or as many as would take the same time.
    pub work: usize,
}

/// The arguments that both operators have.
pub struct Shared<'a> {
    pub batch: &'a CheckedStateBatch,
    pub out: Operand<ViewMut<'a>>,
    pub out_dtype: DType,
    pub initial: Option<Operand<View<'a>>>,
    pub states: Option<Operand<ViewMut<'a>>>,
    pub state_dtype: DType,
}

/// The CPU's kernels. One program serves every bucket.
pub struct Cpu;

impl<D: CpuDevice, K: Kernel> OperatorKernels<D, K> for Cpu {
    fn keys(&self, _: &D, spec: &K, _: &Bucket) -> Result<Vec<KernelKey<K>>, DeviceError> {
        Ok(vec![KernelKey::new(Role::Prefill, *spec)])
    }

    fn source(&self, device: &D, key: &KernelKey<K>) -> Result<CpuSource, DeviceError> {
        key.spec.source(device.limits())
    }

    fn new_plan(
        &self,
        _: &D,
        &spec: &K,
        _: &Bucket,
        programs: Vec<Compiled<D, K>>,
    ) -> Result<Box<dyn OperatorPlan<D, K>>, DeviceError> {
        let program = Arc::clone(&programs[0].program);
        Ok(Box::new(Plan::<D, K> { spec, program, schedule: Schedule::default() }))
    }
}

struct Plan<D: CpuDevice, K> {
    spec: K,
    program: Arc<D::Program>,
    schedule: Schedule,
}

#[derive(Default)]
struct Schedule {
    /// One for each block, longest first.
    items: Vec<Item>,
    size: Size,
}

#[derive(Clone)]
struct Item {
    sequence: usize,
    heads: Range<usize>,
    columns: Range<usize>,
}

/// `all`, in runs of `run`.
pub fn runs(all: Range<usize>, run: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    all.clone().step_by(run).map(move |start| start..all.end.min(start + run))
}

impl Schedule {
    fn refill(
        &mut self,
        limits: &CpuLimits,
        Extent { heads, columns, column_step, work }: Extent,
        sequences: &[CheckedStateSequence],
    ) -> Result<(), DeviceError> {
        let cost = |index: usize| sequences[index].tokens as usize + TOKENS_PER_STATE;
        let total: usize = (0..sequences.len()).map(cost).sum();
        let work = [heads, columns, work].into_iter().fold(total, usize::saturating_mul);
        let threads = Size::new(limits, 0, work).threads.clamp(1, limits.threads);
        let blocks = if threads == 1 { 1 } else { threads * BLOCKS_PER_THREAD };

        self.items.clear();
        for sequence in 0..sequences.len() {
            let parts = cost(sequence).saturating_mul(blocks).div_ceil(total);
            let width = columns.div_ceil(parts.div_ceil(heads)).next_multiple_of(column_step);
            let (groups, widths) =
                (runs(0..heads, (heads / parts).max(1)), runs(0..columns, width));
            reserve(&mut self.items, groups.len() * widths.len())?;
            for heads in groups {
                let item = |columns| Item { sequence, heads: heads.clone(), columns };
                self.items.extend(widths.clone().map(item));
            }
        }
        self.items.sort_by_key(|it| Reverse(cost(it.sequence) * it.heads.len() * it.columns.len()));
        self.size = Size::new(limits, self.items.len(), work);
        launch::check_blocks(self.size.blocks).map(drop)
    }
}

impl<D: CpuDevice, K: Kernel> OperatorPlan<D, K> for Plan<D, K> {
    fn lower(&mut self, device: &D, batch: &CheckedStateBatch) -> Result<(), DeviceError> {
        self.schedule.refill(device.limits(), self.spec.extent(device.limits()), &batch.sequences)
    }

    fn bytes(&self) -> usize {
        size_of_val(&*self.schedule.items)
    }

    unsafe fn run(&mut self, device: &D, args: K::Args<'_, [u8]>) -> Result<(), DeviceError> {
        let (inputs, shared) = self.spec.split(args);
        let Shared { batch, out, out_dtype, initial, states, state_dtype } = shared;
        let no_states =
            || Operand { view: ViewMut::new(&mut [][..]), shape: [0; 4], strides: [0; 3] };
        let states = states.unwrap_or_else(no_states);
        let params = Params::<K> {
            spec: self.spec,
            inputs,
            batch,
            schedule: &self.schedule,
            initial: initial.map(|initial| Input::of(initial, state_dtype)),
            out: Layout::of(&out, out_dtype),
            states: Layout::of(&states, state_dtype),
        };
        let outputs = &mut [out.view, states.view];
        // SAFETY: each column of each head of a sequence goes to one block, and the caller vouches
        // that no sequence touches a token or a slot that another writes.
        unsafe { launch::launch(device, &self.program, self.schedule.size, outputs, &params) }
    }
}

struct Params<'a, 'm, K: Kernel> {
    spec: K,
    inputs: K::Inputs<'m>,
    batch: &'a CheckedStateBatch,
    schedule: &'a Schedule,
    initial: Option<Input<'a>>,
    out: Layout,
    states: Layout,
}

/// One block's work: some columns of some heads of one sequence.
pub struct Share<'a> {
    pub sequence: CheckedStateSequence,
    pub saves: &'a [Save],
    pub heads: Range<usize>,
    pub columns: Range<usize>,
    pub out: Output,
    pub states: Output,
    initial: Option<Input<'a>>,
}

/// Some consecutive tokens of a sequence, and the saves that follow the last of them.
#[derive(Clone)]
pub struct Chunk<'a> {
    /// Indices in the sequence's row.
    pub tokens: Range<usize>,
    pub saves: &'a [Save],
    pub is_first: bool,
    pub is_last: bool,
}

impl<'a> Share<'a> {
    /// A part of the state that the sequence starts from, unless that is zeros.
    pub fn start(&self, part: impl FnOnce(usize) -> Part) -> Option<Matrix<'_>> {
        let part = part(self.sequence.start()?);
        Some(self.initial.map_or_else(|| self.states.part(part), |initial| initial.part(part)))
    }

    /// Whether the sequence leaves its last state where it found its first.
    pub fn is_in_place(&self) -> bool {
        let last = self.saves.last().map(|save| save.slot as usize);
        self.initial.is_none() && last == self.sequence.start()
    }

    /// All of its tokens, at most `most` at a time. An empty sequence has one empty chunk.
    pub fn chunks(&self, most: usize) -> impl Iterator<Item = Chunk<'a>> + Clone + use<'a> {
        let (first, tokens) = (self.sequence.first_token as usize, self.sequence.tokens as usize);
        let (mut saves, mut next) = (self.saves, Some(0));
        std::iter::from_fn(move || {
            let start = next?;
            let end = saves.first().map_or(tokens, |save| save.after as usize).min(start + most);
            let due;
            (due, saves) = saves.split_at(saves.partition_point(|save| save.after as usize <= end));
            next = (end < tokens).then_some(end);
            Some(Chunk {
                tokens: first + start..first + end,
                saves: due,
                is_first: start == 0,
                is_last: end == tokens,
            })
        })
    }
}

/// Runs `kernel` on a block's share, with subnormals flushed.
///
/// # Safety
///
/// The block is one of a launch that a plan for `K` made, and `kernel` touches only its share's
/// heads and columns, in its sequence's tokens and slots.
pub unsafe fn run_block<K: Kernel>(
    block: Block<'_>,
    kernel: fn(&K, &K::Inputs<'_>, &mut Share<'_>, &mut [u8]),
) {
    // SAFETY: the launch was given these parameters.
    let params: &Params<'_, '_, K> = unsafe { params_of(&block) };
    let Item { sequence, heads, columns } = params.schedule.items[block.index[0] as usize].clone();
    let sequence = params.batch.sequences[sequence];
    // SAFETY: the contract is the caller's.
    let [out, states] = unsafe {
        [Output::new(&block.outputs[0], params.out), Output::new(&block.outputs[1], params.states)]
    };
    let (saves, initial) = (sequence.saves(params.batch), params.initial);
    let mut share = Share { sequence, saves, heads, columns, out, states, initial };
    subnormals::flushed(&mut || kernel(&params.spec, &params.inputs, &mut share, block.workspace));
}
