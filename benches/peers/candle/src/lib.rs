//! candle's CPU flash attention behind a C interface, so that one harness times every peer.
//!
//! The only caller is `comparison/peers/candle.py`. A fault panics, which ends its process.

use std::ffi::{CStr, c_char};

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::attention::{AttnMask, flash_attn, flash_attn_varlen_cpu};
use half::{bf16, f16};

/// One prepared call.
pub struct Prepared(Box<dyn Fn() -> Result<Tensor>>);

/// Contiguous host memory with a type and three axes.
#[repr(C)]
pub struct Array {
    data: *const u8,
    dtype: *const c_char,
    shape: [usize; 3],
}

impl Array {
    /// # Safety
    ///
    /// `dtype` is a C string, and `data` holds `shape` elements of that type.
    unsafe fn to_tensor(&self) -> Tensor {
        // SAFETY: the caller vouches for the string.
        let dtype: DType = unsafe { CStr::from_ptr(self.dtype) }.to_string_lossy().parse().unwrap();
        let len = self.shape.iter().product::<usize>() * dtype.size_in_bytes();
        // SAFETY: the caller vouches for the length.
        let bytes = unsafe { std::slice::from_raw_parts(self.data, len) };
        Tensor::from_raw_buffer(bytes, dtype, &self.shape, &Device::Cpu).unwrap()
    }
}

/// Copies Q, K and V, each `[tokens, heads, dim]`, and gives them with the default scale.
///
/// # Safety
///
/// Each array describes its memory.
unsafe fn inputs(qkv: &[Array; 3]) -> ([Tensor; 3], f32) {
    // SAFETY: as this function requires.
    let tensors = qkv.each_ref().map(|array| unsafe { array.to_tensor() });
    (tensors, (qkv[0].shape[2] as f32).sqrt().recip())
}

/// Prepares `flash_attn` on one sequence. Its result is `[heads, tokens, dim]`.
///
/// # Safety
///
/// Each array describes its memory. `bias`, if given, is `[1, tokens, keys]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn prepare_one(
    qkv: &[Array; 3],
    causal: bool,
    bias: Option<&Array>,
) -> Box<Prepared> {
    // SAFETY: as this function requires.
    let ((tensors, scale), bias) = unsafe { (inputs(qkv), bias.map(|bias| bias.to_tensor())) };
    let [q, k, v] = tensors.map(|tensor| tensor.unsqueeze(0).unwrap());
    let mask = match bias {
        Some(bias) => AttnMask::Mask(bias),
        None if causal => AttnMask::causal_with_offset(qkv[1].shape[0] - qkv[0].shape[0]),
        None => AttnMask::None,
    };
    let attend = match q.dtype() {
        DType::F16 => flash_attn::<f16>,
        DType::BF16 => flash_attn::<bf16>,
        _ => flash_attn::<f32>,
    };
    Box::new(Prepared(Box::new(move || attend(&q, &k, &v, scale, mask.clone(), None, None))))
}

/// Prepares `flash_attn_varlen_cpu` on packed sequences. Its result is `[tokens, heads, dim]`.
///
/// # Safety
///
/// Each array describes its memory. `lengths` holds each sequence's tokens, then each one's keys,
/// as `[1, 1, sequences]` in u32. A negative side of `window` has no limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn prepare_packed(
    qkv: &[Array; 3],
    lengths: &[Array; 2],
    causal: bool,
    window: &[i64; 2],
) -> Box<Prepared> {
    // SAFETY: as this function requires.
    let (([q, k, v], scale), lengths) =
        unsafe { (inputs(qkv), lengths.each_ref().map(|array| array.to_tensor())) };
    let [tokens, keys] = lengths.map(|lengths| lengths.flatten_all().unwrap());
    let [most_tokens, most_keys] = [&tokens, &keys]
        .map(|lengths| lengths.max(0).unwrap().to_scalar::<u32>().unwrap() as usize);
    let [left, right] = window.map(|side| usize::try_from(side).ok());
    Box::new(Prepared(Box::new(move || {
        flash_attn_varlen_cpu(
            &q,
            &k,
            &v,
            None,
            &tokens,
            &keys,
            most_tokens,
            most_keys,
            scale,
            causal,
            left,
            right,
        )
    })))
}

/// Runs the call, and drops its result.
#[unsafe(no_mangle)]
pub extern "C" fn run(call: &Prepared) {
    call.0().unwrap();
}

/// Runs the call, and copies its result to `out`.
///
/// # Safety
///
/// `out` has room for `len` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn run_into(call: &Prepared, out: *mut f32, len: usize) {
    let values = call.0().and_then(|out| out.to_dtype(DType::F32)?.flatten_all()?.to_vec1());
    // SAFETY: as this function requires.
    unsafe { std::slice::from_raw_parts_mut(out, len) }.copy_from_slice(&values.unwrap());
}

/// Frees a call.
#[unsafe(no_mangle)]
pub extern "C" fn release(_call: Box<Prepared>) {}
