//! The kernels compute what the reference does.

use heedful::{
    AppendTensors, Attention, Backend, Batch, Bucket, DType, DeviceTensor, Inputs, KvCache,
    KvFormat, KvLayout, Mask, Runtime, Sequence, Spec,
    backend::{Kernels, Role, Tiles},
    hal::cuda::{Cuda, CudaSource},
    tuning::Tuning,
};
use heedful_conformance::{Case, CaseSequence, Check, HostTensor, Recipe, Staging, Suite};

use crate::{Outcome, runtime, visibility};

/// A prefill of several tiles, a decode that is split, a few tokens at once, and a short decode.
const MIXED: [(usize, usize); 4] = [(75, 140), (1, 700), (3, 520), (1, 9)];

pub fn check<D: Backend>(case: Case, runtime: &Runtime<D>) -> Outcome {
    let spec = case.spec()?;
    Ok(case.with_reference()?.verify(runtime).map_err(|error| format!("{spec:?}: {error}"))?)
}

pub fn the_suite_passes() -> Outcome {
    // One case in eight is of linear attention, so sixteen specs of attention meet every feature.
    let report = Suite::new().waive("real sizes").cases(73).cases_per_spec(4).run(&runtime()?)?;
    assert!(report.conforms(), "{report}");
    Ok(())
}

pub fn tensor_cores_serve_heads_of_every_size() -> Outcome {
    let runtime = runtime()?;
    let spec = |dim, dtype| Spec::new(2, 1, dim, dtype).paged(16);
    for spec in [spec(64, DType::BF16), spec(128, DType::F16), spec(256, DType::BF16)] {
        check(Case::random(spec, Mask::causal(), &MIXED, 2)?, &runtime)?;
    }
    // Two warps share each row, and then four, the last of which has no columns.
    let latent = spec(576, DType::BF16).with_v_head_dim(512);
    for spec in [latent, spec(32, DType::F16).with_v_head_dim(544).with_kv_format(KvFormat::Q8_0)] {
        check(Case::random(spec, Mask::causal(), &[(20, 50), (1, 300)], 2)?, &runtime)?;
    }
    Ok(())
}

pub fn neither_layout_nor_bucket_nor_batch_mates_change_a_bit() -> Outcome {
    let runtime = runtime()?;
    let half = Spec::new(3, 1, 40, DType::F16).paged(5);
    for spec in [half, half.with_kv_dtype(DType::F8E4M3), half.with_kv_dtype(DType::F32)] {
        let sequences = MIXED.map(|(tokens, keys)| CaseSequence::new(tokens, keys)).into();
        let mut recipe = Recipe::new(spec, Mask::sliding_window(600), sequences);
        recipe.staging.insert(Staging::RoomyBucket);
        for check in [Check::BatchMates, Check::Bucket, Check::PageOrder] {
            recipe.check = Some(check);
            recipe.case()?.verify(&runtime)?;
        }
        recipe.check = None;
        let bits = |recipe: &Recipe| -> Outcome<Vec<u32>> {
            let results = recipe.case()?.run(&runtime)?;
            let values = [results.out.to_f32(), results.lse.to_f32()].concat();
            Ok(values.into_iter().map(f32::to_bits).collect())
        };
        let aligned = bits(&recipe)?;
        for staging in [Staging::Misaligned, Staging::OddStrides] {
            recipe.staging = [Staging::RoomyBucket, staging].into();
            assert!(bits(&recipe)? == aligned, "{staging:?} changes the bits of {spec:?}");
        }
    }
    Ok(())
}

pub fn static_shapes_change_no_bit() -> Outcome {
    let (shared, fixed) = (
        runtime()?,
        Runtime::new(Cuda::builder().static_shapes(true).build()?).with_self_check(false),
    );
    let spec = Spec::new(4, 2, 32, DType::F16).paged(16).with_mask();
    for check in [Check::Append, Check::Merge] {
        let sequences = MIXED.map(|(tokens, keys)| CaseSequence::new(tokens, keys)).into();
        let mut recipe = Recipe::new(spec, Mask::causal(), sequences);
        recipe.check = Some(check);
        let case = recipe.case()?;
        let results = case.run(&fixed)?;
        case.judge(&fixed, &results)?;
        assert!(results == case.run(&shared)?);
    }
    Ok(())
}

pub fn every_tile_candidate_is_right() -> Outcome {
    let runtime = runtime()?;
    for spec in [Spec::new(3, 1, 64, DType::BF16), Spec::new(3, 1, 20, DType::F32)] {
        let offered = |role| CudaSource::tile_candidates(runtime.device(), &spec, role);
        let (prefills, decodes) = (offered(Role::Prefill), offered(Role::Decode));
        assert!(decodes.len() > 1 && prefills.len() >= decodes.len());
        for (i, prefill) in prefills.into_iter().enumerate() {
            let (mut tuning, mut tiles) = (Tuning::default(), Tiles::default());
            (tiles.prefill, tiles.decode) = (Some(prefill), decodes.get(i).copied());
            tuning.set(spec, tiles);
            let mask = Mask::causal().with_chunk(650);
            check(Case::random(spec, mask, &MIXED, 3)?, &runtime.with_tuning(tuning))?;
        }
    }
    Ok(())
}

pub fn a_group_wider_than_a_tile_is_split_and_joined() -> Outcome {
    let latent = Spec::new(18, 1, 576, DType::F32).with_v_head_dim(512);
    for spec in [Spec::new(142, 2, 16, DType::F16).with_sinks(), latent] {
        check(Case::random(spec, Mask::causal(), &[(1, 530), (1, 3)], 4)?, &runtime()?)?;
    }
    Ok(())
}

