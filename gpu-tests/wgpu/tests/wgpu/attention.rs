//! The kernels' results: the conformance suite, and what is particular to WGSL.

use std::{fs, path::Path};

use heedful::{
    Attention, Backend, DType, DeviceTensor, KvCache, KvLayout, Mask, Runtime, Spec,
    backend::{Kernels, Role, Tiles},
    hal::wgpu::{Wgpu, WgslSource},
    tuning::Tuning,
};
use heedful_conformance::{Case, HostTensor, Suite};

use crate::{Outcome, devices};

pub fn passes(suite: Suite, device: Wgpu) -> Outcome {
    let report = suite.run(&Runtime::new(device))?;
    assert!(report.passed() && report.unsupported() == 0, "{report}");
    Ok(())
}

/// Eight specs meet every feature, and compiling them takes most of the time.
fn every_feature() -> Suite {
    Suite::new().cases(64).cases_per_spec(8)
}

pub fn the_suite_passes() -> Outcome {
    passes(every_feature().seed(1), devices::best()?)
}

pub fn the_suite_passes_on_the_baseline_under_default_limits() -> Outcome {
    passes(every_feature().seed(2), devices::least()?)
}

pub fn cases_pass(folder: &Path) -> Outcome {
    let runtime = Runtime::new(devices::best()?);
    let (mut paths, mut cases) = (vec![folder.to_owned()], 0);
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            for entry in fs::read_dir(&path)? {
                paths.push(entry?.path());
            }
        } else if path.extension().is_some_and(|extension| extension == "safetensors") {
            let failed = |error| format!("{}: {error}", path.display());
            Case::read(&path)?.verify(&runtime).map_err(failed)?;
            cases += 1;
        }
    }
    assert!(cases > 0, "{} holds no case", folder.display());
    Ok(())
}

fn verify<D: Backend>(case: Case, runtime: &Runtime<D>) -> Outcome {
    Ok(case.with_reference()?.verify(runtime)?)
}

pub fn subgroups_and_f16_change_no_bit() -> Outcome {
    let spec = Spec::new(6, 2, 64, DType::F16).paged(16);
    let case = Case::random(spec, Mask::causal(), &[(1, 700), (40, 90)], 3)?;
    let baseline = Runtime::new(Wgpu::builder().baseline().build()?);
    assert!(case.run(&Runtime::new(Wgpu::new()?))? == case.run(&baseline)?);
    Ok(())
}

pub fn every_tile_candidate_is_right() -> Outcome {
    let (runtime, spec) = (Runtime::new(devices::best()?), Spec::new(3, 1, 40, DType::BF16));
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

pub fn the_largest_heads_fit_default_limits() -> Outcome {
    let spec = Spec::new(1, 1, 576, DType::F32);
    let case = Case::random(spec, Mask::causal(), &[(1, 140), (18, 70)], 5)?;
    verify(case, &Runtime::new(devices::least()?))
}

pub fn the_most_negative_bias_and_a_huge_softcap_keep_their_meaning() -> Outcome {
    let runtime = Runtime::new(devices::best()?);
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

pub fn append_rounds_exactly_as_the_cpu_does() -> Outcome {
    let runtime = Runtime::new(devices::best()?);
    // Every bf16, and the f32s at and beside the ties of the types that have more bits.
    let lows = [0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x8000, 0xffff];
    let values: Vec<_> =
        (0..1u32 << 16).flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low))).collect();
    let (device, tokens) = (runtime.device(), values.len() / 512);
    let new = DeviceTensor::from_f32(device, DType::F32, &[tokens, 1, 512], &values)?;
    for dtypes in [[DType::F16, DType::BF16], [DType::F8E4M3, DType::F8E5M2]] {
        let mut spec = Spec::new(1, 1, 512, DType::F32).paged(1);
        [spec.k_dtype, spec.v_dtype] = dtypes;
        let attention = Attention::new(&runtime, spec)?;
        let mut cache = KvCache::new(&attention, tokens, KvLayout::TokenMajor)?;
        let plan = attention.plan_append(&Vec::from_iter(0..tokens as i64))?;
        cache.append(&plan, new.view(), new.view())?;
        for (tensor, dtype) in cache.tensors().into_iter().zip(dtypes) {
            for (found, &value) in tensor.to_f32(device)?.into_iter().zip(&values) {
                let expected = dtype.decode(dtype.encode(value));
                let agrees =
                    found.to_bits() == expected.to_bits() || (found.is_nan() && value.is_nan());
                assert!(agrees, "{value:e} became {found:e} in {dtype}, not {expected:e}");
            }
        }
    }
    Ok(())
}
