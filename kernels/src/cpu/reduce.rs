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

/// Splits are summed in runs of this many, and then the runs are. One running sum over the 32,768
/// splits of the longest sequence would drift past f32's tolerance.
const RUN_SPLITS: usize = 128;

pub fn source<S: Simd>(key: &KernelKey) -> CpuSource {
    CpuSource::new(run::<S>, workspace::bytes::<S>(&[key.spec.v_head_dim.div_ceil(S::LANES); 2]))
}

/// # Safety
///
/// The block is one of a launch that [`CpuPlan`](super::plan::CpuPlan) made for this program.
unsafe fn run<S: Simd>(block: Block<'_>) {
    let (simd, call) = (S::token(), Call::unpack(&block));
    // SAFETY: only the queries of `call.work` are read and written below.
    let mut results = unsafe { Results::new(&block, &call) };
    let vectors = call.params.v_head_dim.div_ceil(S::LANES);
    let [total, of_run] = workspace::carve::<S, 2>(block.workspace, [vectors; 2]);
    let splits = call.work.job.splits;
    simd.enter(
        #[inline(always)]
        || {
            for query in call.queries(call.work.kv_heads.start, call.work.rows.clone()) {
                let maxima =
                    (0..splits).map(|split| results.read_partial::<S>(&query, split).1.max);
                let (max, mut sum) = (maxima.fold(f32::MIN, f32::max), 0.0);
                total.fill(simd.zero());
                for first in (0..splits).step_by(RUN_SPLITS) {
                    of_run.fill(simd.zero());
                    for split in first..splits.min(first + RUN_SPLITS) {
                        let (values, part) = results.read_partial::<S>(&query, split);
                        let weight = exp(simd, simd.splat(part.max - max));
                        sum += f64::from(lanes(&[weight])[0] * part.sum);
                        for (of_run, &value) in of_run.iter_mut().zip(values) {
                            *of_run = simd.mul_add(weight, value, *of_run);
                        }
                    }
                    for (total, &of_run) in total.iter_mut().zip(of_run.iter()) {
                        *total = simd.add(*total, of_run);
                    }
                }
                results.finish(simd, &query, total, Softmax { max, sum: sum as f32 });
            }
        },
    );
}