pub fn extreme_biases_and_softcaps_keep_their_meaning() -> Outcome {
    let runtime = runtime()?;
    for dtype in [DType::F16, DType::F32] {
        let spec = Spec::new(1, 1, 16, dtype).with_softcap().with_bias();
        let mut case = Case::random(spec, Mask::full(), &[(1, 600), (20, 600)], 5)?;
        // The first two tokens have the lowest bias on every key, which hides none of them.
        let bias = |i: usize| if i < 1200 || i % 5 < 2 { f32::MIN } else { 0.0 };
        case.bias = Some(HostTensor::from_fn(DType::F32, &[21, 1, 600], bias)?);
        for softcap in [f32::MIN_POSITIVE, 30.0, 1e6, f32::MAX] {
            case.softcap = Some(softcap);
            check(case.clone(), &runtime)?;
        }
    }
    Ok(())
}

pub fn weights_below_the_range_of_f16_keep_their_share() -> Outcome {
    // Key 0 has no value and outweighs each of the others by e^16, which f16 holds in two bits.
    let keys = |first: f32, other: f32| {
        HostTensor::from_fn(DType::F16, &[200, 1, 16], |i| if i < 16 { first } else { other })
    };
    let q = HostTensor::from_fn(DType::F16, &[1, 1, 16], |_| 1.0)?;
    let tensors = [q, keys(4.0, 0.0)?, keys(0.0, 1000.0)?];
    check(Case::new(tensors, vec![CaseSequence::new(1, 200)]), &runtime()?)
}

pub fn append_rounds_every_bf16_as_the_host_does() -> Outcome {
    let runtime = runtime()?;
    let (device, all) = (runtime.device(), Vec::from_iter(0..=u16::MAX));
    let new =
        DeviceTensor::from_bytes(device, DType::BF16, &[256, 1, 256], bytemuck::cast_slice(&all))?;
    for (stored, scale) in [(DType::F8E4M3, 1.0), (DType::F8E5M2, 0.3), (DType::F16, 1.0)] {
        let spec = Spec::new(1, 1, 256, DType::BF16).paged(256).with_kv_dtype(stored);
        let attention = Attention::new(&runtime, spec)?;
        let mut cache =
            KvCache::new(&attention, 1, KvLayout::HeadMajor)?.with_scales(scale, scale)?;
        cache.append(&attention.plan_append(&Vec::from_iter(0..256))?, new.view(), new.view())?;
        for (found, given) in
            cache.tensors()[0].to_f32(device)?.into_iter().zip(new.to_f32(device)?)
        {
            let wanted = stored.decode(stored.encode(given / scale));
            let agrees = found.to_bits() == wanted.to_bits() || found.is_nan() && wanted.is_nan();
            assert!(agrees, "{given:e} became {found:e} in {stored}, not {wanted:e}");
        }
    }
    Ok(())
}

pub fn a_vast_bucket_gives_the_same_bits_or_a_clear_error() -> Outcome {
    let (runtime, spec) = (runtime()?, Spec::new(1, 1, 16, DType::F16).paged(16));
    let (device, attention) = (runtime.device(), Attention::new(&runtime, spec)?);
    let case = Case::random(spec, Mask::causal(), &MIXED, 6)?;
    let (q, k, v) = (case.q.upload(device)?, case.k.upload(device)?, case.v.upload(device)?);
    let mut out = DeviceTensor::zeros(device, spec.dtype, case.q.shape())?;
    let plan_in = |bucket| attention.plan_in(bucket, &case.batch(), case.mask);

    plan_in(Bucket::new(1000, 50_000, 50_000, 1 << 20))?
        .run(Inputs::new(q.view(), k.view(), v.view()), out.view_mut())?;
    assert!(out.to_f32(device)? == case.run(&runtime)?.out.to_f32());

    let error = plan_in(Bucket::new(4, 80, 80, 1 << 40)).unwrap_err().to_string();
    assert_eq!(error, "the bucket needs 68719476740 pages, but CUDA's limit is 2147483647");
    Ok(())
}

pub fn pages_past_4_gib_are_reached() -> Outcome {
    let runtime = runtime()?;
    let (device, last_page) = (runtime.device(), 1 << 22);
    let spec = Spec::new(1, 1, 64, DType::F16).paged(16).with_kv_dtype(DType::F8E5M2);
    let attention = Attention::new(&runtime, spec)?;
    let mut cache = DeviceTensor::zeros(device, spec.k_dtype, &[last_page + 1, 16, 1, 64])?;
    let token = DeviceTensor::from_f32(device, spec.dtype, &[1, 1, 64], &[1.5; 64])?;
    let append = attention.plan_append(&[16 * last_page as i64])?;
    append.write(AppendTensors::new(token.view(), cache.view_mut()), None)?;

    // An offset of 32 bits would wrap to page 0.
    for (page, wanted) in [(last_page as i64, 1.5), (0, 0.0)] {
        let mut batch = Batch::new();
        batch.push_paged(Sequence::new(1, 1), [page]);
        let mut out = DeviceTensor::zeros(device, spec.dtype, &[1, 1, 64])?;
        let inputs = Inputs::new(token.view(), cache.view(), cache.view());
        attention.plan(&batch, Mask::causal())?.run(inputs, out.view_mut())?;
        assert_eq!(out.to_f32(device)?, [wanted; 64]);
    }
    Ok(())
}

pub fn a_value_reaches_just_the_rows_that_see_it() -> Outcome {
    visibility::a_value_reaches_just_the_rows_that_see_it(&runtime()?)
}

pub fn a_repeated_entry_of_a_key_list_counts_once() -> Outcome {
    visibility::a_repeated_entry_of_a_key_list_counts_once(&runtime()?)
}
