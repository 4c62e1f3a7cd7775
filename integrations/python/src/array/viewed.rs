//! A quick look at a tensor of up to four axes, which allocates nothing and takes no ownership.

use std::{marker::PhantomData, ops::Range, slice};

use dlpark::{
    ffi::{DLDeviceType, DLTensor},
    python::consumer::exchange::ExchangeApi,
};
use heedful::{
    DType, Tensor, TensorMut,
    hal::{View, ViewMut},
};
use pyo3::prelude::*;

/// `[batch, heads, tokens, dim]` on the host, with its axes in Heedful's order.
pub struct Viewed<'a> {
    pub dtype: DType,
    pub rank: usize,
    /// `[batch, tokens, heads, dim]`, where an axis that it lacks has size 1.
    pub shape: [usize; 4],
    strides: [usize; 4],
    origin: *mut u8,
    bytes: usize,
    /// The tensor keeps its memory alive.
    tensor: PhantomData<&'a [u8]>,
}

impl<'a> Viewed<'a> {
    /// `None` for a tensor that is empty, or that kernels cannot use as it lies.
    pub fn of(api: &ExchangeApi, tensor: &'a Bound<'_, PyAny>) -> Option<Self> {
        api.with_tensor_view_no_sync(tensor.as_borrowed(), |view, _| Self::new(view)).ok()?
    }

    fn new(view: &DLTensor) -> Option<Self> {
        // SAFETY: the producer keeps both arrays alive while its view is lent.
        let (shape, strides) = unsafe { (view.shape().ok()?, view.strides().ok()??) };
        let in_order = |axes: &[i64]| {
            let mut padded = [1; 4];
            padded[4usize.checked_sub(axes.len())?..].copy_from_slice(axes);
            let [batch, heads, tokens, dim] = padded;
            let axes = [batch, tokens, heads, dim];
            axes.iter().all(|&axis| axis >= 0).then(|| axes.map(|axis| axis as usize))
        };
        let (rank, shape, strides) = (shape.len(), in_order(shape)?, in_order(strides)?);
        let dtype = super::known_dtype(view.dtype)?;
        let elements = shape.iter().zip(strides).try_fold(1usize, |sum, (size, stride)| {
            sum.checked_add(size.checked_sub(1)?.checked_mul(stride)?)
        })?;
        let origin = view.data.cast::<u8>().wrapping_add(view.byte_offset as usize);
        let bytes = elements.checked_mul(dtype.size())?;
        let is_usable = view.device.device_type == DLDeviceType::CPU
            && !view.data.is_null()
            && origin.addr().is_multiple_of(dtype.size())
            && strides[3] == 1;
        is_usable.then_some(Self {
            dtype,
            rank,
            shape,
            strides,
            origin,
            bytes,
            tensor: PhantomData,
        })
    }

    pub fn tensor(&self) -> Option<Tensor<'_>> {
        // SAFETY: DLPack promises that all elements lie in one allocation. As with any array
        // library, other threads must not write to it meanwhile.
        let bytes = unsafe { slice::from_raw_parts(self.origin, self.bytes) };
        Tensor::strided(View::new(bytes), self.dtype, &self.shape, &self.strides).ok()
    }

    /// `None` if it shares memory with one of the `others`.
    ///
    /// # Safety
    ///
    /// They must be all the other arrays whose tensors are in use at the same time.
    pub unsafe fn tensor_mut(
        &mut self,
        mut others: impl Iterator<Item = &'a Self>,
    ) -> Option<TensorMut<'_>> {
        let own = self.addresses();
        let is_apart = |other: Range<usize>| other.end <= own.start || own.end <= other.start;
        others.all(|other| is_apart(other.addresses())).then_some(())?;
        // SAFETY: as in `tensor`, and no other slice that is in use overlaps this one.
        let bytes = unsafe { slice::from_raw_parts_mut(self.origin, self.bytes) };
        TensorMut::strided(ViewMut::new(bytes), self.dtype, &self.shape, &self.strides).ok()
    }

    fn addresses(&self) -> Range<usize> {
        self.origin.addr()..self.origin.addr() + self.bytes
    }
}
