//! Queues a merge of the caller's partial results.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use heedful_hal::{DeviceError, wgpu::WgpuMemory};

use super::{
    input::{Input, runs_that_fit},
    launch::{Kernel, MAX_READS, Output, RowThreads, WgslDevice, WidePlacement},
    program::{STAGE, WRITER},
    scratch::Scratch,
};
use crate::{Compiled, DType, MergeArgs};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MergeParams {
    output: WidePlacement,
    outs: [u32; 4],
    lses: [u32; 4],
    threads: RowThreads,
    writes_lse: u32,
    first_token: u32,
    states: u32,
}

/// # Safety
///
/// As for [`Kernels::merge`](crate::Kernels::merge).
pub unsafe fn run<D: WgslDevice>(
    device: &D,
    programs: &[Compiled<D>],
    args: MergeArgs<'_, WgpuMemory>,
) -> Result<(), DeviceError> {
    let [copy, merge] = [STAGE, WRITER].map(|index| Kernel::new(device, &programs[index]));
    let dtype = programs[WRITER].key.spec.dtype;
    let inputs = [Input::new(args.outs, dtype), Input::new(args.lses, DType::F32)];
    let mut results = Output::results(args.out, args.lse, dtype);
    let [states, all_tokens, heads, dim] = args.outs.shape;

    let parts = |tokens: Range<usize>| {
        inputs.map(|input| input.part([0..states, tokens.clone(), 0..heads, 0..input.shape[3]]))
    };
    let fits = |tokens: Range<usize>| {
        tokens.len() <= MAX_READS / (heads * dim).saturating_mul(states.max(1))
            && parts(tokens).iter().all(|part| part.is_affordable(device.limits()))
    };

    let [mut outs_stage, mut lses_stage] = [Scratch::default(), Scratch::default()];
    for tokens in runs_that_fit(0..all_tokens, fits) {
        let [outs, lses] = parts(tokens.clone());
        let (outs, lses) = (outs.bind(&copy, &mut outs_stage)?, lses.bind(&copy, &mut lses_stage)?);
        for (output, writes_lse) in results.iter_mut().flatten() {
            let params = |output, threads| MergeParams {
                output,
                outs: outs.placement,
                lses: lses.placement,
                threads,
                writes_lse: *writes_lse,
                first_token: tokens.start as u32,
                states: states as u32,
            };
            // SAFETY: the parts cover every state of these tokens, which the outputs hold.
            unsafe {
                merge.write_rows(tokens.len() * heads, &[outs.view, lses.view], output, params)
            }?;
        }
    }
    Ok(())
}
