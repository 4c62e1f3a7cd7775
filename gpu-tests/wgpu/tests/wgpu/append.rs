//! Appends store the same bytes as the scalar conversions, whatever the values.

use heedful::{
    Attention, Backend, DType, DeviceTensor, KvCache, KvFormat, KvLayout, Runtime, Spec,
};

use crate::{Outcome, devices};

pub fn elements_round_exactly_as_on_the_cpu() -> Outcome {
    let runtime = devices::runtime(devices::best()?);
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

const DIM: usize = 96;

/// Heads of every size from the subnormals to infinity, with ties, zeros and NaNs among them.
fn awkward_heads() -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut head = |index: u32| -> [f32; DIM] {
        let size = f32::from_bits((index % 256) << 23).max(1e-43);
        std::array::from_fn(|column| match (index / 256, column % 32) {
            (0, _) => size * (2.0 * rng.f32() - 1.0),
            (1, 5) => size * -127.0,
            (1, _) => size * f32::from(rng.u8(..)) / 2.0 - size * 64.0,
            (_, 0) if column == 0 => f32::NAN,
            _ => size * f32::from(rng.i8(-16..=16) * i8::from(column < 64)),
        })
    };
    (0..3 * 256).flat_map(&mut head).collect()
}

/// The values of K and V as they are stored, and then of their scales.
fn appended<D: Backend>(
    runtime: &Runtime<D>,
    spec: Spec,
    values: &[f32],
) -> Outcome<Vec<Vec<f32>>> {
    let (device, tokens) = (runtime.device(), values.len() / DIM);
    let new = DeviceTensor::from_f32(device, DType::F32, &[tokens, 1, DIM], values)?;
    let attention = Attention::new(runtime, spec)?;
    let mut cache =
        KvCache::new(&attention, tokens, KvLayout::TokenMajor)?.with_scales(1.0, 0.3)?;
    let plan = attention.plan_append(&Vec::from_iter(0..tokens as i64))?;
    cache.append(&plan, new.view(), new.view())?;
    let tensors = cache.tensors().into_iter().chain(cache.scale_tensors().into_iter().flatten());
    Ok(tensors.map(|tensor| tensor.to_f32(device)).collect::<Result<_, _>>()?)
}

pub fn quantizing_gives_the_bytes_that_the_cpu_does() -> Outcome {
    let (runtime, cpu, values) =
        (devices::runtime(devices::best()?), Runtime::cpu()?, awkward_heads());
    let plain = Spec::new(1, 1, DIM, DType::F32).paged(1);
    let blocks = plain.with_k_format(KvFormat::Q8_0).with_v_format(KvFormat::Q4_0);
    let mut scaled = plain.with_k_format(KvFormat::Scaled { groups: 3 });
    scaled = scaled.with_v_format(KvFormat::Scaled { groups: 32 });
    (scaled.k_dtype, scaled.v_dtype) = (DType::I8, DType::F8E4M3);
    for spec in [blocks, scaled] {
        let (found, expected) =
            (appended(&runtime, spec, &values)?, appended(&cpu, spec, &values)?);
        for (tensor, (found, expected)) in found.iter().zip(&expected).enumerate() {
            for (index, (a, b)) in found.iter().zip(expected).enumerate() {
                let agrees = a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
                assert!(agrees, "tensor {tensor} has {a:e} at {index}, not {b:e}, for {spec:?}");
            }
        }
    }
    Ok(())
}
