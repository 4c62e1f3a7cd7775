//! Quantized caches, on both kernels.

use heedful::{DType, KvFormat, Mask, Spec};
use heedful_conformance::{Case, CaseSequence, Check, HostTensor, Recipe, Staging};

use crate::{Outcome, attention::check, runtime};

fn scaled(spec: Spec, dtype: DType, groups: usize) -> Spec {
    spec.with_kv_dtype(dtype).with_kv_format(KvFormat::Scaled { groups })
}

pub fn every_format_is_read_and_appended() -> Outcome {
    let runtime = runtime()?;
    let spec = |dtype, dim| Spec::new(4, 2, dim, dtype).paged(8);
    // Heads of 68, 72 and 102 bytes are copied by 4, by 8 and without a pipeline.
    for spec in [
        spec(DType::F16, 64).with_kv_format(KvFormat::Q8_0),
        spec(DType::BF16, 96)
            .with_v_head_dim(128)
            .with_k_format(KvFormat::Q8_0)
            .with_v_format(KvFormat::Q4_0),
        spec(DType::F32, 32).with_kv_format(KvFormat::Q4_0),
        scaled(spec(DType::F16, 40), DType::I8, 1),
        scaled(spec(DType::BF16, 32), DType::F8E5M2, 2),
        scaled(spec(DType::F16, 24), DType::F8E4M3, 4),
    ] {
        let sequences = [(40, 70), (1, 300)].map(|(tokens, keys)| CaseSequence::new(tokens, keys));
        let mut recipe = Recipe::new(spec, Mask::causal(), sequences.into());
        for (check, staging) in
            [(Check::Append, Staging::OddStrides), (Check::Layout, Staging::Misaligned)]
        {
            (recipe.check, recipe.staging) = (Some(check), [staging].into());
            recipe.case()?.verify(&runtime).map_err(|error| format!("{spec:?}: {error}"))?;
        }
    }
    Ok(())
}

pub fn scales_far_outside_f16_and_sharp_scores_stay_exact() -> Outcome {
    let runtime = runtime()?;
    let spec = scaled(Spec::new(2, 1, 32, DType::F16), DType::I8, 2);
    let plain = Case::random(spec, Mask::causal(), &[(40, 200), (1, 200)], 1)?;
    for factor in [1e-12, 1e12] {
        let mut case = plain.clone();
        for scales in [&mut case.k_scales, &mut case.v_scales].into_iter().flatten() {
            let given = scales.to_f32();
            *scales = HostTensor::from_fn(DType::F32, scales.shape(), |i| given[i] * factor)?;
        }
        // Scores reach the hundreds, where K rounded to f16 would be far out.
        (case.k_scale, case.v_scale) = (50.0 * case.k_scale / factor, case.v_scale / factor);
        check(case, &runtime)?;
    }
    Ok(())
}
