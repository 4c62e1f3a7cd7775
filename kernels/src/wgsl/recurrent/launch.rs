//! One launch of either operator, and whether a run of sequences can have one where it lies.
//! `recurrent.wgsl` is the other side of this.

use std::{array, ops::Range};

use bytemuck::{Pod, Zeroable};
use heedful_hal::{
    DeviceError, View, ViewMut,
    wgpu::{Binding, WgpuLimits, WgpuMemory},
};

use crate::{
    CheckedStateBatch, CheckedStateSequence, DType, Operand,
    wgsl::{
        input::{Bound, Input, Part},
        launch::{Kernel, MAX_MULTIPLY_ADDS, WgslDevice},
        records::hull,
    },
};

pub const INPUTS: usize = 5;

/// However small a layer is, the tokens of a sequence wait for each other.
const MAX_LAUNCH_TOKENS: usize = 1 << 16;

/// Reading or writing a state takes about as long as this many tokens.
const TOKENS_PER_STATE: usize = 8;

/// How an operator's work is shared out.
#[derive(Clone, Copy)]
pub struct Extent {
    /// The tokens of an item, and the workgroups that share it.
    pub tile: usize,
    pub groups: usize,
    /// The multiply-adds of a token, or as many as would take the same time.
    pub token_work: usize,
    /// A slot of the pool, as its operand has it.
    pub state_shape: [usize; 3],
    pub state_dtype: DType,
}

impl Extent {
    /// The most tokens that no watchdog would end.
    pub fn launch_tokens(&self) -> usize {
        (MAX_MULTIPLY_ADDS / self.token_work).min(MAX_LAUNCH_TOKENS)
    }
}

/// A tensor that is written.
pub struct Written<'a> {
    pub operand: Operand<ViewMut<'a, WgpuMemory>>,
    pub dtype: DType,
}

impl Written<'_> {
    pub fn as_input(&self) -> Input<'_> {
        let Operand { ref view, shape, strides } = self.operand;
        Input::new(Operand { view: view.as_view(), shape, strides }, self.dtype)
    }
}

/// Some rows and tokens of a tensor that has them.
pub fn tokens_of<'a>(input: Input<'a>, [rows, tokens]: [Range<usize>; 2]) -> Part<'a> {
    input.part([rows, tokens, 0..input.shape[2], 0..input.shape[3]])
}

