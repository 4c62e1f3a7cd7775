//! Serves one sequence through scratch memory of a fixed size, a few thousand tokens at a time.
//!
//! Its state is carried there from launch to launch. Outputs and saves are copied to the caller's
//! tensors a window at a time, so those may have any size, and share a buffer with anything.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use heedful_hal::DeviceError;

use super::launch::{INPUTS, Launcher, Params, Tensors, Written, slots_of, tokens_of};
use crate::{
    CheckedStateSequence, Operand,
    linear::items::tiles,
    wgsl::{
        input::{Part, runs_that_fit},
        launch::{Kernel, Output, RowThreads, WgslDevice, WidePlacement},
        scratch::{Scratch, scratch_budget},
    },
};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct UnstageParams {
    output: WidePlacement,
    staged: [u32; 4],
    shape: [u32; 3],
    threads: RowThreads,
}

pub struct Detour<D: WgslDevice> {
    /// The state as it is carried, and after that the copy of the one that it starts from.
    states: Scratch<D>,
    out: Scratch<D>,
    inputs: [Scratch<D>; INPUTS],
}

impl<D: WgslDevice> Default for Detour<D> {
    fn default() -> Self {
        let (states, out, inputs) = Default::default();
        Self { states, out, inputs }
    }
}

/// The placement of a copy of some of one row of a tensor, whose heads lie end to end, and its size.
fn dense(shape: [usize; 3], element_bytes: usize) -> ([u32; 4], usize) {
    let [outer, heads, dim] = shape;
    let head = (dim * element_bytes).next_multiple_of(size_of::<u32>());
    ([0, 0, heads * head, head].map(|bytes| bytes as u32), outer * heads * head)
}

impl<D: WgslDevice> Detour<D> {
    pub fn bytes(&self) -> usize {
        self.inputs.iter().chain([&self.states, &self.out]).map(Scratch::bytes).sum()
    }

    /// # Safety
    ///
    /// The layer's tensors must hold the sequence's tokens and slots.
    pub unsafe fn run(
        &mut self,
        launcher: &Launcher<'_, D>,
        [stage, unstage]: [&Kernel<'_, D>; 2],
        sequence: CheckedStateSequence,
        tensors: &mut Tensors<'_>,
    ) -> Result<(), DeviceError> {
        let (device, extent) = (stage.device, launcher.extent);
        let (saved, state_bytes) = dense(extent.state_shape, extent.state_dtype.size());
        self.states.reserve(device, 2 * state_bytes, "two states of one sequence")?;
        let pool = tensors.initial.or(tensors.states.as_ref().map(Written::as_input));
        let mut start = None;
        if let Some((pool, slot)) = pool.zip(sequence.start()).filter(|_| state_bytes > 0) {
            let first = slots_of(pool, slot..slot + 1);
            start = Some(first.copy_to(stage, self.states.view_mut(), state_bytes)?);
        }

        let (row, first) = (sequence.row as usize, sequence.first_token as usize);
        let [_, _, heads, dim] = tensors.out.operand.shape;
        let (output, token_bytes) = dense([1, heads, dim], tensors.out.dtype.size());
        let most = extent.launch_tokens().min(scratch_budget(device.limits()) / token_bytes);
        let saves = sequence.saves(tensors.batch).iter().map(|save| (save.after, Some(save.slot)));
        let mut done = first;
        for (after, slot) in saves.chain([(sequence.tokens, None)]) {
            let fits = |tokens: Range<usize>| {
                let parts = tensors.parts(&[row..row + 1, tokens.clone()]);
                let is_affordable = |part: &Part<'_>| part.is_affordable(device.limits());
                tokens.len() <= most
                    && parts[..tensors.by_token].iter().flatten().all(is_affordable)
            };
            let mut pieces = Vec::from_iter(runs_that_fit(done..first + after as usize, fits));
            // With no tokens, a launch still brings the state to where it is carried.
            pieces.extend((after == 0 && slot.is_some()).then_some(done..done));
            for tokens in pieces {
                let (region, mut inputs) = ([row..row + 1, tokens.clone()], [None; INPUTS]);
                for (index, (part, scratch)) in
                    tensors.parts(&region).iter().zip(&mut self.inputs).enumerate()
                {
                    inputs[index] =
                        part.as_ref().map(|part| part.bind(stage, scratch)).transpose()?;
                }
                self.out.reserve(device, tokens.len().max(1) * token_bytes, "a token's outputs")?;
                let from = if start.is_some() { 0 } else { u32::MAX };
                let skipped = (tokens.start as u32).wrapping_mul(output[2]);
                let params = Params {
                    output: [skipped.wrapping_neg(), 0, output[2], output[3]],
                    start: start.replace(saved).unwrap_or_default(),
                    saved,
                    alone: [row as u32, tokens.start as u32, tokens.len() as u32, from],
                    is_alone: 1,
                    ..Params::zeroed()
                };
                let outputs = [self.out.view_mut(), self.states.view_mut()];
                // SAFETY: the parts cover these tokens, and the scratch has room for their outputs
                // and for both states.
                unsafe {
                    launcher.launch(tiles(tokens.len(), extent.tile), inputs, outputs, params)
                }?;
                done = tokens.end;
                copy_out(unstage, (&self.out, output), &mut tensors.out, region)?;
            }
            if let Some((slot, pool)) = slot.map(|slot| slot as usize).zip(tensors.states.as_mut())
            {
                let region = [slot..slot + 1, 0..pool.operand.shape[1]];
                copy_out(unstage, (&self.states, saved), pool, region)?;
            }
        }
        Ok(())
    }
}

/// Copies from `scratch`, where it is [`dense`], to a region of one row of `target`.
fn copy_out<D: WgslDevice>(
    unstage: &Kernel<'_, D>,
    (scratch, staged): (&Scratch<D>, [u32; 4]),
    target: &mut Written<'_>,
    region: [Range<usize>; 2],
) -> Result<(), DeviceError> {
    let Operand { shape: [_, _, heads, dim], strides, .. } = target.operand;
    let (outer, bytes) = (region[1].len(), tokens_of(target.as_input(), region).span());
    let view = target.operand.view.reborrow().slice(bytes)?;
    let mut output =
        Output::new(Operand { view, shape: [1, outer, heads, dim], strides }, target.dtype);
    let shape = [heads, dim, target.dtype.size()].map(|size| size as u32);
    let params = |output, threads| UnstageParams { output, staged, shape, threads };
    // SAFETY: each row of the region is named once. wgpu bounds the reads of the scratch.
    unsafe { unstage.write_rows(outer * heads, &[scratch.view()], &mut output, params) }
}
