//! Joins partial `(out, lse)` results that the caller gives.

use heedful_hal::{
    DeviceError, ViewMut,
    cpu::{Block, CpuSource},
};

use super::{
    element::{narrow, widen},
    launch::{self, CpuDevice, Size, params_of},
    rows::{RowLayout, Rows, RowsMut, f32_at},
    simd::Simd,
    workspace::Workspace,
};
use crate::{Compiled, DType, KernelKey, MergeArgs};

/// Reading and weighing an element takes about as long as this many multiply-adds.
const WORK_PER_ELEMENT: usize = 8;

struct Params<'a> {
    dtype: DType,
    outs: Rows<'a>,
    lses: Rows<'a>,
    out: RowLayout,
    lse: RowLayout,
    shape: [usize; 4],
}

pub fn source<S: Simd>(key: &KernelKey) -> CpuSource {
    let bytes = Workspace::measure(|workspace| _ = buffers::<S>(workspace, key.spec.v_head_dim));
    CpuSource::new(run::<S>, bytes)
}

fn buffers<'a, S: Simd>(workspace: &mut Workspace<'a>, dim: usize) -> [&'a mut [S::Vector]; 2] {
    [(); 2].map(|()| workspace.take(dim.div_ceil(S::LANES)))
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
        dtype: key.spec.dtype,
        outs: Rows::of(args.outs, key.spec.dtype),
        lses: Rows::of(args.lses, DType::F32),
        out: RowLayout::of(&args.out, key.spec.dtype),
        lse: RowLayout::of_optional(&args.lse, DType::F32),
        shape,
    };
    let mut outputs = [args.out.view, args.lse.map_or(ViewMut::new(&mut [][..]), |lse| lse.view)];
    let work = shape.into_iter().fold(WORK_PER_ELEMENT, usize::saturating_mul);
    let size = Size::new(device.limits(), shape[1], work);
    // SAFETY: each block writes one token, and the caller vouches that tokens do not overlap.
    unsafe { launch::launch(device, program, size, &mut outputs, &params) }
}

/// # Safety
///
/// The block is one of a launch that [`launch`] made.
unsafe fn run<S: Simd>(block: Block<'_>) {
    // SAFETY: the launch was given these parameters.
    let (simd, params) = (S::token(), unsafe { params_of::<Params<'_>>(&block) });
    let ([states, _, heads, dim], token) = (params.shape, block.index[0] as usize);
    let &Params { outs, lses, .. } = params;
    // SAFETY: only this block's token is written.
    let [mut out, mut lse] = unsafe {
        [RowsMut::new(&block.outputs[0], params.out), RowsMut::new(&block.outputs[1], params.lse)]
    };
    let [wide, total] = buffers::<S>(&mut Workspace::new(block.workspace), dim);

    simd.enter(
        #[inline(always)]
        || {
            for head in 0..heads {
                let with_keys = (0..states)
                    .map(|state| (state, f32_at(lses.row([state, token, head]), 0)))
                    .filter(|&(_, lse)| !lse.is_infinite());
                let max = with_keys.clone().fold(f32::MIN, |max, (_, lse)| max.max(lse));
                let sum: f32 = with_keys.clone().map(|(_, lse)| (lse - max).exp()).sum();
                total.fill(simd.zero());
                for (state, lse) in with_keys {
                    let weight = simd.splat((lse - max).exp() / sum);
                    widen(simd, params.dtype, outs.row([state, token, head]), wide);
                    for (total, &value) in total.iter_mut().zip(wide.iter()) {
                        *total = simd.mul_add(weight, value, *total);
                    }
                }
                narrow(simd, total, params.dtype, out.row([0, token, head]));
                if !lse.is_empty() {
                    lse.row([0, token, head]).copy_from_slice(&(max + sum.ln()).to_le_bytes());
                }
            }
        },
    );
}