pub fn slots_of(pool: Input<'_>, slots: Range<usize>) -> Part<'_> {
    tokens_of(pool, [slots, 0..pool.shape[1]])
}

/// Either operator's arguments.
pub struct Tensors<'a> {
    pub batch: &'a CheckedStateBatch,
    pub inputs: [Option<Input<'a>>; INPUTS],
    /// So many of the inputs have rows and tokens. The others are read whole.
    pub by_token: usize,
    pub scale: f32,
    pub initial: Option<Input<'a>>,
    pub out: Written<'a>,
    pub states: Option<Written<'a>>,
}

/// Where a run finds its tensors. The output and the states are given by their bytes.
pub struct Placed<'a> {
    inputs: [Option<Bound<'a>>; INPUTS],
    written: [(Range<usize>, [u32; 4]); 2],
}

impl<'a> Tensors<'a> {
    /// What these rows and tokens read.
    pub fn parts(&self, tokens: &[Range<usize>; 2]) -> [Option<Part<'a>>; INPUTS] {
        array::from_fn(|index| {
            let input = self.inputs[index]?;
            Some(if index < self.by_token {
                tokens_of(input, tokens.clone())
            } else {
                input.whole()
            })
        })
    }

    /// The places of all that `run` uses, if one short launch can serve it there.
    pub fn in_place(
        &self,
        run: &[CheckedStateSequence],
        extent: &Extent,
        limits: &WgpuLimits,
    ) -> Option<Placed<'a>> {
        let cost = |each: &CheckedStateSequence| {
            each.tokens as usize + TOKENS_PER_STATE * (1 + each.saves as usize)
        };
        let starts = || run.iter().filter_map(CheckedStateSequence::start);
        // The second pool would be a ninth binding.
        let reads_initial = self.initial.is_some() && starts().next().is_some();
        if reads_initial || run.iter().map(cost).sum::<usize>() > extent.launch_tokens() {
            return None;
        }
        let span = |start: u32, len: u32| start as usize..(start + len) as usize;
        let busy = || run.iter().filter(|each| each.tokens > 0);
        let tokens = [
            hull(busy().map(|each| span(each.row, 1))),
            hull(busy().map(|each| span(each.first_token, each.tokens))),
        ];
        let saves =
            run.iter().flat_map(|each| each.saves(self.batch)).map(|save| save.slot as usize);
        let slots = hull(starts().chain(saves).map(|slot| slot..slot + 1));

        let mut inputs = [None; INPUTS];
        for (bound, part) in inputs.iter_mut().zip(self.parts(&tokens)) {
            if let Some(part) = part {
                *bound = Some(part.in_place(limits)?);
            }
        }
        let parts = [
            Some(tokens_of(self.out.as_input(), tokens)),
            self.states.as_ref().map(|pool| slots_of(pool.as_input(), slots)),
        ];
        let (mut written, mut earlier) = (<[_; 2]>::default(), None);
        for (place, part) in written.iter_mut().zip(parts.iter().flatten()) {
            let bound = part.in_place(limits)?;
            let clashes = |other: &Bound<'_>| Binding::share_a_buffer(other.view, bound.view);
            if inputs.iter().flatten().chain(&earlier).any(clashes) {
                return None;
            }
            (*place, earlier) = ((part.span(), bound.placement), Some(bound));
        }
        Some(Placed { inputs, written })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    pub inputs: [[u32; 4]; INPUTS],
    pub output: [u32; 4],
    pub start: [u32; 4],
    pub saved: [u32; 4],
    pub alone: [u32; 4],
    pub is_alone: u32,
    pub first_item: u32,
    pub groups: u32,
    pub scale: f32,
}

/// What all of a layer's launches have in common.
pub struct Launcher<'a, D: WgslDevice> {
    pub kernel: Kernel<'a, D>,
    pub table: View<'a, WgpuMemory>,
    pub extent: Extent,
    pub scale: f32,
}

impl<D: WgslDevice> Launcher<'_, D> {
    /// # Safety
    ///
    /// `placed` is that of the sequences which have these items.
    pub unsafe fn run_in_place(
        &self,
        items: Range<usize>,
        placed: Placed<'_>,
        tensors: &mut Tensors<'_>,
    ) -> Result<(), DeviceError> {
        let Placed { inputs, written: [(out_bytes, output), (state_bytes, pool)] } = placed;
        if out_bytes.is_empty() && state_bytes.is_empty() {
            return Ok(());
        }
        let first_item = items.start as u32;
        let params = Params { output, start: pool, saved: pool, first_item, ..Params::zeroed() };
        let mut nothing = WgpuMemory::default();
        let states = match &mut tensors.states {
            Some(states) => states.operand.view.reborrow().slice(state_bytes)?,
            None => ViewMut::new(&mut nothing),
        };
        let outputs = [tensors.out.operand.view.reborrow().slice(out_bytes)?, states];
        // SAFETY: the views hold every token and slot of those sequences.
        unsafe { self.launch(items.len(), inputs, outputs, params) }
    }

    /// # Safety
    ///
    /// The views must hold every token and slot of the items, where `params` places them.
    pub unsafe fn launch(
        &self,
        items: usize,
        inputs: [Option<Bound<'_>>; INPUTS],
        mut outputs: [ViewMut<'_, WgpuMemory>; 2],
        mut params: Params,
    ) -> Result<(), DeviceError> {
        // An input that is absent still has a binding, which is never read.
        let mut views = [self.table; 1 + INPUTS];
        for (index, bound) in inputs.into_iter().enumerate() {
            if let Some(bound) = bound {
                (views[1 + index], params.inputs[index]) = (bound.view, bound.placement);
            }
        }
        let groups = items * self.extent.groups;
        (params.groups, params.scale) = (groups as u32, self.scale);
        // SAFETY: the caller vouches for the addresses. No two sequences write a token or a slot,
        // and the workgroups of one have columns or tokens of their own.
        unsafe { self.kernel.launch_to(groups, &views, &mut outputs, &params) }
    }
}
