//! One call of PyTorch's operator as a [`CallRecord`], and its results as PyTorch wants them.

use std::slice;

use heedful::{DType, Error, f16, hal::reserve};

use super::{
    losses::loss,
    shim::{self, Arguments, Tensor},
};
use crate::{
    array::{Array, Axes, Element, HOST},
    call::CallRecord,
    error::{Result, require},
    place::Place,
    run::Ready,
};

/// Gives the output and the `logsumexp`, laid out as PyTorch's kernel lays them out. An error
/// is why the call goes back to PyTorch.
pub fn serve(arguments: &Arguments) -> Result<[Tensor; 2]> {
    let Arguments { qkv: [q, k, v], dropout_p, is_causal, attn_mask, scale } = arguments;
    require!(*dropout_p == 0.0, "dropout");
    let view = |tensor: &Tensor, name| {
        // SAFETY: every tensor here outlives its view.
        let array = unsafe { tensor.array(name) }?;
        array.ok_or_else(|| Error::Invalid(format!("the last axis of {name} is not contiguous")))
    };
    let mut call = CallRecord::new(view(q, "query")?, view(k, "key")?, view(v, "value")?);
    let mut widened = Vec::new();
    if let Some(mask) = attn_mask {
        // SAFETY: `widened` is left alone while the call is in use.
        call.set_array(unsafe { as_float32(view(mask, "attn_mask")?, &mut widened) }?);
    }
    if let Some(scale) = scale {
        call.set_number("scale", *scale as f32);
    }
    (call.rows.causal_offset, call.may_decline) = (is_causal.then_some(0), true);
    require!(!call.arrays().any(|array| array.shape.contains(&0)), "a tensor is empty");
    let is_usual = call.q.shape.len() == 4 && call.v.shape.last() == call.q.shape.last();
    let ready = &Ready::new(&mut call, None)?;
    let misfit = || Error::Invalid("the tensors do not fit each other".into());
    let ready = ready.as_ref().filter(|_| is_usual).ok_or_else(misfit)?;
    let ([batch, heads, tokens], keys) =
        ([0, 1, 2].map(|axis| ready.call.q.shape[axis]), ready.call.k.shape[2]);
    let place = Place::cpu(Some((shim::threads()?, shim::shim().openmp)))?;
    let loses = |limits| loss(limits, &ready.spec, [batch, tokens, keys], attn_mask.is_some());
    if let Some(reason) = place.cpu_limits().and_then(loses) {
        return Err(Error::Unsupported(reason.into()).into());
    }

    // Inductor asserts these strides.
    let [sizes, strides] = [[batch, heads, tokens], [tokens * heads, 1, heads]];
    let (lse_tensor, lse) = Tensor::empty_f32(sizes, strides)?;
    let out_tensor = q.empty_like()?;
    let mut out = view(&out_tensor, "the output")?;
    // SAFETY: both tensors are new, and `lse` is dense in this order.
    let lse = unsafe {
        ready.run(
            &place,
            &mut out,
            Some(&mut float32_array("lse", lse, &[batch, tokens, heads])),
        )?;
        slice::from_raw_parts_mut(lse, batch * tokens * heads)
    };
    // For a row that sees no key, -inf would make PyTorch's backward pass give NaN.
    lse.iter_mut().filter(|lse| **lse == f32::NEG_INFINITY).for_each(|lse| *lse = 0.0);
    Ok([out_tensor, lse_tensor])
}

/// A mask of 16-bit floats is widened into `buffer`, but for the axes that it only repeats along.
///
/// # Safety
///
/// The result must not outlive the buffer's memory.
unsafe fn as_float32(mut mask: Array, buffer: &mut Vec<f32>) -> Result<Array> {
    let dtype = mask.dtype()?;
    if dtype == DType::F32 {
        return Ok(mask);
    }
    for (len, _) in mask.shape.iter_mut().zip(&mask.strides).filter(|(_, stride)| **stride == 0) {
        *len = 1;
    }
    reserve(buffer, mask.shape.iter().product())?;
    for row in mask.rows() {
        let bits = bytemuck::cast_slice::<u8, u16>(row).iter();
        match dtype {
            DType::BF16 => buffer.extend(bits.map(|&bits| f32::from_bits(u32::from(bits) << 16))),
            _ => buffer.extend(bits.map(|&bits| f16::from_bits(bits).to_f32())),
        }
    }
    // SAFETY: the buffer has just been filled with these elements.
    Ok(unsafe { float32_array(mask.name, buffer.as_mut_ptr(), &mask.shape) })
}

/// # Safety
///
/// `data` must hold a contiguous array of this shape for as long as the result is used.
unsafe fn float32_array(name: &'static str, data: *mut f32, shape: &[usize]) -> Array {
    let sizes: Axes<_> = shape.iter().map(|&len| len as i64).collect();
    let strides: Axes<_> = (1..=sizes.len()).map(|inner| sizes[inner..].iter().product()).collect();
    let kind = (Element::Known(DType::F32), HOST);
    // SAFETY: the caller's promise.
    unsafe { Array::new(name, kind, data.cast(), &sizes, &strides) }.expect("it is contiguous")
}
