//! Typed, strided views of memory that the caller owns.

mod layout;
mod operand;
mod owned;
mod pages;

use std::ops::Range;

use half::{bf16, f16};
use heedful_hal::{Memory, View, ViewMut};
use layout::Layout;
pub(crate) use operand::{Axis, Form};
pub use owned::DeviceTensor;
pub(crate) use owned::alloc;

use crate::{DType, Result, error::ensure};

/// A tensor that is only read. `M` is the device's memory, which is `[u8]` on the CPU.
pub type Tensor<'a, M = [u8]> = Strided<View<'a, M>>;

/// A tensor that is written. `M` is the device's memory, which is `[u8]` on the CPU.
pub type TensorMut<'a, M = [u8]> = Strided<ViewMut<'a, M>>;

/// A view with a type, a shape and strides: see [`Tensor`] and [`TensorMut`].
///
/// Every element lies inside the view. Strides count elements. Kernels need the last axis to be
/// contiguous, and take any strides on the others, so a slice of a fused QKV tensor or a
/// transposed `[batch, heads, tokens, dim]` tensor needs no copy.
///
/// ```
/// use heedful::Tensor;
///
/// // 5 tokens, each with 8 heads of Q, then 2 of K, then 2 of V.
/// let qkv = Tensor::from_slice(&[0f32; 5 * 12 * 64], &[5, 12, 64])?;
/// let k = qkv.narrow(1, 8..10)?;
/// assert_eq!((k.shape(), k.strides()), (&[5, 2, 64][..], &[768, 64, 1][..]));
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Strided<V> {
    view: V,
    dtype: DType,
    layout: Layout,
}

/// A Rust type that host tensors can be made of.
pub trait Element: bytemuck::Pod {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32 => F32, f16 => F16, bf16 => BF16, i8 => I8, u8 => U8, i32 => I32);

impl<V> Strided<V> {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Elements along each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// Elements from one index to the next along each axis.
    pub fn strides(&self) -> &[usize] {
        self.layout.strides()
    }

    /// Keeps only `range` along `axis`.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        Ok(Self { layout: self.layout.narrow(axis, range)?, ..self })
    }

    /// Keeps only `index` along `axis`, and drops the axis.
    pub fn select(self, axis: usize, index: usize) -> Result<Self> {
        Ok(Self { layout: self.layout.select(axis, index)?, ..self })
    }

    /// Swaps two axes.
    pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
        Ok(Self { layout: self.layout.transpose(a, b)?, ..self })
    }

    fn within(view: V, bytes: Range<usize>, dtype: DType, layout: Layout) -> Result<Self> {
        let (needed, held) = (layout.elements().end * dtype.size(), bytes.len());
        let (shape, strides) = (layout.shape(), layout.strides());
        ensure!(
            needed <= held,
            "a {dtype} tensor of shape {shape:?} and strides {strides:?} needs {needed} bytes, \
             but its memory has {held}"
        );
        ensure!(
            bytes.start.is_multiple_of(dtype.size()),
            "a {dtype} tensor starts at byte {}, but must start at a multiple of {}",
            bytes.start,
            dtype.size()
        );
        Ok(Self { view, dtype, layout })
    }
}

impl<'a, M: Memory + ?Sized> Tensor<'a, M> {
    /// A contiguous tensor at the start of `view`.
    pub fn new(view: View<'a, M>, dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::within(view, view.byte_range(), dtype, Layout::contiguous(shape)?)
    }

    /// A tensor whose first element is at the start of `view`.
    #[expect(clippy::self_named_constructors, reason = "callers name the type by its alias")]
    pub fn strided(
        view: View<'a, M>,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Self::within(view, view.byte_range(), dtype, Layout::strided(shape, strides)?)
    }
}

impl<'a, M: Memory + ?Sized> TensorMut<'a, M> {
    /// A contiguous tensor at the start of `view`.
    pub fn new(view: ViewMut<'a, M>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = view.as_view().byte_range();
        Self::within(view, bytes, dtype, Layout::contiguous(shape)?)
    }

    /// A tensor whose first element is at the start of `view`.
    #[expect(clippy::self_named_constructors, reason = "callers name the type by its alias")]
    pub fn strided(
        view: ViewMut<'a, M>,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let bytes = view.as_view().byte_range();
        Self::within(view, bytes, dtype, Layout::strided(shape, strides)?)
    }

    /// The same tensor for a shorter time, so that this one can be used again.
    pub fn reborrow(&mut self) -> TensorMut<'_, M> {
        Strided { view: self.view.reborrow(), dtype: self.dtype, layout: self.layout }
    }

    /// The same tensor, read-only for the rest of its borrow.
    pub(crate) fn into_tensor(self) -> Result<Tensor<'a, M>> {
        let (memory, bytes) = self.view.into_parts();
        Ok(Strided {
            view: View::new(&*memory).slice(bytes)?,
            dtype: self.dtype,
            layout: self.layout,
        })
    }

    /// The same tensor, read-only.
    pub fn as_tensor(&self) -> Tensor<'_, M> {
        Strided { view: self.view.as_view(), dtype: self.dtype, layout: self.layout }
    }
}

impl<'a> Tensor<'a> {
    /// A contiguous host tensor that has exactly the elements of `data`.
    pub fn from_slice<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        check_count(data.len(), shape)?;
        Self::new(View::new(bytemuck::cast_slice(data)), T::DTYPE, shape)
    }

    /// The bytes from the first element to the last.
    pub(crate) fn bytes(&self) -> &'a [u8] {
        let (elements, size) = (self.layout.elements(), self.dtype.size());
        &self.view.bytes()[elements.start * size..elements.end * size]
    }
}

impl<'a> TensorMut<'a> {
    /// A contiguous host tensor that has exactly the elements of `data`.
    pub fn from_slice<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        check_count(data.len(), shape)?;
        Self::new(ViewMut::new(bytemuck::cast_slice_mut(data)), T::DTYPE, shape)
    }
}

fn check_count(given: usize, shape: &[usize]) -> Result<()> {
    let count = Layout::contiguous(shape)?.elements().end;
    ensure!(given == count, "shape {shape:?} has {count} elements, but the data has {given}");
    Ok(())
}
