//! The arguments of attention, as the host gathers them for its launches and as a block sees them.

use heedful_hal::{View, cpu::Block};

use super::{
    dense::Bounds,
    element::widening_factor,
    format::Stored,
    launch::params_of,
    rows::{RowLayout, Rows},
    schedule::Schedule,
};
use crate::{AttendArgs, CheckedBatch, DType, Spec};

/// Q, K, V, their scales, the mask, the bias, the key lists, sinks, slopes and the mask's bounds.
const INPUTS: usize = 11;

/// What every launch of one layer is given, beside its memory.
pub struct Params<'a> {
    pub batch: &'a CheckedBatch,
    pub schedule: &'a Schedule,
    /// Those of the inputs that have rows.
    layouts: [RowLayout; 8],
    pub out: RowLayout,
    pub lse: RowLayout,
    /// These two include the widening factors of K and of V.
    pub q_scale: f32,
    pub out_scale: f32,
    pub softcap: Option<f32>,
}

impl<'a> Params<'a> {
    pub fn new(
        batch: &'a CheckedBatch,
        schedule: &'a Schedule,
        args: &AttendArgs<'_, [u8]>,
    ) -> Self {
        let spec = &schedule.blocking.spec;
        Self {
            batch,
            schedule,
            layouts: [
                RowLayout::of(&args.q, spec.dtype),
                RowLayout::of(&args.k, spec.k_dtype),
                RowLayout::of(&args.v, spec.v_dtype),
                RowLayout::of_optional(&args.k_scales, DType::F32),
                RowLayout::of_optional(&args.v_scales, DType::F32),
                RowLayout::of_optional(&args.mask, DType::Bool),
                RowLayout::of_optional(&args.bias, DType::F32),
                RowLayout::of_optional(&args.key_indices, DType::I32),
            ],
            out: RowLayout::of(&args.out, spec.dtype),
            lse: RowLayout::of_optional(&args.lse, DType::F32),
            q_scale: args.scale * widening_factor(spec.k_dtype),
            out_scale: args.v_scale * widening_factor(spec.v_dtype),
            softcap: args.softcap,
        }
    }

    /// Whether all heads have the same mask and bias, if there are any.
    pub fn heads_share_dense_masks(&self) -> bool {
        let [.., mask, bias, _] = self.layouts;
        mask.is_shared_by_heads() && bias.is_shared_by_heads()
    }
}

/// The views that [`Call::unpack`] expects. One that is absent is empty, as the last is at first.
pub fn inputs<'a>(args: &AttendArgs<'a, [u8]>) -> [View<'a>; INPUTS] {
    let optional = [args.k_scales, args.v_scales, args.mask, args.bias, args.key_indices];
    let optional = optional.into_iter().map(|operand| operand.map(|operand| operand.view));
    let required = [args.q, args.k, args.v].map(|operand| Some(operand.view));
    let mut views = required.into_iter().chain(optional).chain([args.sinks, args.alibi_slopes]);
    std::array::from_fn(|_| views.next().flatten().unwrap_or(View::new(&[][..])))
}

/// All that one block reads.
pub struct Call<'a> {
    pub params: &'a Params<'a>,
    pub spec: &'a Spec,
    pub batch: &'a CheckedBatch,
    pub group_size: usize,
    pub q: Rows<'a>,
    pub k: Stored<'a>,
    pub v: Stored<'a>,
    pub mask: Option<Rows<'a>>,
    pub bias: Option<Rows<'a>>,
    pub key_indices: Rows<'a>,
    pub sinks: Option<&'a [u8]>,
    pub alibi_slopes: Option<&'a [u8]>,
    /// What the mask and the bias show each token, or nothing if they were not surveyed.
    pub bounds: &'a [Bounds],
}

impl<'a> Call<'a> {
    /// # Safety
    ///
    /// The block is one of a launch with [`Params`] and [`inputs`].
    pub unsafe fn unpack(block: &Block<'a>) -> Self {
        // SAFETY: the contract is the caller's.
        let params: &Params<'_> = unsafe { params_of(block) };
        let (spec, bytes) =
            (&params.schedule.blocking.spec, |input: usize| block.inputs[input].bytes());
        let [q, k, v, k_scales, v_scales, mask, bias, key_indices] =
            std::array::from_fn(|i| Rows { bytes: bytes(i), layout: params.layouts[i] });
        let [sinks, slopes, bounds] = [3, 2, 1].map(|from_end| bytes(INPUTS - from_end));
        Self {
            params,
            spec,
            batch: params.batch,
            group_size: spec.group_size(),
            q,
            k: Stored::new(k, k_scales, spec.k_dtype, spec.k_format, spec.head_dim),
            v: Stored::new(v, v_scales, spec.v_dtype, spec.v_format, spec.v_head_dim),
            mask: spec.mask.then_some(mask),
            bias: spec.bias.then_some(bias),
            key_indices,
            sinks: spec.sinks.then_some(sinks),
            alibi_slopes: spec.alibi.then_some(slopes),
            bounds: if bounds.is_empty() { &[] } else { bytemuck::cast_slice(bounds) },
        }
    }
}
