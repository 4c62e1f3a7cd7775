//! Joins the partial results of a sequence's key splits, always in the order of their keys.

use heedful_hal::cpu::{Block, CpuSource};

use super::{
    call::Call,
    math::exp,
    results::{Results, Softmax},
    simd::{Simd, lanes},
    workspace,
};
use crate::KernelKey;

pub fn source<S: Simd>(key: &KernelKey) -> CpuSource {
    CpuSource::new(run::<S>, workspace::bytes::<S>(&[key.spec.v_head_dim.div_ceil(S::LANES)]))
}

/// # Safety
///
/// The block is one of a launch that [`CpuPlan`](super::plan::CpuPlan) made for this program.
unsafe fn run<S: Simd>(block: Block<'_>) {
    let (simd, call) = (S::token(), Call::unpack(&block));
    // SAFETY: only the queries of `call.work` are read and written below.
    let mut results = unsafe { Results::new(&block, &call) };
    let [total] =
        workspace::carve::<S, 1>(block.workspace, [call.params.v_head_dim.div_ceil(S::LANES)]);
    let splits = 0..call.work.job.splits;
    simd.enter(
        #[inline(always)]
        || {
            for query in call.queries(call.work.kv_heads.start, call.work.rows.clone()) {
                let maxima =
                    splits.clone().map(|split| results.read_partial::<S>(&query, split).1.max);
                let mut softmax = Softmax { max: maxima.fold(f32::MIN, f32::max), sum: 0.0 };
                total.fill(simd.zero());
                for split in splits.clone() {
                    let (values, part) = results.read_partial::<S>(&query, split);
                    let weight = exp(simd, simd.splat(part.max - softmax.max));
                    softmax.sum += lanes(&[weight])[0] * part.sum;
                    for (total, &value) in total.iter_mut().zip(values) {
                        *total = simd.mul_add(weight, value, *total);
                    }
                }
                results.finish(simd, &query, total, softmax);
            }
        },
    );
}
