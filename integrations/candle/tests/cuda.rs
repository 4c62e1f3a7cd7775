//! CUDA tensors against CPU ones. With a GPU: `cargo test --features cuda --test cuda`.

use candle_core::{DType, Device, Result, Tensor};
use heedful_candle::{flash_attn_alibi, flash_attn_varlen_paged_windowed};
use heedful_conformance::{HostTensor, compare_out};

fn random(shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let seed = shape.iter().product::<usize>() as u64;
    let values = HostTensor::random(heedful::DType::F32, shape, seed).unwrap().to_f32();
    Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
}

fn assert_as_on_cpu(gpu: &Device, call: impl Fn(&Device) -> Result<Tensor>) -> Result<()> {
    let (out, expected) = (call(gpu)?, call(&Device::Cpu)?);
    assert!(out.device().same_device(gpu));
    let dtype = out.dtype().as_str().parse().unwrap();
    let out = out.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
    let expected = expected.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?;
    let comparison = compare_out(dtype, &out, &expected);
    assert!(comparison.passed(), "{comparison:?}");
    Ok(())
}

fn fused_qkv(dtype: DType, device: &Device) -> Result<Tensor> {
    let qkv = random(&[3, 20, 8, 64], dtype, device)?.narrow(0, 1, 2)?;
    let (q, k, v) = (qkv.narrow(2, 0, 4)?, qkv.narrow(2, 4, 2)?, qkv.narrow(2, 6, 2)?);
    flash_attn_alibi(&q, &k, &v, &random(&[4], DType::F32, device)?, 0.125, true)
}

#[test]
fn strides_and_offsets_are_honoured_on_either_kind_of_stream() -> Result<()> {
    for gpu in [Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?] {
        assert_as_on_cpu(&gpu, |device| fused_qkv(DType::F32, device))?;
        assert_as_on_cpu(&gpu, |device| fused_qkv(DType::BF16, device))?;
    }
    Ok(())
}

#[test]
fn threads_may_share_a_device() -> Result<()> {
    let gpu = Device::new_cuda(0)?;
    let check = || assert_as_on_cpu(&gpu, |device| fused_qkv(DType::F32, device));
    check()?;
    std::thread::scope(|scope| scope.spawn(check).join().unwrap())
}

#[test]
fn index_tensors_may_be_on_either_device() -> Result<()> {
    assert_as_on_cpu(&Device::new_cuda(0)?, |device| {
        let q = &random(&[4, 4, 64], DType::F16, device)?;
        let cache = random(&[5, 2, 16, 2, 64], DType::F16, device)?;
        let (k, v) = (&cache.narrow(1, 0, 1)?.squeeze(1)?, &cache.narrow(1, 1, 1)?.squeeze(1)?);
        let lq = &Tensor::new(&[0u32, 3, 4], &Device::Cpu)?;
        let (lk, table) =
            (&Tensor::new(&[0u32, 9, 30], device)?, &Tensor::new(&[[3u32, 0], [4, 1]], device)?);
        flash_attn_varlen_paged_windowed(
            q,
            k,
            v,
            lq,
            lk,
            table,
            None,
            3,
            21,
            0.125,
            None,
            Some(0),
            16,
            None,
        )
    })
}
