//! Merging: partial results join by their `lse`, and an empty state adds nothing.

use fastrand::Rng;
use heedful::{Attention, Backend, DType, Result, Runtime};

use super::require;
use crate::{
    Case, HostTensor, Reference, compare_lse, compare_out,
    host_tensor::{in_order, unit_uniform},
    reference::Softmax,
    staging::{Guarded, ROOMY_TOKENS, StagedOutputs, stage_in_order},
};

pub(super) fn check<D: Backend>(case: &Case, runtime: &Runtime<D>) -> Result<()> {
    let (spec, device, tokens) = (case.spec()?, runtime.device(), case.q.shape()[0]);
    let (heads, dim, staging) = (spec.q_heads, spec.v_head_dim, &case.staging);
    let plan = Attention::new(runtime, spec)?.plan_merge(tokens.max(ROOMY_TOKENS))?;
    let mut rng = Rng::with_seed(case.shape().keys as u64);
    for states in [2, rng.usize(..2), rng.usize(3..10)] {
        let (outs, lses) = draw_states(spec.dtype, [states, tokens, heads, dim], &mut rng)?;
        let upload = |tensor| {
            Guarded::new(device, stage_in_order(tensor, [states, tokens, heads], staging)?)
        };
        let (outs_in, lses_in) = (upload(&outs)?, upload(&lses)?);
        let expected = merged(&outs.to_f32(), &lses.to_f32(), tokens * heads, dim);

        let with_lse = (states != 2 || rng.bool()) && case.asks_for_lse();
        let mut outputs = StagedOutputs::new(device, spec.dtype, [1, tokens, heads, dim], staging)?;
        plan.merge_states(
            outs_in.view()?,
            lses_in.view()?.select(3, 0)?,
            outputs.outputs(with_lse)?,
        )?;
        let results = outputs.download(device, || in_order([1, tokens, heads]))?;
        let out = compare_out(spec.dtype, &results.out.to_f32(), &expected.out);
        let lse = compare_lse(DType::F32, &results.lse.to_f32(), &expected.lse);
        require(results.named(), [Some(out), with_lse.then_some(lse)])?;
    }
    Ok(())
}

/// A third of the states hold NaN, and have an infinite `lse`. Many rows lie where
/// `exp(lse)` leaves f32.
fn draw_states(dtype: DType, shape: [usize; 4], rng: &mut Rng) -> Result<(HostTensor, HostTensor)> {
    let [states, tokens, heads, dim] = shape;
    let empty = [f32::NEG_INFINITY, f32::INFINITY];
    let lses = HostTensor::from_fn(DType::F32, &[states, tokens, heads, 1], |index| {
        let level = [0.0, 100.0, -110.0][index % (tokens * heads) % 3];
        if rng.u8(..3) == 0 { empty[rng.usize(..2)] } else { level + 2.0 * unit_uniform(rng) }
    })?;
    let values = lses.to_f32();
    // Values keep one sign, since a sum that cancels has no relative accuracy.
    let outs = HostTensor::from_fn(dtype, &shape, |index| match values[index / dim] {
        lse if lse.is_infinite() => f32::NAN,
        _ => 2.0 + unit_uniform(rng),
    })?;
    Ok((outs, lses))
}

fn merged(outs: &[f32], lses: &[f32], rows: usize, dim: usize) -> Reference {
    let mut merged = Reference { out: vec![0.0; rows * dim], lse: Vec::new() };
    for (row, out) in merged.out.chunks_mut(dim).enumerate() {
        let parts = (row..lses.len()).step_by(rows).filter(|&i| lses[i].is_finite());
        let softmax = Softmax::of(parts.clone().map(|part| lses[part].into()));
        for part in parts {
            let weight = softmax.probability(lses[part].into());
            out.iter_mut().zip(&outs[part * dim..]).for_each(|(o, &x)| *o += weight * f64::from(x));
        }
        merged.lse.push(softmax.lse());
    }
    merged
}
