//! A tensor on a device, in a buffer that shows which of its bytes were written.

use heedful::{Device, Error, Result, Tensor, TensorMut};

use super::{Image, Place};
use crate::HostTensor;

pub(crate) struct Guarded<D: Device> {
    pub place: Place,
    before: Image,
    buffer: D::Buffer,
}

impl<D: Device> Guarded<D> {
    pub fn new(device: &D, (place, before): (Place, Image)) -> Result<Self> {
        Ok(Self { buffer: before.upload(device)?, place, before })
    }

    pub fn view(&self) -> Result<Tensor<'_, D::Memory>> {
        self.place.tensor(&*self.buffer)
    }

    pub fn view_mut(&mut self) -> Result<TensorMut<'_, D::Memory>> {
        self.place.tensor_mut(&mut *self.buffer)
    }

    /// The `written` rows, as a tensor of `shape`. Fails if any other byte has changed.
    pub fn download(
        &self,
        device: &D,
        name: &str,
        written: impl Iterator<Item = [usize; 3]>,
        shape: &[usize],
    ) -> Result<HostTensor> {
        let Self { place, before, buffer } = self;
        let (mut after, mut rows) = (before.clone(), Vec::new());
        after.download(device, buffer)?;
        for index in written {
            rows.extend_from_slice(after.row(place, index));
            after.row_mut(place, index).copy_from_slice(before.row(place, index));
        }
        let Some(byte) = after.first_difference(before) else {
            return HostTensor::from_bytes(place.dtype, shape, rows);
        };
        Err(Error::SelfCheck(format!(
            "memory that must be left alone was written, {} elements from the start of {name}, \
             whose shape is {:?} and whose strides are {:?}",
            place.element_at(byte),
            place.shape,
            place.strides()
        )))
    }
}
