//! Writes new keys or values to their slots in a paged cache, quantizing them on the way.

use std::ops::Range;

use heedful_hal::{
    DeviceError, ViewMut,
    cpu::{Block, CpuSource},
};

use super::{
    element::{narrow, widen},
    launch::{self, CpuDevice, Size, params_of},
    rows::{RowLayout, Rows, RowsMut, f32_at},
    simd::{Simd, lanes, lanes_mut},
    workspace::Workspace,
};
use crate::{AppendArgs, AppendScales, Compiled, DType, KernelKey, KvFormat, Role, Slot};

const BLOCK_TOKENS: usize = 16;

/// Moving an element takes about as long as this many multiply-adds.
const WORK_PER_ELEMENT: usize = 8;

struct Params<'a> {
    new: Rows<'a>,
    slots: &'a [[u8; size_of::<Slot>()]],
    /// Scales to divide by, or nothing if they are computed.
    given: &'a [u8],
    cache: RowLayout,
    scales: RowLayout,
    shape: [usize; 4],
    scale: f32,
    new_dtype: DType,
    dtype: DType,
    format: KvFormat,
}

pub fn source<S: Simd>(key: &KernelKey) -> CpuSource {
    let dim = key.spec.head_dim.max(key.spec.v_head_dim);
    CpuSource::new(run::<S>, Workspace::measure(|workspace| _ = buffers::<S>(workspace, dim)))
}

/// One head, and a scale for each of its groups.
fn buffers<'a, S: Simd>(
    workspace: &mut Workspace<'a>,
    dim: usize,
) -> (&'a mut [S::Vector], &'a mut [f32]) {
    (workspace.take(dim.div_ceil(S::LANES)), workspace.take(dim))
}

/// # Safety
///
/// As for [`Kernels::append`](crate::Kernels::append).
pub unsafe fn launch<D: CpuDevice>(
    device: &D,
    Compiled { key, program }: &Compiled<D>,
    args: AppendArgs<'_, [u8]>,
) -> Result<(), DeviceError> {
    let spec = &key.spec;
    let (dtype, format) = if key.role == Role::AppendKeys {
        (spec.k_dtype, spec.k_format)
    } else {
        (spec.v_dtype, spec.v_format)
    };
    let (mut given, mut computed) = (&[][..], ViewMut::new(&mut [][..]));
    let mut scales = RowLayout::default();
    match args.scales {
        Some(AppendScales::Given(x)) => {
            (scales, given) = (RowLayout::of(&x, DType::F32), x.view.bytes())
        }
        Some(AppendScales::Computed(x)) => {
            (scales, computed) = (RowLayout::of(&x, DType::F32), x.view)
        }
        None => {}
    }
    let shape @ [rows, tokens, heads, dim] = args.new.shape;
    let (new, cache) = (Rows::of(args.new, spec.dtype), RowLayout::of(&args.cache, dtype));
    let params = Params {
        new,
        slots: args.slots.bytes().as_chunks().0,
        given,
        cache,
        scales,
        shape,
        scale: args.scale,
        new_dtype: spec.dtype,
        dtype,
        format,
    };
    let work = rows * tokens * heads * dim * WORK_PER_ELEMENT;
    let size = Size::new(device.limits(), (rows * tokens).div_ceil(BLOCK_TOKENS), work);
    // SAFETY: each token is in one block, and the caller vouches that no two share a slot.
    unsafe { launch::launch(device, program, size, &mut [args.cache.view, computed], &params) }
}

/// What one block reads and writes.
struct Appender<'a, S: Simd> {
    simd: S,
    params: &'a Params<'a>,
    given: Rows<'a>,
    cache: RowsMut,
    computed: RowsMut,
    head: &'a mut [S::Vector],
    scales: &'a mut [f32],
}

