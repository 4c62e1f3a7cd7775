//! The kernels' results: the conformance suite, and what is particular to WGSL.

use heedful::{
    Attention, Backend, DType, Device, DeviceTensor, KvFormat, Mask, Runtime, Spec,
    backend::{Kernels, Role, Tiles},
    hal::wgpu::{Wgpu, WgslSource},
    tuning::Tuning,
};
use heedful_conformance::{Case, HostTensor, Suite};

use crate::{Outcome, devices};

pub fn passes(suite: Suite, device: Wgpu) -> Outcome {
    let report = suite.run(&devices::runtime(device))?;
    assert!(report.conforms(), "{report}");
    Ok(())
}

/// Its f16 and bf16 prompts run on matrices, where the adapter has them.
pub fn the_suite_passes() -> Outcome {
    // Sixteen specs meet every feature, and compiling them takes most of the time.
    let suite = Suite::new().waive("linear attention").cases(64).cases_per_spec(4).seed(1);
    passes(suite, devices::best()?)
}

/// This is short enough for a driver that compiles slowly.
pub fn the_suite_passes_in_part_without_matrices() -> Outcome {
    let plain = Spec::new(4, 2, 64, DType::F16).paged(16);
    let sparse = Spec::new(2, 1, 32, DType::BF16).with_bias().with_key_ranges(3);
    let suite = Suite::new().specs([plain, sparse.with_kv_format(KvFormat::Q8_0)]);
    passes(
        suite.cases(16).cases_per_spec(8).seed(3).waive("real sizes"),
        Wgpu::builder().without_matrices().build()?,
    )
}

pub fn the_suite_passes_with_static_shapes_on_the_least_device() -> Outcome {
    let plain = Spec::new(4, 2, 64, DType::F16).paged(16);
    let suite = Suite::new().specs([plain, plain.with_kv_format(KvFormat::Q4_0).with_mask()]);
    passes(
        suite.cases(8).cases_per_spec(4).seed(2).waive("real sizes"),
        Wgpu::builder().baseline().default_limits().static_shapes(true).build()?,
    )
}

pub fn verify<D: Backend>(case: Case, runtime: &Runtime<D>) -> Outcome {
    Ok(case.with_reference()?.verify(runtime)?)
}

pub fn subgroups_and_f16_change_no_bit() -> Outcome {
    let spec = Spec::new(6, 2, 64, DType::F16).paged(16);
    let case = Case::random(spec, Mask::causal(), &[(1, 700), (40, 90)], 3)?;
    let baseline = devices::runtime(Wgpu::builder().baseline().build()?);
    let best = devices::runtime(Wgpu::builder().without_matrices().build()?);
    let limits = best.device().limits();
    assert!(limits.subgroups || limits.f16, "the adapter has neither, so this proves nothing");
    assert!(case.run(&best)? == case.run(&baseline)?);
    Ok(())
}

pub fn every_tile_candidate_is_right() -> Outcome {
    let (runtime, spec) = (devices::runtime(devices::best()?), Spec::new(3, 1, 40, DType::BF16));
    let [prefill, decode] = [Role::Prefill, Role::Decode]
        .map(|role| WgslSource::tile_candidates(runtime.device(), &spec, role));
    assert!(prefill.len() >= decode.len() && decode.len() > 1, "{prefill:?} {decode:?}");
    for (&prefill, &decode) in prefill.iter().zip(decode.iter().cycle()) {
        let (mut tuning, mut tiles) = (Tuning::default(), Tiles::default());
        (tiles.prefill, tiles.decode) = (Some(prefill), Some(decode));
        tuning.set(spec, tiles);
        let case = Case::random(spec, Mask::sliding_window(300), &[(1, 530), (70, 333)], 4)?;
        verify(case, &runtime.with_tuning(tuning))?;
    }
    Ok(())
}

