//! Finding a row of a strided tensor, as kernels see it after a launch.

use heedful_hal::{View, cpu::SharedOutput};

use crate::{DType, Operand};

/// An operand's strides and the length of its rows, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub struct RowLayout {
    pub row_bytes: usize,
    pub byte_strides: [usize; 3],
}

impl RowLayout {
    pub fn of<V>(operand: &Operand<V>, dtype: DType) -> Self {
        Self {
            row_bytes: operand.shape[3] * dtype.size(),
            // Strides are unbounded, and unused, in a tensor with no elements.
            byte_strides: operand.strides.map(|stride| stride.saturating_mul(dtype.size())),
        }
    }

    /// The layout of an operand that may be absent.
    pub fn of_optional<V>(operand: &Option<Operand<V>>, dtype: DType) -> Self {
        operand.as_ref().map(|operand| Self::of(operand, dtype)).unwrap_or_default()
    }

    /// Whether all heads have the same row.
    pub fn is_shared_by_heads(&self) -> bool {
        self.byte_strides[2] == 0
    }

    #[inline(always)]
    pub fn offset(&self, [outer, token, head]: [usize; 3]) -> usize {
        outer * self.byte_strides[0] + token * self.byte_strides[1] + head * self.byte_strides[2]
    }
}

/// The rows of an input.
#[derive(Clone, Copy, Default)]
pub struct Rows<'a> {
    pub bytes: &'a [u8],
    pub layout: RowLayout,
}

impl<'a> Rows<'a> {
    pub fn of(operand: Operand<View<'a>>, dtype: DType) -> Self {
        Self { bytes: operand.view.bytes(), layout: RowLayout::of(&operand, dtype) }
    }

    #[inline(always)]
    pub fn row(&self, index: [usize; 3]) -> &'a [u8] {
        &self.bytes[self.layout.offset(index)..][..self.layout.row_bytes]
    }
}

/// The rows of an output that all blocks of a launch share.
pub struct RowsMut {
    bytes: *mut [u8],
    pub layout: RowLayout,
}

impl RowsMut {
    /// # Safety
    ///
    /// The result must not outlive the block, nor be asked for a row that another block touches.
    pub unsafe fn new(output: &SharedOutput, layout: RowLayout) -> Self {
        Self { bytes: output.as_ptr(), layout }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Where a row starts, for prefetching.
    #[inline(always)]
    pub fn address(&self, index: [usize; 3]) -> usize {
        self.bytes.addr() + self.layout.offset(index)
    }

    #[inline(always)]
    pub fn row(&mut self, index: [usize; 3]) -> &mut [u8] {
        let (offset, len) = (self.layout.offset(index), self.layout.row_bytes);
        assert!(offset <= self.bytes.len() && len <= self.bytes.len() - offset);
        // SAFETY: the row lies in the output, `new`'s contract keeps other blocks out of it, and
        // the borrow of `self` keeps this block to one row at a time.
        unsafe { std::slice::from_raw_parts_mut(self.bytes.cast::<u8>().add(offset), len) }
    }
}

/// The `index`th f32 of `bytes`, which need not be aligned.
#[inline(always)]
pub fn f32_at(bytes: &[u8], index: usize) -> f32 {
    f32::from_le_bytes(bytes.as_chunks().0[index])
}
