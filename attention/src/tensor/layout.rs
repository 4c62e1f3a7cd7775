//! Shapes and strides, and the arithmetic that keeps them inside their memory.

use std::ops::Range;

use crate::{Result, error::ensure};

const MAX_RANK: usize = 6;

/// Where a tensor's elements lie. Everything is counted in elements, and nothing overflows.
#[derive(Debug, Clone, Copy)]
pub(super) struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    offset: usize,
}

impl Layout {
    pub fn contiguous(shape: &[usize]) -> Result<Self> {
        check_rank(shape)?;
        let mut strides = [1usize; MAX_RANK];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Self::strided(shape, &strides[..shape.len()])
    }

    pub fn strided(shape: &[usize], strides: &[usize]) -> Result<Self> {
        check_rank(shape)?;
        let rank = shape.len();
        ensure!(strides.len() == rank, "strides {strides:?} do not match shape {shape:?}");
        let mut layout = Self { rank, shape: [1; MAX_RANK], strides: [0; MAX_RANK], offset: 0 };
        layout.shape[..rank].copy_from_slice(shape);
        layout.strides[..rank].copy_from_slice(strides);
        // Eight bytes an element leaves room to turn any extent into bytes.
        ensure!(layout.extent() <= usize::MAX / 8, "shape {shape:?} is too large to address");
        Ok(layout)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// From the first element to just past the last.
    pub fn elements(&self) -> Range<usize> {
        match self.extent() {
            0 => 0..0,
            extent => self.offset..self.offset + extent,
        }
    }

    fn extent(&self) -> usize {
        if self.shape().contains(&0) {
            return 0;
        }
        let reaches = self.axes().map(|(size, stride)| (size - 1).saturating_mul(stride));
        reaches.fold(1, usize::saturating_add)
    }

    fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.shape.into_iter().zip(self.strides).take(self.rank)
    }

    /// Whether no two indices name one element: each axis must step over all finer ones.
    pub fn is_disjoint(&self) -> bool {
        let mut axes: [_; MAX_RANK] = std::array::from_fn(|i| (self.strides[i], self.shape[i]));
        axes.sort_unstable();
        let mut extent = 1;
        self.extent() == 0
            || axes.into_iter().filter(|&(_, size)| size > 1).all(|(stride, size)| {
                let clears = stride >= extent;
                extent += (size - 1) * stride;
                clears
            })
    }

    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.check_axis(axis)?;
        let size = self.shape[axis];
        ensure!(
            range.start <= range.end && range.end <= size,
            "the range {range:?} lies outside axis {axis}, whose size is {size}"
        );
        self.shape[axis] = range.len();
        if self.extent() > 0 {
            self.offset += range.start * self.strides[axis];
        }
        Ok(self)
    }

    pub fn select(self, axis: usize, index: usize) -> Result<Self> {
        let mut layout = self.narrow(axis, index..index.saturating_add(1))?;
        ensure!(layout.shape[axis] == 1, "index {index} lies outside axis {axis}");
        layout.shape[axis..].rotate_left(1);
        layout.strides[axis..].rotate_left(1);
        layout.rank -= 1;
        Ok(layout)
    }

    pub fn transpose(mut self, a: usize, b: usize) -> Result<Self> {
        self.check_axis(a.max(b))?;
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        Ok(self)
    }

    fn check_axis(&self, axis: usize) -> Result<()> {
        ensure!(axis < self.rank, "axis is {axis}, but the shape is {:?}", self.shape());
        Ok(())
    }
}

fn check_rank(shape: &[usize]) -> Result<()> {
    let rank = shape.len();
    ensure!(rank <= MAX_RANK, "a shape has {rank} axes, but at most {MAX_RANK} are allowed");
    Ok(())
}
