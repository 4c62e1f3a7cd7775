//! A device buffer's bytes on the host, and the places of tensors in it.

use std::{collections::BTreeSet, ops::Range};

use heedful::{
    DType, Device, Result, Tensor, TensorMut,
    hal::{DeviceError, Memory, View, ViewMut},
};

use super::Staging;
use crate::{HostTensor, ensure, host_tensor::POISON};

/// Unused bytes at each end of a buffer. So many keep any alignment that a device may like.
const GUARD_BYTES: usize = 256;

/// Padding can multiply a case's size, so staging is only for cases of a test's size.
const MAX_STAGED_BYTES: usize = 1 << 30;

/// Where a tensor of four axes lies in a buffer. Sizes saturate, and [`Image::new`] refuses them.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    pub dtype: DType,
    pub shape: [usize; 4],
    /// Indices of the first axis that come before these, which the host neither holds nor writes.
    skipped: usize,
    byte_strides: [usize; 4],
    first_byte: usize,
}

impl Place {
    pub fn new(
        dtype: DType,
        shape: [usize; 4],
        heads_first: bool,
        staging: &BTreeSet<Staging>,
    ) -> Self {
        let bytes_if = |which| usize::from(staging.contains(&which)) * alignment(dtype);
        let gap = 8 * bytes_if(Staging::Strided) + bytes_if(Staging::OddStrides);
        let (mut byte_strides, mut stride) = ([0; 4], dtype.size());
        for axis in if heads_first { [3, 1, 2, 0] } else { [3, 2, 1, 0] } {
            byte_strides[axis] = stride;
            stride = stride.saturating_mul(shape[axis]).saturating_add(gap);
        }
        let first_byte = GUARD_BYTES + bytes_if(Staging::Misaligned);
        Self { dtype, shape, skipped: 0, byte_strides, first_byte }
    }

    /// The place of a `[rows, tokens, heads, dim]` tensor that has a buffer to itself.
    pub fn of_tokens(dtype: DType, shape: [usize; 4], staging: &BTreeSet<Staging>) -> Self {
        Self::new(dtype, shape, staging.contains(&Staging::HeadsFirst), staging)
    }

    /// The same elements, after so many more indices of the first axis.
    pub fn after(self, skipped: usize) -> Self {
        Self { skipped, ..self }
    }

    /// The bytes from one index of the first axis to the next.
    pub fn outer_stride(&self) -> usize {
        self.byte_strides[0]
    }

    /// Puts the tensors in one buffer, taking turns at each index of `axis`, which is 0 or 1.
    pub fn interleave(places: &mut [Self], axis: usize) {
        let align = places.iter().map(|place| alignment(place.dtype)).max().unwrap_or(1);
        let (first_byte, mut stride) = (places[0].first_byte.next_multiple_of(align), 0usize);
        for place in places.iter_mut() {
            place.first_byte = first_byte + stride;
            stride += place.byte_strides[axis].next_multiple_of(align);
        }
        let longest = places.iter().map(|place| place.shape[axis]).max().unwrap_or(0);
        for place in places {
            place.byte_strides[..axis].fill(stride.saturating_mul(longest));
            place.byte_strides[axis] = stride;
        }
    }

