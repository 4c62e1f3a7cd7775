//! Queues a write of new keys or values to a paged cache, and of their scales if it has any.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use heedful_hal::{DeviceError, View, wgpu::WgpuMemory};

use super::{
    input::{By, Gather, Input, Part, runs_that_fit},
    launch::{Kernel, MAX_READS, Output, RowThreads, WgslDevice, WidePlacement},
    program::{STAGE, WRITER},
    scratch::Scratch,
    source::groups,
};
use crate::{AppendArgs, AppendScales, Compiled, DType, Slot};

const SLOT_WORDS: usize = size_of::<Slot>() / size_of::<u32>();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AppendParams {
    output: WidePlacement,
    source: [u32; 4],
    given_scales: [u32; 4],
    threads: RowThreads,
    slots_at: u32,
    first_token: u32,
    row_tokens: u32,
    scale: f32,
    scales_are_given: u32,
    scales_are_staged: u32,
    groups_span_heads: u32,
    writes_scales: u32,
}

/// # Safety
///
/// As for [`Kernels::append`](crate::Kernels::append).
pub unsafe fn run<D: WgslDevice>(
    device: &D,
    programs: &[Compiled<D>],
    args: AppendArgs<'_, WgpuMemory>,
) -> Result<(), DeviceError> {
    let [copy, append] = [STAGE, WRITER].map(|index| Kernel::new(device, &programs[index]));
    let spec = &programs[WRITER].key.spec;
    let (new, slots) = (Input::new(args.new, spec.dtype), Input::words(args.slots));
    let [rows, row_tokens, heads, dim] = new.shape;
    let (given, computed) = match args.scales {
        None => (None, None),
        Some(AppendScales::Given(scales)) => (Some(Input::new(scales, DType::F32)), None),
        Some(AppendScales::Computed(scales)) => (None, Some(scales)),
    };
    let spans_heads = computed.as_ref().is_some_and(|scales| scales.shape[2] == 1);
    let output = |tensor, dtype| Output::new(tensor, dtype).in_parts(groups(spec.k_format, dim));
    let mut outputs =
        [Some(output(args.cache, spec.k_dtype)), computed.map(|scales| output(scales, DType::F32))];

    let parts = |tokens: Range<usize>| -> [Part<'_>; 2] {
        let rows = tokens.start / row_tokens..tokens.end.div_ceil(row_tokens);
        let first = tokens.start % row_tokens;
        let in_row = if rows.len() == 1 { first..first + tokens.len() } else { 0..row_tokens };
        let slot_words = tokens.start * SLOT_WORDS..tokens.end * SLOT_WORDS;
        [new.part([rows, in_row, 0..heads, 0..dim]), slots.part([0..1, 0..1, 0..1, slot_words])]
    };
    let max_tokens = MAX_READS / (heads * dim * if spans_heads { heads } else { 1 });
    let fits = |tokens: Range<usize>| {
        let scales = given.map(|scales| scales_of(scales, heads, tokens.clone(), (slots.view, 0)));
        let mut parts = parts(tokens.clone()).into_iter().chain(scales);
        tokens.len() <= max_tokens && parts.all(|part| part.is_affordable(device.limits()))
    };

    let [new_stage, slots_stage, scales_stage] = &mut <[Scratch<D>; 3]>::default();
    for tokens in runs_that_fit(0..rows * row_tokens, fits) {
        let [new, slots] = parts(tokens.clone());
        let (new, slots) = (new.bind(&copy, new_stage)?, slots.bind(&copy, slots_stage)?);
        let table = (slots.view, slots.placement[0]);
        let scales = given.map(|scales| scales_of(scales, heads, tokens.clone(), table));
        let scales = scales.map(|scales| scales.bind(&copy, scales_stage)).transpose()?;
        let inputs = [new.view, slots.view, scales.map_or(slots.view, |scales| scales.view)];
        for (output, writes_scales) in outputs.iter_mut().flatten().zip(0..) {
            let params = |output, threads| AppendParams {
                output,
                source: new.placement,
                given_scales: scales.map_or([0; 4], |scales| scales.placement),
                threads,
                slots_at: slots.placement[0],
                first_token: tokens.start as u32,
                row_tokens: row_tokens as u32,
                scale: args.scale,
                scales_are_given: scales.is_some().into(),
                scales_are_staged: scales.is_some_and(|scales| scales.is_staged).into(),
                groups_span_heads: spans_heads.into(),
                writes_scales,
            };
            // SAFETY: the parts cover these tokens, whose slots are distinct and in the cache.
            unsafe { append.write_rows(tokens.len() * heads, &inputs, output, params) }?;
        }
    }
    Ok(())
}

/// What `tokens` read of given scales. Only the device has their slots, so that may be any row.
fn scales_of<'a>(
    scales: Input<'a>,
    heads: usize,
    tokens: Range<usize>,
    (slots, slots_at): (View<'a, WgpuMemory>, u32),
) -> Part<'a> {
    let mut part = scales.whole();
    part.region[2] = 0..heads;
    part.gather =
        Some(Gather { by: By::Slot(slots_at), table: slots, axes: [0..1, tokens], lists: None });
    part
}
