//! Candle's CPU tensors as Heedful's, for engines that plan their own steps.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use heedful::{Attention, Batch, Inputs, Mask, Spec};
//! use heedful_candle::cpu::{self, Lent};
//!
//! let attention = Attention::new(cpu::runtime()?, Spec::new(4, 4, 32, heedful::DType::F32))?;
//! let mut plan = attention.plan(&Batch::packed([3, 5]), Mask::causal())?;
//!
//! let x = Tensor::randn(0f32, 1.0, (8, 4, 32), &Device::Cpu)?;
//! let lent = Lent::new(&x);
//! let inputs = Inputs::new(lent.view()?, lent.view()?, lent.view()?);
//! let out = cpu::new_tensor((8, 4, 32), DType::F32, |out| plan.run(inputs, out))?;
//! assert_eq!(out.dims(), [8, 4, 32]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::{fmt, ops::Deref, sync::LazyLock};

use candle_core::{
    CpuStorage, DType, Error, Layout, Result, Shape, Storage, Tensor, bail, op::BackpropOp,
};
use heedful::{
    Cpu, Element, Runtime, TensorMut,
    hal::{View, cpu::AmbientRayon},
};

use crate::view::strided;

/// The CPU, on the rayon threads that candle multiplies matrices on.
pub fn runtime() -> Result<&'static Runtime<Cpu>> {
    static RUNTIME: LazyLock<heedful::Result<Runtime<Cpu>>> =
        LazyLock::new(|| Ok(Runtime::new(Cpu::builder().executor(AmbientRayon).build()?)));
    RUNTIME.as_ref().map_err(|error| Error::wrap(error.clone()))
}

/// A tensor whose memory cannot be changed in place while this lasts.
pub struct Lent<'a> {
    storage: Box<dyn Deref<Target = Storage> + 'a>,
    layout: &'a Layout,
}

impl<'a> Lent<'a> {
    /// Takes candle's read lock on the tensor's memory.
    pub fn new(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        Self { storage: Box::new(storage), layout }
    }

    /// The same memory, offset and strides. A `u8` tensor is viewed as a mask.
    pub fn view(&self) -> Result<heedful::Tensor<'_>> {
        match &**self.storage {
            Storage::Cpu(storage) => view(storage, self.layout),
            other => {
                bail!("a tensor is on {:?}, but must be on the CPU", other.device().location())
            }
        }
    }
}

impl fmt::Debug for Lent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lent").field("layout", self.layout).finish_non_exhaustive()
    }
}

/// Makes a tensor of zeros, and lets `fill` write to it. No gradient flows back through it.
pub fn new_tensor(
    shape: impl Into<Shape>,
    dtype: DType,
    fill: impl FnOnce(TensorMut<'_>) -> heedful::Result<()>,
) -> Result<Tensor> {
    let shape = shape.into();
    let storage = new_storage(&shape, dtype, fill)?;
    Ok(Tensor::from_storage(Storage::Cpu(storage), shape, BackpropOp::none(), false))
}

pub(crate) fn new_storage(
    shape: &Shape,
    dtype: DType,
    fill: impl FnOnce(TensorMut<'_>) -> heedful::Result<()>,
) -> Result<CpuStorage> {
    fn filled<T: Element>(
        shape: &[usize],
        fill: impl FnOnce(TensorMut<'_>) -> heedful::Result<()>,
    ) -> Result<Vec<T>> {
        let len = shape.iter().fold(1, |len: usize, &size| len.saturating_mul(size));
        let Ok(mut data) = bytemuck::try_zeroed_vec(len) else {
            bail!("a tensor of shape {shape:?} is too large for memory")
        };
        TensorMut::from_slice(&mut data, shape).and_then(fill).map_err(Error::wrap)?;
        Ok(data)
    }
    match dtype {
        DType::F32 => filled(shape.dims(), fill).map(CpuStorage::F32),
        DType::F16 => filled(shape.dims(), fill).map(CpuStorage::F16),
        DType::BF16 => filled(shape.dims(), fill).map(CpuStorage::BF16),
        _ => bail!("the result's type is {dtype:?}, but must be F32, F16 or BF16"),
    }
}

pub(crate) fn view<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<heedful::Tensor<'a>> {
    let bytes: &[u8] = match storage {
        CpuStorage::F32(data) => bytemuck::cast_slice(data),
        CpuStorage::F16(data) => bytemuck::cast_slice(data),
        CpuStorage::BF16(data) => bytemuck::cast_slice(data),
        CpuStorage::F8E4M3(data) => bytemuck::cast_slice(data),
        CpuStorage::U8(data) => data,
        // `strided` refuses every other type.
        _ => &[],
    };
    strided(View::new(bytes), candle_core::backend::BackendStorage::dtype(storage), layout)
}
