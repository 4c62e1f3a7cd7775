//! Joins partial results, each weighted by its share of the softmax.

use bytemuck::{Pod, Zeroable};
use heedful::{
    DType,
    hal::{View, ViewMut},
};

use super::{Layout, Softmax, load};

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct MergeParams {
    pub outs: Layout,
    pub lses: Layout,
    pub out: Layout,
    pub lse: Layout,
}

/// `inputs` are the states' outputs and their `lse`.
pub(super) fn run(
    dtype: DType,
    params: &MergeParams,
    inputs: &[View<'_>],
    outputs: &mut [ViewMut<'_>],
) {
    let [states, tokens, heads, dim] = params.outs.shape;
    for (token, head) in (0..tokens).flat_map(|token| (0..heads).map(move |head| (token, head))) {
        let mut softmax = Softmax::new(dim);
        for index in (0..states).map(|state| [state, token, head]) {
            let lse = load(inputs[1], DType::F32, params.lses.offset(index));
            // FlashAttention 2 marks an empty state with +inf.
            if !lse.is_infinite() {
                softmax.add(lse, params.outs.load(inputs[0], dtype, index));
            }
        }
        softmax.store(outputs, dtype, [params.out, params.lse], [0, token, head]);
    }
}
