//! Attention over a flat block list. Each query walks its own group's blocks, key by key.

use std::iter::repeat;

use bytemuck::{Pod, Zeroable};
use heedful::{
    DType, Spec,
    hal::{View, ViewMut},
};

use super::{Layout, Softmax, load, table};

/// The group of a padding entry. It is Gaudi's -1, and sorts after every real one.
const NO_GROUP: u32 = u32::MAX;

/// One new token.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Query {
    /// Its sequence.
    pub group: u32,
    /// Its place in Q and in the outputs.
    pub row: u32,
    pub token: u32,
    /// The start and the end of the keys that it sees.
    pub keys: [u32; 2],
    /// ALiBi's distance to key `j` is `gap + |nearest_key - j|`.
    pub nearest_key: u32,
    pub gap: u64,
}

/// A run of one sequence's keys: an entry of Gaudi's `block_groups`, `block_list` and `block_usage`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block {
    pub group: u32,
    /// Its place along the first two axes of K and V.
    pub page: u32,
    pub start: u32,
    /// The index of its first key in its sequence.
    pub first_key: u32,
    pub usage: u32,
}

impl Query {
    pub const PADDING: Self =
        Self { group: NO_GROUP, row: 0, token: 0, keys: [0; 2], nearest_key: 0, gap: 0 };
}

impl Block {
    pub const PADDING: Self = Self { group: NO_GROUP, page: 0, start: 0, first_key: 0, usage: 0 };
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct AttentionParams {
    pub qkv: [Layout; 3],
    pub out: Layout,
    pub lse: Layout,
    pub mask: Layout,
    pub bias: Layout,
    pub scale: f64,
    pub v_scale: f64,
    pub softcap: f64,
}

/// `inputs` are the queries, the blocks, Q, K, V, the sinks, the slopes, the mask and the bias.
pub(super) fn run(
    spec: &Spec,
    params: &AttentionParams,
    inputs: &[View<'_>],
    outputs: &mut [ViewMut<'_>],
) {
    let blocks = Vec::from_iter(table::<Block>(inputs[1]));
    for query in table::<Query>(inputs[0]).filter(|query| query.group != NO_GROUP) {
        let own = &blocks[blocks.partition_point(|block| block.group < query.group)..];
        let own = &own[..own.partition_point(|block| block.group == query.group)];
        for head in 0..spec.q_heads {
            let index = [query.row as usize, query.token as usize, head];
            let result = attend(spec, params, &inputs[2..], &query, index, own);
            result.store(outputs, spec.dtype, [params.out, params.lse], index);
        }
    }
}

fn attend(
    spec: &Spec,
    params: &AttentionParams,
    tensors: &[View<'_>],
    query: &Query,
    index @ [.., head]: [usize; 3],
    blocks: &[Block],
) -> Softmax {
    let [q, k, v, sinks, slopes, mask, bias] = std::array::from_fn(|i| tensors[i]);
    let [q_layout, k_layout, v_layout] = &params.qkv;
    let q = Vec::from_iter(q_layout.load(q, spec.dtype, index));
    let slope = if spec.alibi { load(slopes, DType::F32, head) } else { 0.0 };

    let mut softmax = Softmax::new(spec.v_head_dim);
    for block in blocks {
        let [first, end] = query.keys;
        for key in block.first_key.max(first)..(block.first_key + block.usage).min(end) {
            let entry = |layout: Layout, view, dtype| {
                load(view, dtype, layout.offset(index) + key as usize)
            };
            let bias = if spec.bias { entry(params.bias, bias, DType::F32) } else { 0.0 };
            if bias == f64::NEG_INFINITY
                || (spec.mask && entry(params.mask, mask, DType::Bool) == 0.0)
            {
                continue;
            }
            let token = block.start + (key - block.first_key);
            let place = [block.page as usize, token as usize, head / spec.group_size()];
            let products = k_layout.load(k, spec.k_dtype, place).zip(&q).map(|(k, q)| k * q);
            let mut score = params.scale * products.sum::<f64>();
            if spec.softcap {
                score = params.softcap * (score / params.softcap).tanh();
            }
            score += bias - slope * f64::from(query.nearest_key.abs_diff(key));
            softmax.add(score, v_layout.load(v, spec.v_dtype, place).map(|v| v * params.v_scale));
        }
    }
    softmax.top -= slope * query.gap as f64;
    if spec.sinks {
        softmax.add(load(sinks, DType::F32, head), repeat(0.0));
    }
    softmax
}
