//! Prefill on cooperative matrices, which is the default for f16 and bf16.

use heedful::{
    DType, Device, KvFormat, Mask, Runtime, Spec,
    backend::{KernelKey, Kernels, Role},
    hal::wgpu::{Wgpu, WgslSource},
};
use heedful_conformance::{Case, Check, HostTensor};

use crate::{Outcome, attention::verify, devices, watched::Watched};

/// For each of prefill's tiles, whether its kernel uses matrices.
fn use_matrices(device: &Wgpu, spec: Spec) -> Outcome<Vec<bool>> {
    let uses = |tile| {
        let source =
            WgslSource::source(device, &KernelKey::new(Role::Prefill, spec).with_tile(tile));
        Ok(source?.text().contains("coopMultiplyAdd"))
    };
    WgslSource::tile_candidates(device, &spec, Role::Prefill).into_iter().map(uses).collect()
}

/// Checks `case`, having made sure that it is served by matrices.
fn verify_on_matrices(case: Case, runtime: &Runtime<Wgpu>) -> Outcome {
    let spec = case.spec()?;
    assert!(use_matrices(runtime.device(), spec)?[0], "{spec:?} gets no matrices");
    verify(case, runtime).map_err(|error| format!("{spec:?}: {error:?}").into())
}

pub fn they_are_the_default_for_16_bit_queries_and_the_last_tile_has_none() -> Outcome {
    let (device, spec) = (devices::best()?, Spec::new(8, 2, 128, DType::F16));
    assert!(matches!(use_matrices(&device, spec)?[..], [true, .., false]));
    assert!(!use_matrices(&device, Spec::new(8, 2, 128, DType::F32))?.contains(&true));
    let without = Wgpu::builder().without_matrices().build()?;
    assert!(without.limits().f16 && !use_matrices(&without, spec)?.contains(&true));
    Ok(())
}

pub fn every_option_and_an_odd_head_are_served() -> Outcome {
    let runtime = devices::runtime(devices::best()?);
    let odd = Spec::new(6, 2, 21, DType::F16).with_v_head_dim(43).paged(7).with_key_ranges(3);
    let rich = odd.with_softcap().with_sinks().with_alibi().with_mask().with_bias();
    let listed = Spec::new(9, 1, 32, DType::F16).with_kv_dtype(DType::F8E4M3).with_key_lists(9, 8);
    let invariant = Spec::new(4, 1, 32, DType::F16).paged(16).with_invariant();
    for (spec, mask, check) in [
        (rich, Mask::full(), Check::BatchMates),
        (listed, Mask::causal(), Check::BatchMates),
        (invariant, Mask::sliding_window(50), Check::Cuts),
    ] {
        let mut case = Case::random(spec, mask, &[(40, 90), (3, 600)], 1)?;
        case.check = Some(check);
        verify_on_matrices(case, &runtime)?;
    }
    Ok(())
}

/// Multiplies each element of `tensor` by a factor of its head's index and its own.
fn rescale(tensor: &mut HostTensor, factor: impl Fn(usize, usize) -> f32) -> Outcome {
    let (values, dim) = (tensor.to_f32(), tensor.shape()[tensor.shape().len() - 1]);
    let value = |i: usize| values[i] * factor(i / dim, i % dim);
    *tensor = HostTensor::from_fn(tensor.dtype(), tensor.shape(), value)?;
    Ok(())
}

/// f16 has neither the range of these values nor the bits of these keys.
pub fn outliers_in_bf16_and_quantized_caches_keep_the_tolerance() -> Outcome {
    let (runtime, lens) = (devices::runtime(devices::best()?), [(40, 150)]);
    let brain = Case::random(Spec::new(2, 1, 32, DType::BF16), Mask::causal(), &lens, 4)?;
    for size in [1e-12, 1.0, 1e12] {
        let mut case = brain.clone();
        rescale(&mut case.q, |_, column| if column == 3 { 1e-3 } else { 1.0 } / size)?;
        rescale(&mut case.k, |_, column| if column == 3 { 1e3 } else { 1.0 } * size)?;
        rescale(&mut case.v, |key, _| if key % 50 == 49 { 1e7 } else { 1.0 } * size)?;
        verify_on_matrices(case, &runtime)?;
    }
    let scaled = Spec::new(2, 1, 32, DType::F16).with_kv_dtype(DType::I8);
    let scaled = scaled.with_kv_format(KvFormat::Scaled { groups: 2 });
    for size in [1e-12, 1e12] {
        let mut case = Case::random(scaled, Mask::causal(), &lens, 5)?;
        for scales in [&mut case.k_scales, &mut case.v_scales].into_iter().flatten() {
            rescale(scales, |_, _| size)?;
        }
        // Scores reach the hundreds, where K rounded to f16 would be far out.
        (case.k_scale, case.v_scale) = (50.0 * case.k_scale / size, case.v_scale / size);
        verify_on_matrices(case, &runtime)?;
    }
    Ok(())
}

/// One key first, then a long tail that together outweighs it, then scores that rise without end.
pub fn tops_follow_scores_that_fall_and_rise() -> Outcome {
    const KEYS: usize = 2048;
    let (runtime, spec) = (devices::runtime(devices::best()?), Spec::new(1, 1, 8, DType::F16));
    let mut case = Case::random(spec.with_bias(), Mask::full(), &[(6, KEYS)], 2)?;
    let bias = |i: usize| match (i / KEYS, (i % KEYS) as f32) {
        (0, key) => 12.0 * f32::from(key == 0.0),
        (1, key) => 0.05 * key,
        (2, key) => 3.0 * key,
        (3, key) => -0.05 * key,
        (4, key) if key < 100.0 => f32::MIN,
        (4, _) => 0.0,
        _ => f32::MIN,
    };
    case.bias = Some(HostTensor::from_fn(DType::F32, &[6, 1, KEYS], bias)?);
    verify_on_matrices(case, &runtime)
}

pub fn a_driver_that_multiplies_wrongly_gets_the_plain_kernel() -> Outcome {
    let faulty = Watched::replacing(devices::best()?, "key, dots[keys])", "key, SumMatrix())");
    let (runtime, spec) = (Runtime::new(faulty), Spec::new(2, 1, 32, DType::F16));
    let case = Case::random(spec, Mask::causal(), &[(20, 40)], 3)?;
    let trusting = runtime.with_self_check(false);
    let is_right = |runtime| -> Outcome<bool> {
        Ok(case.spot_check(&case.run(runtime)?.out.to_f32(), 20)?.passed())
    };
    assert!(!is_right(&trusting)? && is_right(&runtime)?);
    Ok(())
}
