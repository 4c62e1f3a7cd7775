//! Formats and scales in specs, inputs and caches.

use heedful::{hal::View, *};

use crate::{assert_near, assert_refused, attention};

const KEYS: usize = 5;
const DIM: usize = 64;

fn base() -> Spec {
    Spec::new(2, 2, DIM, DType::F32)
}

fn scaled(dtype: DType, groups: usize) -> Spec {
    base().with_kv_dtype(dtype).with_kv_format(KvFormat::Scaled { groups })
}

fn tokens() -> Vec<f32> {
    (0..KEYS * 2 * DIM).map(|i| (i as f32 * 0.37).sin()).collect()
}

/// Fills a cache, and attends to it with the last token's key as the query.
fn attend_to(
    attention: &Attention<Cpu>,
    mut cache: KvCache<Cpu>,
    is_latent: bool,
) -> Result<Vec<f32>> {
    let (spec, values) = (attention.spec(), tokens());
    let (new, append) =
        (Tensor::from_slice(&values, &[KEYS, 2, DIM])?, attention.plan_append(&[4, 5, 6, 7, 0])?);
    match is_latent {
        true => cache.append_latent(&append, new)?,
        false => cache.append(&append, new, new.narrow(2, 0..spec.v_head_dim)?)?,
    }
    let inputs = cache.inputs(new.narrow(0, KEYS - 1..KEYS)?)?;
    assert_eq!(inputs.spec()?.paged(4), spec);
    let (mut batch, mut out) = (Batch::new(), vec![0.0; 2 * spec.v_head_dim]);
    batch.push_paged(Sequence::new(1, KEYS), [1, 0]);
    attention
        .plan(&batch, Mask::causal())?
        .run(inputs, TensorMut::from_slice(&mut out, &[1, 2, spec.v_head_dim])?)?;
    Ok(out)
}

fn through_a_cache(spec: Spec, layout: KvLayout) -> Vec<f32> {
    let attention = attention(spec.paged(4)).unwrap();
    let cache = KvCache::new(&attention, 2, layout).unwrap();
    assert_eq!(cache.bytes(), 8 * kv_bytes_per_token(&spec).unwrap());
    attend_to(&attention, cache, false).unwrap()
}

#[test]
fn a_cache_in_each_format_takes_its_own_size_and_gives_nearly_what_f32_gives() {
    let exact = through_a_cache(base(), KvLayout::TokenMajor);
    for (spec, head_bytes, tolerance) in [
        (base().with_kv_format(KvFormat::Q8_0), 68 + 68, 0.01),
        (base().with_k_format(KvFormat::Q8_0).with_v_format(KvFormat::Q4_0), 68 + 36, 0.15),
        (scaled(DType::I8, 1), 2 * (64 + 4), 0.01),
        (scaled(DType::F8E4M3, 4), 2 * (64 + 16), 0.06),
    ] {
        assert_eq!(kv_bytes_per_token(&spec), Ok(2 * head_bytes));
        let out = through_a_cache(spec, KvLayout::TokenMajor);
        assert_near(&out, &exact, tolerance);
        assert_eq!(through_a_cache(spec, KvLayout::HeadMajor), out);
    }
}

#[test]
fn calibrated_scales_take_the_place_of_a_tokens_own() {
    let attention = attention(scaled(DType::I8, 1).paged(4)).unwrap();
    let calibrated = |scales: &[f32]| {
        let cache = KvCache::new(&attention, 2, KvLayout::HeadMajor)?;
        cache.with_calibrated_scales(attention.runtime().device(), Some(scales), Some(scales))
    };
    let cache = calibrated(&[0.01, 0.02]).unwrap();
    assert_eq!(cache.bytes(), 2 * (8 * 2 * DIM + 2 * 4));
    let exact = through_a_cache(base(), KvLayout::TokenMajor);
    assert_near(&attend_to(&attention, cache, false).unwrap(), &exact, 0.02);
    assert_refused(calibrated(&[0.01]), "k_scales has 1 scales");
    assert_refused(calibrated(&[0.01, 0.0]), "k_scales[1][0] is 0");
}