/// # Safety
///
/// The block is one of a launch that [`launch`] made.
unsafe fn run<S: Simd>(block: Block<'_>) {
    // SAFETY: the launch was given these parameters.
    let (simd, params) = (S::token(), unsafe { params_of::<Params<'_>>(&block) });
    let [rows, tokens, heads, dim] = params.shape;
    // SAFETY: only the slots of this block's tokens are written.
    let [cache, computed] = unsafe {
        [
            RowsMut::new(&block.outputs[0], params.cache),
            RowsMut::new(&block.outputs[1], params.scales),
        ]
    };
    let (head, scales) = buffers::<S>(&mut Workspace::new(block.workspace), dim);
    let mut appender = Appender {
        simd,
        params,
        given: Rows { bytes: params.given, layout: params.scales },
        cache,
        computed,
        head,
        scales: &mut scales[..params.scales.row_bytes / size_of::<f32>()],
    };
    let heads_to_a_scale = if params.scales.is_shared_by_heads() { heads } else { 1 };

    let first = block.index[0] as usize * BLOCK_TOKENS;
    simd.enter(
        #[inline(always)]
        || {
            for (token, &slot) in
                params.slots[..rows * tokens].iter().enumerate().skip(first).take(BLOCK_TOKENS)
            {
                let Slot { page, offset } = bytemuck::cast(slot);
                let Ok(page) = usize::try_from(page) else { continue };
                let (token, slot) = ([token / tokens, token % tokens], [page, offset as usize]);
                for head in (0..heads).step_by(heads_to_a_scale) {
                    appender.find_scales(token, slot, head..head + heads_to_a_scale);
                    for head in head..head + heads_to_a_scale {
                        appender.store(token, slot, head);
                    }
                }
            }
        },
    );
}

impl<S: Simd> Appender<'_, S> {
    /// Widens one head of a new token, and divides it by the whole tensor's scale.
    #[inline(always)]
    fn widen(&mut self, [row, token]: [usize; 2], head: usize) {
        widen(self.simd, self.params.new_dtype, self.params.new.row([row, token, head]), self.head);
        for value in self.head.iter_mut() {
            *value = self.simd.div(*value, self.simd.splat(self.params.scale));
        }
    }

    /// Reads the scales that `heads` share in a slot, or computes and writes them.
    #[inline(always)]
    fn find_scales(&mut self, token: [usize; 2], [page, offset]: [usize; 2], heads: Range<usize>) {
        let (index, dim) = ([page, offset, heads.start], self.params.shape[3]);
        if self.computed.is_empty() {
            let given = self.given.row(index);
            return self.scales.iter_mut().enumerate().for_each(|(i, to)| *to = f32_at(given, i));
        }
        self.scales.fill(0.0);
        for head in heads {
            self.widen(token, head);
            let groups = lanes(self.head)[..dim].chunks_exact(dim / self.scales.len());
            for (largest, group) in self.scales.iter_mut().zip(groups) {
                let peak = group.iter().fold(*largest, |largest, x| largest.max(x.abs()));
                // An integer cannot hold a NaN, so its scale does.
                let has_nan = group.iter().fold(largest.is_nan(), |any, x| any | x.is_nan());
                *largest = if has_nan { f32::NAN } else { peak };
            }
        }
        self.scales.iter_mut().for_each(|scale| *scale /= self.params.dtype.largest());
        self.computed.row(index).copy_from_slice(bytemuck::cast_slice(self.scales));
    }

    #[inline(always)]
    fn store(&mut self, token: [usize; 2], [page, offset]: [usize; 2], head: usize) {
        let Params { shape: [.., dim], scale, new_dtype, dtype, format, .. } = *self.params;
        if (new_dtype, scale) == (dtype, 1.0) {
            let from = self.params.new.row([token[0], token[1], head]);
            return self.cache.row([page, offset, head]).copy_from_slice(from);
        }
        self.widen(token, head);
        let (values, to) = (&mut lanes_mut(self.head)[..dim], self.cache.row([page, offset, head]));
        if let Some(coding) = format.coding() {
            let blocks = to.chunks_exact_mut(coding.bytes()).zip(values.as_chunks().0);
            return blocks.for_each(|(to, values)| coding.encode(values, to));
        }
        if let KvFormat::Scaled { groups } = format {
            for (group, &scale) in values.chunks_exact_mut(dim / groups).zip(&*self.scales) {
                group.iter_mut().for_each(|x| *x = if scale == 0.0 { 0.0 } else { *x / scale });
            }
        }
        narrow(self.simd, self.head, dtype, to);
    }
}
