//! Queues a write of new keys or values to a paged cache.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use heedful_hal::{DeviceError, wgpu::WgpuMemory};

use super::{
    STAGE, WRITER, WgslDevice,
    input::{Input, Part, runs_that_fit},
    launch::{Kernel, MAX_THREADS, Output, RowWords, WidePlacement},
    scratch::Scratch,
};
use crate::{AppendArgs, Compiled, Slot};

const SLOT_WORDS: usize = size_of::<Slot>() / size_of::<u32>();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AppendParams {
    output: WidePlacement,
    source: [u32; 4],
    words: RowWords,
    slots_at: u32,
    first_token: u32,
    row_tokens: u32,
    scale: f32,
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
    let mut cache = Output::new(args.cache, spec.k_dtype);
    let [rows, row_tokens, heads, dim] = new.shape;

    let parts = |tokens: Range<usize>| -> [Part<'_>; 2] {
        let rows = tokens.start / row_tokens..tokens.end.div_ceil(row_tokens);
        let first = tokens.start % row_tokens;
        let in_row = if rows.len() == 1 { first..first + tokens.len() } else { 0..row_tokens };
        let slot_words = tokens.start * SLOT_WORDS..tokens.end * SLOT_WORDS;
        [new.part([rows, in_row, 0..heads, 0..dim]), slots.part([0..1, 0..1, 0..1, slot_words])]
    };
    let max_tokens = MAX_THREADS / (heads * cache.row_words);
    let fits = |tokens: Range<usize>| {
        tokens.len() <= max_tokens
            && parts(tokens).iter().all(|part| part.is_affordable(device.limits()))
    };

    let [mut new_stage, mut slots_stage] = [Scratch::default(), Scratch::default()];
    for tokens in runs_that_fit(0..rows * row_tokens, fits) {
        let [new, slots] = parts(tokens.clone());
        let (new, slots) = (new.bind(&copy, &mut new_stage)?, slots.bind(&copy, &mut slots_stage)?);
        let params = |output, words| AppendParams {
            output,
            source: new.placement,
            words,
            slots_at: slots.placement[0],
            first_token: tokens.start as u32,
            row_tokens: row_tokens as u32,
            scale: args.scale,
        };
        // SAFETY: the parts cover these tokens, whose slots are distinct and in the cache.
        unsafe {
            append.write_rows(tokens.len() * heads, &[new.view, slots.view], &mut cache, params)
        }?;
    }
    Ok(())
}
