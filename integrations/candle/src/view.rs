//! Candle's types and layouts as Heedful's.

use candle_core::{DType, Error, Layout, Result, bail};
use heedful::hal::{Memory, View};

/// A candle tensor's elements within a view of its whole storage.
pub(crate) fn strided<'a, M: Memory + ?Sized>(
    storage: View<'a, M>,
    dtype: DType,
    layout: &Layout,
) -> Result<heedful::Tensor<'a, M>> {
    let (dtype, len) = (element_type(dtype)?, storage.byte_len());
    // An empty tensor may start past the end.
    let start = (layout.start_offset() * dtype.size()).min(len);
    let view = storage.slice(start..len).map_err(Error::wrap)?;
    heedful::Tensor::strided(view, dtype, layout.dims(), layout.stride()).map_err(Error::wrap)
}

pub(crate) fn element_type(dtype: DType) -> Result<heedful::DType> {
    Ok(match dtype {
        DType::F32 => heedful::DType::F32,
        DType::F16 => heedful::DType::F16,
        DType::BF16 => heedful::DType::BF16,
        DType::F8E4M3 => heedful::DType::F8E4M3,
        DType::U8 => heedful::DType::Bool,
        _ => bail!("a tensor is {dtype:?}, but must be F32, F16, BF16, or F8E4M3 for K and V"),
    })
}
