//! A host tensor laid out on a device, with poison in every byte that is not one of its elements.

use std::ops::Range;

use heedful::{
    DType, Device, Error, Result, Tensor, TensorMut,
    hal::{View, ViewMut},
};

use crate::{HostTensor, host_tensor::POISON};

/// Poison that follows the last element, to show a write past it.
const GUARD_ELEMENTS: usize = 32;

/// How a tensor differs from a contiguous one.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The last two axes are stored the other way round.
    pub transposed: bool,
    /// An unused element comes first, and follows each step along each axis.
    pub strided: bool,
}

pub(super) struct Laid<D: Device> {
    buffer: D::Buffer,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
    /// Where the tensor and its guard lie in the buffer.
    bytes: Range<usize>,
}

impl<D: Device> Laid<D> {
    pub fn new(device: &D, tensor: &HostTensor, layout: Layout) -> Result<Self> {
        let (dtype, shape, gap) =
            (tensor.dtype(), tensor.shape().to_vec(), usize::from(layout.strided));
        let mut finest_first = Vec::from_iter((0..shape.len()).rev());
        if layout.transposed {
            finest_first.swap(0, 1);
        }
        let (mut strides, mut extent) = (vec![0; shape.len()], 1);
        for axis in finest_first {
            (strides[axis], extent) = (extent, extent * shape[axis] + gap);
        }
        let bytes = gap * dtype.size()..(gap + extent + GUARD_ELEMENTS) * dtype.size();
        let mut image = vec![POISON; bytes.end];
        let mut laid = Self { buffer: device.alloc(bytes.end)?, dtype, shape, strides, bytes };
        for (place, element) in laid.places().zip(tensor.bytes().chunks(dtype.size())) {
            image[place].copy_from_slice(element);
        }
        device.write(ViewMut::new(&mut laid.buffer), &image)?;
        Ok(laid)
    }

    pub fn view(&self) -> Result<Tensor<'_, D::Memory>> {
        let view = View::new(&*self.buffer).slice(self.bytes.clone())?;
        Tensor::strided(view, self.dtype, &self.shape, &self.strides)
    }

    pub fn view_mut(&mut self) -> Result<TensorMut<'_, D::Memory>> {
        let view = ViewMut::new(&mut *self.buffer).slice(self.bytes.clone())?;
        TensorMut::strided(view, self.dtype, &self.shape, &self.strides)
    }

    /// The elements as they now are. Fails if anything between or around them was written.
    pub fn download(&self, device: &D, name: &str) -> Result<HostTensor> {
        let (mut image, mut elements) = (vec![0; self.bytes.end], Vec::new());
        device.read(View::new(&*self.buffer), &mut image)?;
        for place in self.places() {
            elements.extend_from_slice(&image[place.clone()]);
            image[place].fill(POISON);
        }
        match image.iter().position(|&byte| byte != POISON) {
            None => HostTensor::from_bytes(self.dtype, &self.shape, elements),
            Some(byte) => Err(Error::SelfCheck(format!(
                "byte {byte} of {name}'s buffer was written, but is no element and must be left alone"
            ))),
        }
    }

    /// The bytes of each element, in the order of a contiguous tensor.
    fn places(&self) -> impl Iterator<Item = Range<usize>> {
        let (size, mut index, mut offset) = (self.dtype.size(), vec![0; self.shape.len()], 0);
        (0..self.shape.iter().product()).map(move |_: usize| {
            let start = self.bytes.start + offset * size;
            for axis in (0..index.len()).rev() {
                (index[axis], offset) = (index[axis] + 1, offset + self.strides[axis]);
                if index[axis] < self.shape[axis] {
                    break;
                }
                (index[axis], offset) = (0, offset - self.shape[axis] * self.strides[axis]);
            }
            start..start + size
        })
    }
}