#[test]
fn a_latent_cache_stores_only_keys_and_gives_what_a_whole_one_gives() {
    let mut grouped = scaled(DType::I8, 2);
    grouped.v_format = KvFormat::Scaled { groups: 1 };
    for spec in [base(), base().with_kv_format(KvFormat::Q8_0), grouped] {
        let spec = spec.with_v_head_dim(DIM / 2);
        let attention = attention(spec.paged(4)).unwrap();
        let cache = KvCache::latent(&attention, 2, KvLayout::HeadMajor).unwrap();
        assert_eq!(3 * cache.bytes(), 2 * 8 * kv_bytes_per_token(&spec).unwrap());
        let whole = through_a_cache(spec, KvLayout::HeadMajor);
        assert_near(&attend_to(&attention, cache, true).unwrap(), &whole, 1e-6);
    }
    let latent = |spec: Spec| KvCache::latent(&attention(spec.paged(4))?, 1, KvLayout::TokenMajor);
    assert_refused(latent(base().with_v_format(KvFormat::Q8_0)), "stored as the start of K is");
    assert_refused(latent(scaled(DType::I8, 2).with_v_head_dim(32)), "stored as the start of K is");
    assert_refused(latent(base().with_v_head_dim(65)), "v_head_dim is 65");
}

#[test]
fn a_format_that_does_not_fit_its_type_or_head_is_refused_by_name() {
    let blocks = base().with_kv_format(KvFormat::Q4_0);
    for (spec, cause) in [
        (blocks.with_v_head_dim(48), "v_head_dim is 48, but must be a multiple of 32"),
        (blocks.with_kv_dtype(DType::F16), "must be u8, since k_format is q4_0"),
        (base().with_kv_dtype(DType::U8), "or u8 with a k_format"),
        (scaled(DType::F16, 1), "with k_scales must be i8"),
        (scaled(DType::I8, 0), "k_scales has 0 groups"),
        (scaled(DType::I8, 5), "k_scales has 5 groups, but they must divide head_dim, which is 64"),
    ] {
        assert_refused(attention(spec), cause);
    }
}

#[test]
fn tensors_that_do_not_fit_the_format_are_refused_by_name() {
    let run = |spec, inputs: Inputs<'_>| {
        let mut plan = attention(spec)?.plan(&Batch::packed([1]), Mask::full())?;
        plan.run(inputs, TensorMut::from_slice(&mut [0.0; 2 * DIM], &[1, 2, DIM])?)
    };
    let (bytes, ones) = ([0u8; 200], [1.0; 2 * DIM]);
    let q = Tensor::from_slice(&ones, &[1, 2, DIM]).unwrap();
    let stored = |dtype, start, len, stride| {
        let view = View::new(&bytes[..]).slice(start..200).unwrap();
        let kv = Tensor::strided(view, dtype, &[1, 2, len], &[0, stride, 1]).unwrap();
        Inputs::new(q, kv, kv)
    };
    let blocks = base().with_kv_format(KvFormat::Q8_0);
    assert_eq!(run(blocks, stored(DType::U8, 2, 68, 70)), Ok(()));
    assert_refused(run(blocks, stored(DType::U8, 0, 64, 64)), "a head's bytes = 68");
    assert_refused(run(blocks, stored(DType::U8, 1, 68, 68)), "k starts at byte 1");
    assert_refused(run(blocks, stored(DType::U8, 0, 68, 69)), "needs them all to be even");
    let inputs = stored(DType::U8, 0, 68, 68);
    assert_refused(
        run(blocks, inputs.v_format(KvFormat::Q4_0)),
        "v_format is q4_0, but the spec's is q8_0",
    );
    assert_refused(inputs.v_format(KvFormat::Q4_0).spec(), "a head of v has 68 bytes");

    let scales = |shape: &[usize]| {
        Tensor::new(View::new(bytemuck::cast_slice(&ones)), DType::F32, shape).unwrap()
    };
    assert_refused(run(blocks, inputs.k_scales(scales(&[1, 1, 1]))), "k_scales is given");
    let (spec, inputs) =
        (scaled(DType::I8, 2), stored(DType::I8, 0, DIM, DIM).k_scales(scales(&[1, 1, 2])));
    assert_eq!(run(spec, inputs.v_scales(scales(&[1, 2, 2]))), Ok(()));
    assert_refused(run(spec, inputs), "v_scales is not given");
    assert_refused(run(spec, inputs.v_scales(scales(&[1, 2, 1]))), "groups = 2]");
    assert_refused(run(spec, inputs.v_scales(scales(&[2, 2, 2]))), "keys = 1 or 1");
}
