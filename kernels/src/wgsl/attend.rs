//! Queues one layer's attention: for each wave, prefill or decode, and then reduce.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use heedful_hal::{DeviceError, View, wgpu::WgpuMemory};

use super::{
    bindings::{self, INPUTS, LISTS, PerInput, SLOPES, STATES},
    input::{Bound, Input, Part},
    launch::{Kernel, MAX_MULTIPLY_ADDS, Output, RowThreads, WgslDevice, WidePlacement},
    pieces::{Piece, WaveInputs},
    plan::Plan,
    program::{REPEATS, STAGE, WRITER},
    scratch::Scratch,
    tiling::{QUAD_BYTES, slot_bytes},
};
use crate::{AttendArgs, Compiled, DType};

/// Few rows wait for memory, and small heads for their softmax, as long as if they had these sizes.
const LEAST_COSTED_ROWS: usize = 16;
const LEAST_COSTED_DIMS: usize = 128;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AttendParams {
    placements: [[u32; 4]; INPUTS],
    staged: u32,
    items_at: u32,
    first_item: u32,
    first_kv_head: u32,
    kv_heads: u32,
    first_group: u32,
    groups: u32,
    list_places: u32,
    scale: f32,
    softcap: f32,
    inverse_softcap: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ReduceParams {
    output: WidePlacement,
    threads: RowThreads,
    writes_lse: u32,
    sinks_at: u32,
    slopes_at: u32,
    v_scale: f32,
}

/// # Safety
///
/// As for [`Kernels::attend`](crate::Kernels::attend).
pub unsafe fn run<D: WgslDevice>(
    device: &D,
    plan: &mut Plan<D>,
    args: AttendArgs<'_, WgpuMemory>,
) -> Result<(), DeviceError> {
    let Plan { spec, programs, waves, lists, states, stages, .. } = plan;
    let inputs = [
        args.key_indices.map(|lists| Input::new(lists, DType::I32)),
        Some(Input::new(args.k, spec.k_dtype).in_vectors()),
        Some(Input::new(args.v, spec.v_dtype).in_vectors()),
        args.k_scales.map(|scales| Input::new(scales, DType::F32)),
        args.v_scales.map(|scales| Input::new(scales, DType::F32)),
        args.mask.map(|mask| Input::new(mask, DType::Bool)),
        args.bias.map(|bias| Input::new(bias, DType::F32)),
        Some(Input::new(args.q, spec.dtype).in_vectors()),
        args.alibi_slopes.map(Input::words),
    ];
    let [stages @ .., sinks_stage] = stages;
    let [copy, reduce] = [STAGE, WRITER].map(|index| Kernel::new(device, &programs[index]));
    let sinks = args.sinks.map(|sinks| Input::words(sinks).whole().bind(&copy, sinks_stage));
    let sinks = sinks.transpose()?;
    let mut results = Output::results(args.out, args.lse, spec.dtype);
    let softcap = args.softcap.unwrap_or(1.0);
    let params = AttendParams {
        scale: args.scale,
        softcap,
        inverse_softcap: softcap.recip(),
        ..Zeroable::zeroed()
    };

    for ((program, wave), list) in waves.iter().zip(&*lists) {
        let wave_inputs = WaveInputs { spec, wave, list: list.view(), inputs };
        let program = &programs[*program];
        let mut launcher = Launcher { wave_inputs, device, programs, program, copy: &copy, params };
        // SAFETY: the wave was lowered from a checked batch, and the inputs hold all it names.
        unsafe { launcher.attend(stages, states) }?;

        let slopes = inputs[SLOPES].map(|slopes| slopes.whole().bind(&copy, &mut stages[SLOPES]));
        let (slopes, list) = (slopes.transpose()?, list.view());
        let bindings = [list, states.view(), view_or(sinks, list), view_or(slopes, list)];
        for (output, writes_lse) in results.iter_mut().flatten() {
            let params = |output, threads| ReduceParams {
                output,
                threads,
                writes_lse: *writes_lse,
                sinks_at: sinks.map_or(0, |sinks| sinks.placement[0]),
                slopes_at: slopes.map_or(0, |slopes| slopes.placement[0]),
                v_scale: args.v_scale,
            };
            let rows = wave.tokens.len() * spec.q_heads;
            // SAFETY: the wave's tokens are distinct tokens of the outputs, and the states that
            // they name have just been written.
            unsafe { reduce.write_rows(rows, &bindings, output, params) }?;
        }
    }
    Ok(())
}

/// A feature that is off still has a binding, which is never read.
fn view_or<'a>(bound: Option<Bound<'a>>, unread: View<'a, WgpuMemory>) -> View<'a, WgpuMemory> {
    bound.map_or(unread, |bound| bound.view)
}

/// Launches prefill or decode for one wave of one layer.
struct Launcher<'a, D: WgslDevice> {
    wave_inputs: WaveInputs<'a>,
    device: &'a D,
    programs: &'a [Compiled<D>],
    /// The one of them that attends.
    program: &'a Compiled<D>,
    copy: &'a Kernel<'a, D>,
    /// What all the wave's launches have in common.
    params: AttendParams,
}

