//! Queues one layer's attention: for each wave, prefill or decode, and then reduce.
//!
//! A wave is one launch if bindings hold all its inputs. If not, it runs a sequence at a time, in
//! pieces whose inputs can each be bound in place or staged. A piece is made of whole items, so no
//! result depends on the cuts.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use heedful_hal::{DeviceError, View, wgpu::WgpuMemory};

use super::{
    STAGE, WRITER, WgslDevice,
    input::{Bound, Input, Pages, Part},
    launch::{Kernel, Output, RowWords, WidePlacement},
    plan::{LoweredWave, Plan},
    scratch::Scratch,
    work::Item,
};
use crate::{AttendArgs, DType, Spec};

/// Q, K, V, the mask, the bias and the slopes, in the order of their bindings.
type PerInput<T> = [Option<T>; 6];
const K: usize = 1;
const V: usize = 2;
const SLOPES: usize = 5;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AttendParams {
    placements: [[u32; 4]; 5],
    items_at: u32,
    groups: u32,
    first_kv_head: u32,
    kv_heads: u32,
    k_is_staged: u32,
    v_is_staged: u32,
    slopes_at: u32,
    scale: f32,
    softcap: f32,
    inverse_softcap: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ReduceParams {
    output: WidePlacement,
    words: RowWords,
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
    let Plan { spec, programs, waves, lists, states, stages } = plan;
    let inputs = [
        Some(Input::new(args.q, spec.dtype).in_vectors()),
        Some(Input::new(args.k, spec.k_dtype).in_vectors()),
        Some(Input::new(args.v, spec.v_dtype).in_vectors()),
        args.mask.map(|mask| Input::new(mask, DType::Bool)),
        args.bias.map(|bias| Input::new(bias, DType::F32)),
        args.alibi_slopes.map(Input::words),
    ];
    let [input_stages @ .., sinks_stage] = stages;
    let [copy, reduce] = [STAGE, WRITER].map(|index| Kernel::new(device, &programs[index]));
    let sinks = bind(sinks_stage, &copy, args.sinks.map(|sinks| Input::words(sinks).whole()))?;
    let mut results = Output::results(args.out, args.lse, spec.dtype);

    for (wave, list) in waves.iter().zip(&*lists) {
        let (kernel, list) = (Kernel::new(device, &programs[wave.program]), list.view());
        let (scale, softcap) = (args.scale, args.softcap.unwrap_or(1.0));
        let layer = Layer { spec, wave, list, inputs, scale, softcap, kernel, copy: &copy };
        // SAFETY: the wave was lowered from a checked batch, and the inputs hold all it names.
        unsafe { layer.attend(input_stages, states) }?;

        let slopes = bind(&mut input_stages[SLOPES], &copy, inputs[SLOPES].map(Input::whole))?;
        let bindings = [list, states.view(), view_or(sinks, list), view_or(slopes, list)];
        for (output, writes_lse) in results.iter_mut().flatten() {
            let params = |output, words| ReduceParams {
                output,
                words,
                writes_lse: *writes_lse,
                sinks_at: placement_of(sinks)[0],
                slopes_at: placement_of(slopes)[0],
                v_scale: args.v_scale,
            };
            let rows = wave.work.tokens.len() * spec.q_heads;
            // SAFETY: the wave's tokens are distinct tokens of the outputs, and the states that
            // they name have just been written.
            unsafe { reduce.write_rows(rows, &bindings, output, params) }?;
        }
    }
    Ok(())
}

fn bind<'a, D: WgslDevice>(
    stage: &'a mut Scratch<D>,
    copy: &Kernel<'_, D>,
    part: Option<Part<'a>>,
) -> Result<Option<Bound<'a>>, DeviceError> {
    part.map(|part| part.bind(copy, stage)).transpose()
}

/// A feature that is off still has a binding, which is never read.
fn view_or<'a>(bound: Option<Bound<'a>>, unread: View<'a, WgpuMemory>) -> View<'a, WgpuMemory> {
    bound.map_or(unread, |bound| bound.view)
}

fn placement_of(bound: Option<Bound<'_>>) -> [u32; 4] {
    bound.map_or([0; 4], |bound| bound.placement)
}

/// Some of a wave's items, for some of the KV heads.
struct Piece {
    items: Range<usize>,
    kv_heads: Range<usize>,
}

/// One wave with one layer's inputs.
struct Layer<'a, D: WgslDevice> {
    spec: &'a Spec,
    wave: &'a LoweredWave,
    list: View<'a, WgpuMemory>,
    inputs: PerInput<Input<'a>>,
    scale: f32,
    softcap: f32,
    kernel: Kernel<'a, D>,
    copy: &'a Kernel<'a, D>,
}

impl<'a, D: WgslDevice> Layer<'a, D> {
    /// # Safety
    ///
    /// The inputs must hold every token and page that the wave names, and `states` all its slots.
    unsafe fn attend(
        &self,
        stages: &mut [Scratch<D>; 6],
        states: &mut Scratch<D>,
    ) -> Result<(), DeviceError> {
        let (work, limits) = (&self.wave.work, self.kernel.device.limits());
        if work.items.is_empty() {
            return Ok(());
        }
        let all_heads = |items| Piece { items, kv_heads: 0..self.spec.kv_heads };
        let whole = self.inputs.map(|input| input.map(Input::whole));
        if whole.iter().flatten().all(|part| part.in_place(limits).is_some()) {
            // SAFETY: the whole inputs hold all that the wave reads.
            return unsafe { self.launch(&all_heads(0..work.items.len()), whole, stages, states) };
        }
        let mut pieces: Vec<_> = work.sequences.iter().cloned().map(all_heads).collect();
        while let Some(piece) = pieces.pop() {
            let parts = self.parts(&piece);
            match self.halves(&piece, &parts) {
                Some(halves) => pieces.extend(halves),
                // SAFETY: `parts` covers the rows and keys of each of the piece's items.
                None => unsafe { self.launch(&piece, parts, stages, states) }?,
            }
        }
        Ok(())
    }