    pub fn tensor<'a, M: Memory + ?Sized>(&self, memory: &'a M) -> Result<Tensor<'a, M>> {
        let view = View::new(memory).slice(self.device_bytes())?;
        Tensor::strided(view, self.dtype, &self.device_shape(), &self.strides())
    }

    pub fn tensor_mut<'a, M: Memory + ?Sized>(
        &self,
        memory: &'a mut M,
    ) -> Result<TensorMut<'a, M>> {
        let view = ViewMut::new(memory).slice(self.device_bytes())?;
        TensorMut::strided(view, self.dtype, &self.device_shape(), &self.strides())
    }

    /// How many elements a byte of the buffer lies after the tensor's first.
    pub fn element_at(&self, byte: usize) -> i64 {
        (byte as i64 - self.first_byte as i64).div_euclid(self.dtype.size() as i64)
    }

    /// A buffer of poison, with the tensor's first rows at these indices.
    pub fn holding(
        self,
        tensor: &HostTensor,
        rows: impl Iterator<Item = [usize; 3]>,
        staging: &BTreeSet<Staging>,
    ) -> Result<(Self, Image)> {
        let mut image = Image::new([&self], POISON, staging)?;
        image.store(&self, rows, tensor);
        Ok((self, image))
    }

    fn device_shape(&self) -> [usize; 4] {
        let [outer, a, b, c] = self.shape;
        [self.skipped + outer, a, b, c]
    }

    fn device_bytes(&self) -> Range<usize> {
        self.bytes().start..self.bytes().end.saturating_add(self.skipped_bytes())
    }

    fn skipped_bytes(&self) -> usize {
        self.skipped.saturating_mul(self.outer_stride())
    }

    pub fn strides(&self) -> [usize; 4] {
        self.byte_strides.map(|bytes| bytes / self.dtype.size())
    }

    fn bytes(&self) -> Range<usize> {
        if self.shape.contains(&0) {
            return 0..0;
        }
        let reach = |axis: usize| (self.shape[axis] - 1).saturating_mul(self.byte_strides[axis]);
        let end =
            (0..4).map(reach).fold(self.first_byte + self.dtype.size(), usize::saturating_add);
        self.first_byte..end
    }

    fn row(&self, index: [usize; 3]) -> Range<usize> {
        if self.shape.contains(&0) {
            return 0..0;
        }
        let offset: usize = index.iter().zip(self.byte_strides).map(|(i, stride)| i * stride).sum();
        let start = self.first_byte + offset;
        start..start + self.shape[3] * self.dtype.size()
    }
}

/// Only blocks are held as u8, and they start with an f16.
fn alignment(dtype: DType) -> usize {
    if dtype == DType::U8 { 2 } else { dtype.size() }
}

/// The bytes of one buffer.
#[derive(Clone)]
pub(crate) struct Image {
    /// The bytes on the device before these.
    skipped: usize,
    bytes: Vec<u8>,
}

impl Image {
    /// A buffer that holds the places and a guard, with `fill` in every byte.
    pub fn new<'a>(
        places: impl IntoIterator<Item = &'a Place>,
        fill: u8,
        staging: &BTreeSet<Staging>,
    ) -> Result<Self> {
        let (mut end, mut skipped) = (0, 0);
        for place in places {
            (end, skipped) = (end.max(place.bytes().end), skipped.max(place.skipped_bytes()));
        }
        let (bytes, mut image) = (end.saturating_add(GUARD_BYTES), Vec::new());
        ensure!(
            staging.is_empty() || bytes <= MAX_STAGED_BYTES,
            "staging needs a buffer of {bytes} bytes, but the limit is {MAX_STAGED_BYTES}"
        );
        image.try_reserve_exact(bytes).map_err(|_| DeviceError::OutOfMemory { bytes })?;
        image.resize(bytes, fill);
        Ok(Self { skipped, bytes: image })
    }

    pub fn row(&self, place: &Place, index: [usize; 3]) -> &[u8] {
        &self.bytes[place.row(index)]
    }

    pub fn row_mut(&mut self, place: &Place, index: [usize; 3]) -> &mut [u8] {
        &mut self.bytes[place.row(index)]
    }

    /// Copies a tensor's first rows to these indices.
    pub fn store(
        &mut self,
        place: &Place,
        rows: impl Iterator<Item = [usize; 3]>,
        tensor: &HostTensor,
    ) {
        for (row, index) in rows.enumerate() {
            let target = self.row_mut(place, index);
            target.copy_from_slice(&tensor.bytes()[row * target.len()..][..target.len()]);
        }
    }

    pub fn upload<D: Device>(&self, device: &D) -> Result<D::Buffer> {
        let mut buffer = device.alloc(self.on_device().end)?;
        device.write(ViewMut::new(&mut *buffer).slice(self.on_device())?, &self.bytes)?;
        Ok(buffer)
    }

    fn on_device(&self) -> Range<usize> {
        self.skipped..self.skipped.saturating_add(self.bytes.len())
    }

    pub fn download<D: Device>(&mut self, device: &D, buffer: &D::Buffer) -> Result<()> {
        Ok(device.read(View::new(&**buffer).slice(self.on_device())?, &mut self.bytes)?)
    }

    pub fn first_difference(&self, other: &Self) -> Option<usize> {
        let position = || self.bytes.iter().zip(&other.bytes).position(|(a, b)| a != b);
        if self.bytes == other.bytes { None } else { position() }
    }
}
