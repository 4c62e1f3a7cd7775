//! Joins partial `(out, lse)` results that the caller gives.

use bytemuck::{Pod, Zeroable};
use heedful_hal::{
    DeviceError, Launch, ViewMut,
    cpu::{Block, CpuSource},
};

use super::{
    CpuDevice,
    element::{narrow, widen_from},
    rows::{RowLayout, Rows, RowsMut, f32_at},
    schedule::useful_threads,
    simd::Simd,
    workspace,
};
use crate::{Compiled, DType, KernelKey, MergeArgs};

/// Reading and weighing an element takes about as long as this many multiply-adds.
const WORK_PER_ELEMENT: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    outs: RowLayout,
    lses: RowLayout,
    out: RowLayout,
    lse: RowLayout,
    shape: [usize; 4],
}

pub fn source<S: Simd>(key: &KernelKey) -> CpuSource {
    CpuSource::new(run::<S>, workspace::bytes::<S>(&[key.spec.v_head_dim.div_ceil(S::LANES); 2]))
}

/// # Safety
///
/// As for [`Kernels::merge`](crate::Kernels::merge).
pub unsafe fn launch<D: CpuDevice>(
    device: &D,
    Compiled { key, program }: &Compiled<D>,
    args: MergeArgs<'_, [u8]>,
) -> Result<(), DeviceError> {
    let shape = args.outs.shape;
    let params = Params {
        outs: RowLayout::of(&args.outs, key.spec.dtype),
        lses: RowLayout::of(&args.lses, DType::F32),
        out: RowLayout::of(&args.out, key.spec.dtype),
        lse: args.lse.as_ref().map(|lse| RowLayout::of(lse, DType::F32)).unwrap_or_default(),
        shape,
    };
    let inputs = [args.outs.view, args.lses.view];
    let mut outputs = [args.out.view, args.lse.map_or(ViewMut::new(&mut [][..]), |lse| lse.view)];
    let mut launch = Launch::new([shape[1] as u32, 1, 1], &inputs, &mut outputs, &params);
    launch.useful_threads = useful_threads(
        shape.into_iter().fold(WORK_PER_ELEMENT, usize::saturating_mul),
        device.limits().wake_time,
    );
    // SAFETY: each block writes one token, and the caller vouches that tokens do not overlap.
    unsafe { device.launch(program, launch) }
}

/// # Safety
///
/// The block is one of a launch that [`launch`] made.
unsafe fn run<S: Simd>(block: Block<'_>) {
    let (simd, params) = (S::token(), bytemuck::pod_read_unaligned::<Params>(block.params));
    let ([states, _, heads, dim], token) = (params.shape, block.index[0] as usize);
    let outs = Rows { bytes: block.inputs[0].bytes(), layout: params.outs };
    let lses = Rows { bytes: block.inputs[1].bytes(), layout: params.lses };
    // SAFETY: only this block's token is written.
    let [mut out, mut lse] = unsafe {
        [RowsMut::new(&block.outputs[0], params.out), RowsMut::new(&block.outputs[1], params.lse)]
    };
    let [wide, total] = workspace::carve::<S, 2>(block.workspace, [dim.div_ceil(S::LANES); 2]);

    simd.enter(
        #[inline(always)]
        || {
            for head in 0..heads {
                let with_keys = (0..states)
                    .map(|state| (state, f32_at(lses.row([state, token, head]), 0)))
                    .filter(|&(_, lse)| lse != f32::NEG_INFINITY);
                let max = with_keys.clone().fold(f32::MIN, |max, (_, lse)| max.max(lse));
                let sum: f32 = with_keys.clone().map(|(_, lse)| (lse - max).exp()).sum();
                total.fill(simd.zero());
                for (state, lse) in with_keys {
                    let weight = simd.splat((lse - max).exp() / sum);
                    widen_from(simd, params.outs.dtype(), outs.row([state, token, head]), wide);
                    for (total, &value) in total.iter_mut().zip(wide.iter()) {
                        *total = simd.mul_add(weight, value, *total);
                    }
                }
                narrow(simd, total, params.out.dtype(), out.row([0, token, head]));
                if !lse.is_empty() {
                    lse.row([0, token, head]).copy_from_slice(&(max + sum.ln()).to_le_bytes());
                }
            }
        },
    );
}
