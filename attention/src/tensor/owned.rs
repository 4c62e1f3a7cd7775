//! A tensor that owns its device memory, for callers who have no tensor type of their own.

use std::fmt;

use heedful_hal::{Device, DeviceError, Memory, View, ViewMut};

use super::{Layout, Strided, Tensor, TensorMut, check_count};
use crate::{DType, Result, error::ensure};

/// A contiguous tensor in memory that a device allocated.
///
/// ```
/// use heedful::{Cpu, DType, DeviceTensor};
///
/// let device = Cpu::new()?;
/// let tensor = DeviceTensor::from_f32(&device, DType::BF16, &[2], &[1.0, 257.0])?;
/// assert_eq!(tensor.to_f32(&device)?, [1.0, 256.0]);
/// # Ok::<(), heedful::Error>(())
/// ```
pub struct DeviceTensor<D: Device> {
    buffer: D::Buffer,
    dtype: DType,
    layout: Layout,
}

impl<D: Device> DeviceTensor<D> {
    /// Allocates a tensor of zeros.
    pub fn zeros(device: &D, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(shape)?;
        Ok(Self { buffer: alloc(device, layout.elements().end * dtype.size())?, dtype, layout })
    }

    /// Uploads elements that are already encoded as `dtype`.
    pub fn from_bytes(device: &D, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let (needed, given) =
            (Layout::contiguous(shape)?.elements().end * dtype.size(), bytes.len());
        ensure!(
            needed == given,
            "a {dtype} tensor of shape {shape:?} has {needed} bytes, but the data has {given}"
        );
        let mut tensor = Self::zeros(device, dtype, shape)?;
        device.write(ViewMut::new(&mut tensor.buffer), bytes)?;
        Ok(tensor)
    }

    /// Rounds `values` to `dtype` and uploads them.
    pub fn from_f32(device: &D, dtype: DType, shape: &[usize], values: &[f32]) -> Result<Self> {
        check_count(values.len(), shape)?;
        Self::from_bytes(device, dtype, shape, &dtype.encode_all(values))
    }

    /// Waits for the device, and downloads the elements as they are stored.
    pub fn to_bytes(&self, device: &D) -> Result<Vec<u8>> {
        let view = View::new(&*self.buffer);
        let mut bytes = vec![0; view.byte_len()];
        device.read(view, &mut bytes)?;
        Ok(bytes)
    }

    /// Waits for the device, and downloads the elements' values.
    pub fn to_f32(&self, device: &D) -> Result<Vec<f32>> {
        Ok(self.dtype.decode_all(&self.to_bytes(device)?))
    }

    pub(crate) fn byte_len(&self) -> usize {
        View::new(&*self.buffer).byte_len()
    }

    /// Borrows the tensor as an input.
    pub fn view(&self) -> Tensor<'_, D::Memory> {
        Strided { view: View::new(&self.buffer), dtype: self.dtype, layout: self.layout }
    }

    /// Borrows the tensor as an output.
    pub fn view_mut(&mut self) -> TensorMut<'_, D::Memory> {
        Strided { view: ViewMut::new(&mut self.buffer), dtype: self.dtype, layout: self.layout }
    }

    /// Borrows the memory itself, to [`write`](Device::write) to part of it.
    pub fn bytes_mut(&mut self) -> ViewMut<'_, D::Memory> {
        ViewMut::new(&mut self.buffer)
    }
}

/// Kernels take a buffer's size on trust, and nothing obliges a device to get it right.
pub(crate) fn alloc<D: Device>(device: &D, bytes: usize) -> Result<D::Buffer> {
    let buffer = device.alloc(bytes)?;
    match buffer.byte_len() {
        given if given == bytes => Ok(buffer),
        given => {
            let name = &device.info().name;
            Err(DeviceError::Failed(format!("{name} allocated {given} bytes for {bytes}")).into())
        }
    }
}

impl<D: Device> fmt::Debug for DeviceTensor<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceTensor({} {:?})", self.dtype, self.layout.shape())
    }
}