    /// What a piece of one sequence reads.
    fn parts(&self, Piece { items, kv_heads }: &Piece) -> PerInput<Part<'a>> {
        let (items, group) = (&self.wave.work.items[items.clone()], self.spec.group_size());
        let keys = span(items.iter().map(|item| item.key_start..item.key_end));
        let tokens = span(items.iter().map(|item| {
            item.query_index
                ..item.query_index + (item.first_member + item.rows).div_ceil(group as u32)
        }));
        let (query_row, key_row) = (items[0].query_row as usize, items[0].key_row as usize);
        let q_heads = kv_heads.start * group..kv_heads.end * group;
        let by_query = |input: Input<'a>, last_axis| {
            input.part([query_row..query_row + 1, tokens.clone(), q_heads.clone(), last_axis])
        };

        let pages = self.spec.page_size.map(|size| self.pages(&items[0], &keys, size));
        let first = if pages.is_some() { 0 } else { items[0].key_index as usize };
        let by_key = |input: Input<'a>| {
            let keys = first + keys.start..first + keys.end;
            let region = [key_row..key_row + 1, keys, kv_heads.clone(), 0..input.shape[3]];
            Part { input, region, pages }
        };

        let [q, k, v, mask, bias, slopes] = self.inputs;
        [
            q.map(|q| by_query(q, 0..q.shape[3])),
            k.map(by_key),
            v.map(by_key),
            mask.map(|mask| by_query(mask, keys.clone())),
            bias.map(|bias| by_query(bias, keys.clone())),
            slopes.map(Input::whole),
        ]
    }

    fn pages(&self, item: &Item, keys: &Range<usize>, size: usize) -> Pages<'a> {
        let entry = |key: usize| item.key_index.wrapping_add((key / size) as u32) as usize;
        let ids = &self.wave.work.pages[entry(keys.start)..=entry(keys.end - 1)];
        let Range { start: lowest, end: past } = span(ids.iter().map(|&id| id..id + 1));
        let table_at = item.key_index.wrapping_add(self.wave.tables_at as u32);
        Pages { list: self.list, table_at, size, lowest, highest: past - 1 }
    }

    /// Cuts a piece that would need too large a stage, if it can be cut.
    fn halves(
        &self,
        Piece { items, kv_heads }: &Piece,
        parts: &PerInput<Part<'_>>,
    ) -> Option<[Piece; 2]> {
        let limits = self.kernel.device.limits();
        let affordable = |parts: &[Option<Part<'_>>]| {
            parts.iter().flatten().all(|part| part.is_affordable(limits))
        };
        if affordable(parts) {
            return None;
        }
        // The tiles of one split read the same keys, so parting them would only copy those twice.
        let split_keys = self.wave.work.items[items.start].split_keys as usize;
        let is_one_split = parts[K].as_ref().is_some_and(|k| k.region[1].len() <= split_keys);
        let prefers_heads = items.len() == 1 || (is_one_split && !affordable(&parts[K..=V]));
        let halve = |Range { start, end }: Range<usize>| {
            [start..start.midpoint(end), start.midpoint(end)..end]
        };
        if prefers_heads && kv_heads.len() > 1 {
            return Some(
                halve(kv_heads.clone()).map(|kv_heads| Piece { items: items.clone(), kv_heads }),
            );
        }
        (items.len() > 1)
            .then(|| halve(items.clone()).map(|items| Piece { items, kv_heads: kv_heads.clone() }))
    }

    /// # Safety
    ///
    /// `parts` must cover all that the piece reads, and `states` hold all the wave's slots.
    unsafe fn launch(
        &self,
        Piece { items, kv_heads }: &Piece,
        parts: PerInput<Part<'a>>,
        stages: &mut [Scratch<D>; 6],
        states: &mut Scratch<D>,
    ) -> Result<(), DeviceError> {
        let mut bound = [None; 6];
        for ((bound, stage), part) in bound.iter_mut().zip(stages).zip(parts) {
            *bound = bind(stage, self.copy, part)?;
        }
        let [placements @ .., slopes] = bound.map(placement_of);
        let is_staged = |input: usize| bound[input].is_some_and(|bound| bound.is_staged).into();
        let groups = items.len() * kv_heads.len();
        let items_at =
            self.wave.work.pages.len() + items.start * size_of::<Item>() / size_of::<u32>();
        let params = AttendParams {
            placements,
            items_at: items_at as u32,
            groups: groups as u32,
            first_kv_head: kv_heads.start as u32,
            kv_heads: kv_heads.len() as u32,
            k_is_staged: is_staged(K),
            v_is_staged: is_staged(V),
            slopes_at: slopes[0],
            scale: self.scale,
            softcap: self.softcap,
            inverse_softcap: self.softcap.recip(),
        };
        let [q, k, v, mask, bias, slopes] = bound.map(|bound| view_or(bound, self.list));
        let inputs = [self.list, q, k, v, mask, bias, slopes];
        // SAFETY: the caller vouches for the reads, and each state belongs to one item and head.
        unsafe { self.kernel.launch(groups, &inputs, states.view_mut(), &params) }
    }
}

/// The least range that holds all of `ranges`, of which there is at least one.
fn span(ranges: impl Iterator<Item = Range<u32>>) -> Range<usize> {
    let (start, end) = ranges
        .fold((u32::MAX, 0), |(start, end), range| (start.min(range.start), end.max(range.end)));
    start as usize..end as usize
}
