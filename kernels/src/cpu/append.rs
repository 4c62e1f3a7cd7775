//! Writes new keys or values to their slots in a paged cache.

use bytemuck::{Pod, Zeroable};
use heedful_hal::{
    DeviceError, Launch,
    cpu::{Block, CpuSource},
};

use super::{
    CpuDevice,
    element::{narrow, widen_from},
    rows::{RowLayout, Rows, RowsMut},
    schedule::useful_threads,
    simd::Simd,
    workspace,
};
use crate::{AppendArgs, Compiled, KernelKey, Role, Slot};

const BLOCK_TOKENS: usize = 16;

/// Moving an element takes about as long as this many multiply-adds.
const WORK_PER_ELEMENT: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    new: RowLayout,
    cache: RowLayout,
    shape: [usize; 4],
    scale: f64,
}

pub fn source<S: Simd>(key: &KernelKey) -> CpuSource {
    let dim = key.spec.head_dim.max(key.spec.v_head_dim);
    CpuSource::new(run::<S>, workspace::bytes::<S>(&[dim.div_ceil(S::LANES)]))
}

/// # Safety
///
/// As for [`Kernels::append`](crate::Kernels::append).
pub unsafe fn launch<D: CpuDevice>(
    device: &D,
    Compiled { key, program }: &Compiled<D>,
    args: AppendArgs<'_, [u8]>,
) -> Result<(), DeviceError> {
    let stored = if key.role == Role::AppendKeys { key.spec.k_dtype } else { key.spec.v_dtype };
    let shape @ [rows, tokens, heads, dim] = args.new.shape;
    let params = Params {
        new: RowLayout::of(&args.new, key.spec.dtype),
        cache: RowLayout::of(&args.cache, stored),
        shape,
        scale: args.scale.into(),
    };
    let (inputs, mut outputs) = ([args.new.view, args.slots], [args.cache.view]);
    let blocks = (rows * tokens).div_ceil(BLOCK_TOKENS) as u32;
    let mut launch = Launch::new([blocks, 1, 1], &inputs, &mut outputs, &params);
    launch.useful_threads =
        useful_threads(rows * tokens * heads * dim * WORK_PER_ELEMENT, device.limits().wake_time);
    // SAFETY: each token is in one block, and the caller vouches that no two share a slot.
    unsafe { device.launch(program, launch) }
}

/// # Safety
///
/// The block is one of a launch that [`launch`] made.
unsafe fn run<S: Simd>(block: Block<'_>) {
    let (simd, params) = (S::token(), bytemuck::pod_read_unaligned::<Params>(block.params));
    let [rows, tokens, heads, dim] = params.shape;
    let new = Rows { bytes: block.inputs[0].bytes(), layout: params.new };
    let slots = block.inputs[1].bytes().as_chunks::<{ size_of::<Slot>() }>().0;
    // SAFETY: only the slots of this block's tokens are written.
    let mut cache = unsafe { RowsMut::new(&block.outputs[0], params.cache) };
    let [wide] = workspace::carve::<S, 1>(block.workspace, [dim.div_ceil(S::LANES)]);
    let is_copy = params.new.dtype() == params.cache.dtype() && params.scale == 1.0;

    let first = block.index[0] as usize * BLOCK_TOKENS;
    simd.enter(
        #[inline(always)]
        || {
            for (token, &slot) in
                slots[..rows * tokens].iter().enumerate().skip(first).take(BLOCK_TOKENS)
            {
                let Slot { page, offset } = bytemuck::cast(slot);
                let Ok(page) = usize::try_from(page) else { continue };
                for head in 0..heads {
                    let from = new.row([token / tokens, token % tokens, head]);
                    let to = cache.row([page, offset as usize, head]);
                    if is_copy {
                        to.copy_from_slice(from);
                        continue;
                    }
                    widen_from(simd, params.new.dtype(), from, wide);
                    for value in wide.iter_mut() {
                        *value = simd.div(*value, simd.splat(params.scale as f32));
                    }
                    narrow(simd, wide, params.cache.dtype(), to);
                }
            }
        },
    );
}