impl<'a, D: WgslDevice> Launcher<'a, D> {
    /// # Safety
    ///
    /// The inputs must hold every token and page that the wave names, and `states` all its slots
    /// and spilled inputs.
    unsafe fn attend(
        &mut self,
        stages: &mut [Scratch<D>; INPUTS],
        states: &mut Scratch<D>,
    ) -> Result<(), DeviceError> {
        if self.wave_inputs.wave.items.is_empty() {
            return Ok(());
        }
        self.params.items_at = self.wave_inputs.wave.items_at() as u32;
        self.params.list_places = self.wave_inputs.list_places() as u32;
        self.spill(states)?;
        for (piece, parts) in self.wave_inputs.pieces(self.device.limits()) {
            // SAFETY: `parts` and what was spilled cover the rows and keys of the piece's items.
            unsafe { self.launch(&piece, parts, stages, states) }?;
        }
        Ok(())
    }

    /// Copies the inputs that have no binding behind the wave's states.
    fn spill(&mut self, states: &mut Scratch<D>) -> Result<(), DeviceError> {
        let mut at = self.wave_inputs.wave.slots * slot_bytes(self.wave_inputs.spec);
        for (input, part) in self.wave_inputs.spilled_parts() {
            self.params.placements[input] = part.copy_to(self.copy, states.view_mut(), at)?;
            self.params.staged |= 1 << input;
            if input == LISTS {
                self.drop_repeats(&part, states, at)?;
            }
            at += part.staged_bytes().next_multiple_of(QUAD_BYTES);
        }
        Ok(())
    }

    /// Makes a set of each list in the copy at byte `at`.
    fn drop_repeats(
        &self,
        lists: &Part<'_>,
        states: &mut Scratch<D>,
        at: usize,
    ) -> Result<(), DeviceError> {
        let WaveInputs { spec, wave, .. } = self.wave_inputs;
        let [rows, tokens, heads, bytes] = lists.staged_shape();
        let keys_end = wave.tokens.iter().map(|token| token.key_end).max().unwrap_or(0);
        let index_block = spec.key_lists.map_or(1, |lists| lists.index_block);
        let (lists, entries_end) =
            (rows * tokens * heads, (keys_end as usize).div_ceil(index_block));
        let params = [at / 4, lists, bytes / 4, entries_end].map(|value| value as u32);
        let kernel = Kernel::new(self.device, &self.programs[REPEATS]);
        // SAFETY: each workgroup keeps to its own list, which has just been copied there.
        unsafe { kernel.launch(lists, &[], states.view_mut(), &params) }
    }

    /// # Safety
    ///
    /// `parts` must cover all that the piece reads of the inputs that are not spilled.
    unsafe fn launch(
        &self,
        piece: &Piece,
        parts: PerInput<Part<'a>>,
        stages: &mut [Scratch<D>; INPUTS],
        states: &mut Scratch<D>,
    ) -> Result<(), DeviceError> {
        let (mut params, bindings) = (self.params, bindings::bindings(self.wave_inputs.spec));
        let mut views = [self.wave_inputs.list; STATES];
        let lists =
            Bound { view: states.view(), placement: params.placements[LISTS], is_staged: true };
        for (input, (part, stage)) in parts.into_iter().zip(stages).enumerate() {
            let (Some(part), Some(binding)) = (part, bindings[input]) else { continue };
            let bound = match part.in_place(self.device.limits()) {
                Some(bound) => bound,
                None => part.with_lists(lists).stage(self.copy, stage)?,
            };
            (views[binding], params.placements[input]) = (bound.view, bound.placement);
            params.staged |= u32::from(bound.is_staged) << input;
        }

        params.first_item = piece.items.start as u32;
        (params.first_kv_head, params.kv_heads) =
            (piece.kv_heads.start as u32, piece.kv_heads.len() as u32);
        let kernel = Kernel::new(self.device, self.program);
        for groups in self.dispatches(piece) {
            (params.first_group, params.groups) = (groups.start as u32, groups.len() as u32);
            // SAFETY: the caller vouches for the reads, and each state has one item and head.
            unsafe { kernel.launch(groups.len(), &views, states.view_mut(), &params) }?;
        }
        Ok(())
    }

    /// Cuts a piece's workgroups into runs that no watchdog would end.
    fn dispatches(&self, Piece { items, kv_heads }: &Piece) -> Vec<Range<usize>> {
        let (spec, tile) = (self.wave_inputs.spec, self.program.key.tile);
        let dims = (spec.head_dim + spec.v_head_dim).max(LEAST_COSTED_DIMS);
        let most_keys = MAX_MULTIPLY_ADDS / (tile.rows.max(LEAST_COSTED_ROWS) * dims);
        let (mut dispatches, mut groups, mut room) = (Vec::new(), 0..0, most_keys);
        for item in &self.wave_inputs.wave.items[items.clone()] {
            let (keys, mut heads) = (item.keys().len().max(tile.keys), kv_heads.len());
            while heads > 0 {
                if room < keys {
                    dispatches.push(groups.clone());
                    (groups.start, room) = (groups.end, most_keys.max(keys));
                }
                let taken = heads.min(room / keys);
                (groups.end, heads, room) =
                    (groups.end + taken, heads - taken, room - taken * keys);
            }
        }
        dispatches.push(groups);
        dispatches
    }
}