/// The least device widens f16 with integers, as one that flushes subnormals does.
pub fn subnormal_values_and_scales_count() -> Outcome {
    let spec = Spec::new(2, 1, 32, DType::F16);
    for device in [devices::best()?, devices::least()?] {
        let runtime = devices::runtime(device);
        for format in [KvFormat::Elements, KvFormat::Q8_0] {
            let spec = spec.with_v_format(format);
            let mut case = Case::random(spec, Mask::causal(), &[(1, 50), (20, 50)], 8)?;
            let values = HostTensor::random(DType::F32, &[100, 1, 32], 9)?.to_f32();
            let values = Vec::from_iter(values.iter().map(|value| 3e-5 * value));
            let bytes = format.encode_blocks(&values);
            let bytes = bytes.unwrap_or_else(|| DType::F16.encode_all(&values));
            case.v = HostTensor::from_bytes(case.v.dtype(), case.v.shape(), bytes)?;
            case.v_scale = 1e4;
            verify(case, &runtime)?;
        }
    }
    Ok(())
}

pub fn the_largest_heads_fit_default_limits() -> Outcome {
    let spec = Spec::new(1, 1, 576, DType::F32);
    let case = Case::random(spec, Mask::causal(), &[(1, 140), (18, 70)], 5)?;
    verify(case, &devices::runtime(devices::least()?))
}

pub fn the_most_negative_bias_and_a_huge_softcap_keep_their_meaning() -> Outcome {
    let runtime = devices::runtime(devices::best()?);
    let spec = Spec::new(1, 1, 16, DType::F32).with_softcap().with_bias();
    let mut case = Case::random(spec, Mask::full(), &[(1, 300), (3, 300)], 6)?;
    // Token 1 has that bias on every key, so it still attends to them all.
    let bias = |i: usize| if i / 300 == 1 || i.is_multiple_of(3) { f32::MIN } else { 0.0 };
    case.bias = Some(HostTensor::from_fn(DType::F32, &[4, 1, 300], bias)?);
    for softcap in [f32::MIN_POSITIVE, 4.0, 1e4, f32::MAX] {
        case.softcap = Some(softcap);
        verify(case.clone(), &runtime)?;
    }
    Ok(())
}

/// One key outweighs each of the others by more than an f32 has bits, but not all of them together.
pub fn light_keys_still_count_beside_a_heavy_one() -> Outcome {
    const KEYS: usize = 8192;
    // So many rows need few more workgroups, so each split has thousands of keys.
    let (spec, runtime) = (Spec::new(1, 1, 1, DType::F32), devices::runtime(devices::best()?));
    let mut case = Case::random(spec, Mask::full(), &[(1024, KEYS)], 7)?;
    case.q = HostTensor::from_fn(DType::F32, case.q.shape(), |_| 16.7)?;
    case.k = HostTensor::from_fn(DType::F32, &[KEYS, 1, 1], |key| f32::from(key == 0))?;
    case.v = HostTensor::from_fn(DType::F32, &[KEYS, 1, 1], |_| 1.0)?;
    let comparison = case.spot_check(&case.run(&runtime)?.out.to_f32(), 4)?;
    assert!(comparison.passed(), "{comparison:?}");
    Ok(())
}

/// Reduce joins the splits of the longest sequence as a merge does its states.
pub fn light_states_still_count_and_infinite_ones_are_empty() -> Outcome {
    const STATES: usize = 8192;
    let runtime = devices::runtime(devices::best()?);
    let (device, spec) = (runtime.device(), Spec::new(1, 1, 1, DType::F32));
    let (mut outs, mut lses) = (vec![2.0; STATES], vec![-16.7; STATES]);
    (outs[0], lses[0]) = (1.0, 0.0);
    (outs[1], lses[1]) = (f32::NAN, f32::INFINITY);
    let outs = DeviceTensor::from_f32(device, DType::F32, &[STATES, 1, 1, 1], &outs)?;
    let lses = DeviceTensor::from_f32(device, DType::F32, &[STATES, 1, 1], &lses)?;
    let mut out = DeviceTensor::zeros(device, DType::F32, &[1, 1, 1])?;
    let plan = Attention::new(&runtime, spec)?.plan_merge(1)?;
    plan.merge_states(outs.view(), lses.view(), out.view_mut())?;

    let light = (STATES - 2) as f64 * (-16.7f64).exp();
    let (found, expected) = (out.to_f32(device)?[0], (1.0 + 2.0 * light) / (1.0 + light));
    assert!((f64::from(found) - expected).abs() < 5e-5, "{found} is not {expected}");
    Ok(())
}
