//! The arguments of one layer's attention, as every block reads them.

use bytemuck::{Pod, Zeroable};

use super::{
    element::widening_factor,
    format::Stored,
    rows::{RowLayout, Rows},
    schedule::Schedule,
};
use crate::{AttendArgs, CheckedBatch, DType, KvType, KvTypes, Spec};

/// All that a block reads, and how the outputs are laid out.
pub struct Call<'a> {
    pub spec: &'a Spec,
    pub batch: &'a CheckedBatch,
    pub schedule: &'a Schedule,
    pub group_size: usize,
    pub q: Rows<'a>,
    pub k: Stored<'a>,
    pub v: Stored<'a>,
    pub mask: Option<Rows<'a>>,
    pub bias: Option<Rows<'a>>,
    /// Whether all heads have the same mask and bias, if there are any.
    pub heads_share_dense_masks: bool,
    /// What the mask and the bias show each token, or nothing if they were not surveyed.
    pub bounds: &'a [Bounds],
    pub key_indices: Rows<'a>,
    pub sinks: Option<&'a [u8]>,
    pub alibi_slopes: Option<&'a [u8]>,
    pub softcap: Option<f32>,
    /// These two include the widening factors of K and of V.
    pub q_scale: f32,
    pub out_scale: f32,
    pub out: RowLayout,
    pub lse: RowLayout,
}

/// What the mask and the bias show one token, of the keys that it sees by position.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Bounds {
    pub start: u32,
    pub end: u32,
    /// Nonzero if they hide a key between the two.
    pub has_holes: u16,
    /// Nonzero if the bias of a shown key is not zero.
    pub has_bias: u16,
}

impl<'a> Call<'a> {
    pub fn new<'m: 'a>(schedule: &'a Schedule, args: &AttendArgs<'m, [u8]>) -> Self {
        let spec = &schedule.blocking.spec;
        let optional = |operand: Option<_>, dtype| operand.map(|given| Rows::of(given, dtype));
        let (mask, bias) = (optional(args.mask, DType::Bool), optional(args.bias, DType::F32));
        let stored = |operand, scales, kind: KvType, dim| {
            let scales = optional(scales, DType::F32).unwrap_or_default();
            Stored::new(Rows::of(operand, kind.dtype), scales, kind, dim)
        };
        let types = KvTypes::of(spec);
        Self {
            spec,
            batch: args.batch,
            schedule,
            group_size: spec.group_size(),
            q: Rows::of(args.q, spec.dtype),
            k: stored(args.k, args.k_scales, types.k, spec.head_dim),
            v: stored(args.v, args.v_scales, types.v, spec.v_head_dim),
            mask,
            bias,
            heads_share_dense_masks: [mask, bias]
                .iter()
                .flatten()
                .all(|rows| rows.layout.is_shared_by_heads()),
            bounds: &[],
            key_indices: optional(args.key_indices, DType::I32).unwrap_or_default(),
            sinks: args.sinks.map(|view| view.bytes()),
            alibi_slopes: args.alibi_slopes.map(|view| view.bytes()),
            softcap: args.softcap,
            q_scale: args.scale * widening_factor(spec.k_dtype),
            out_scale: args.v_scale * widening_factor(spec.v_dtype),
            out: RowLayout::of(&args.out, spec.dtype),
            lse: RowLayout::of_optional(&args.lse, DType::F32),
        }
    }
}
