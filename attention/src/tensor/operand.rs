//! Checks a tensor against the role that it is given, and puts it in the form that kernels take.

use std::{fmt, ops::Range};

use heedful_hal::{Memory, View, ViewMut};
use heedful_kernels::Operand;

use super::{Strided, Tensor, TensorMut};
use crate::{DType, Error, Result, error::ensure};

/// What one axis of an operand must be. The text names the axis, or the field that fixes it.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Axis {
    Any(&'static str),
    Exactly(&'static str, usize),
    AtLeast(&'static str, usize),
    AtMost(&'static str, usize),
    /// The given size, or 1.
    Broadcast(&'static str, usize),
}

/// What an operand must be. It has three or four axes, and the first is 1 if it is left out.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Form {
    name: &'static str,
    dtype: DType,
    outer: [Axis; 3],
    /// `None` for one number a head, which kernels see as an axis of size 1.
    inner: Option<Axis>,
}

impl Form {
    pub fn rows(name: &'static str, dtype: DType, outer: [Axis; 3], inner: Axis) -> Self {
        Self { name, dtype, outer, inner: Some(inner) }
    }

    pub fn numbers(name: &'static str, dtype: DType, outer: [Axis; 3]) -> Self {
        Self { name, dtype, outer, inner: None }
    }

    fn axes(&self) -> impl Iterator<Item = Axis> {
        self.outer.into_iter().chain(self.inner)
    }

    fn wrong_shape(&self, shape: &[usize]) -> Error {
        let skipped = usize::from(shape.len() < self.axes().count() && self.outer[0].admits(1));
        let axes: Vec<_> = self.axes().skip(skipped).map(|axis| axis.to_string()).collect();
        let (name, axes) = (self.name, axes.join(", "));
        Error::Invalid(format!("{name} has shape {shape:?}, but must be [{axes}]"))
    }
}

impl Axis {
    fn admits(self, size: usize) -> bool {
        match self {
            Self::Any(_) => true,
            Self::Exactly(_, wanted) => size == wanted,
            Self::AtLeast(_, wanted) => size >= wanted,
            Self::AtMost(_, wanted) => size <= wanted,
            Self::Broadcast(_, wanted) => size == wanted || size == 1,
        }
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any(name) => write!(f, "{name}"),
            Self::Exactly(name, size) => write!(f, "{name} = {size}"),
            Self::AtLeast(name, size) => write!(f, "{name} >= {size}"),
            Self::AtMost(name, size) => write!(f, "{name} <= {size}"),
            Self::Broadcast(name, size) => write!(f, "{name} = {size} or 1"),
        }
    }
}

impl<V> Strided<V> {
    /// The operand's shape and strides, with the bytes that it spans in place of its view.
    fn checked(&self, form: &Form) -> Result<Operand<Range<usize>>> {
        let (name, dtype, wanted) = (form.name, self.dtype, form.dtype);
        ensure!(dtype == wanted, "{name} is {dtype}, but must be {wanted}");

        let rank = self.shape().len();
        let Some(first @ 0..=1) = form.axes().count().checked_sub(rank) else {
            return Err(form.wrong_shape(self.shape()));
        };
        let (mut shape, mut strides) = ([1; 4], [0; 4]);
        for (axis, (&size, &stride)) in (first..).zip(self.shape().iter().zip(self.strides())) {
            (shape[axis], strides[axis]) = (size, if size > 1 { stride } else { 0 });
        }
        if !form.axes().zip(shape).all(|(axis, size)| axis.admits(size)) {
            return Err(form.wrong_shape(self.shape()));
        }

        let elements = self.layout.elements();
        let [outer @ .., inner] = strides;
        ensure!(
            inner == 1 || shape[3] == 1 || elements.is_empty(),
            "{name}'s last axis has stride {inner}, but must have stride 1"
        );
        let view = elements.start * dtype.size()..elements.end * dtype.size();
        Ok(Operand { view, shape, strides: outer })
    }
}

impl<'a, M: Memory + ?Sized> Tensor<'a, M> {
    pub(crate) fn operand(&self, form: Form) -> Result<Operand<View<'a, M>>> {
        let Operand { view: bytes, shape, strides } = self.checked(&form)?;
        Ok(Operand { view: self.view.slice(bytes)?, shape, strides })
    }

    /// A tensor with one axis, of any stride, as the third of an operand.
    pub(crate) fn vector(
        &self,
        name: &str,
        wanted: DType,
        axis: Axis,
    ) -> Result<Operand<View<'a, M>>> {
        let (dtype, shape, elements) = (self.dtype, self.shape(), self.layout.elements());
        ensure!(dtype == wanted, "{name} is {dtype}, but must be {wanted}");
        let fits = matches!(*shape, [size] if axis.admits(size));
        ensure!(fits, "{name} has shape {shape:?}, but must be [{axis}]");
        let view = self.view.slice(elements.start * dtype.size()..elements.end * dtype.size())?;
        let stride = if shape[0] > 1 { self.strides()[0] } else { 0 };
        Ok(Operand { view, shape: [1, 1, shape[0], 1], strides: [0, 0, stride] })
    }

    /// The view of a tensor with one f32 for each query head.
    pub(crate) fn per_head(&self, name: &str, q_heads: usize) -> Result<View<'a, M>> {
        let vector = self.vector(name, DType::F32, Axis::Exactly("q_heads", q_heads))?;
        let stride = vector.strides[2];
        ensure!(stride == 1 || q_heads == 1, "{name} has stride {stride}, but must have stride 1");
        Ok(vector.view)
    }
}

impl<'a, M: Memory + ?Sized> TensorMut<'a, M> {
    pub(crate) fn operand(self, form: Form) -> Result<Operand<ViewMut<'a, M>>> {
        let Operand { view: bytes, shape, strides } = self.checked(&form)?;
        ensure!(
            self.layout.is_disjoint(),
            "{} has shape {:?} and strides {:?}, but an output's elements must not overlap",
            form.name,
            self.shape(),
            self.strides()
        );
        Ok(Operand { view: self.view.slice(bytes)?, shape, strides })
    }
}
