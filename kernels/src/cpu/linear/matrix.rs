//! Moving a rectangle of a strided tensor to and from rows of f32 vectors.
//!
//! Every layout and type is met here, so the kernels have one form. A tensor that lies the other way
//! round, such as a value-major state or a channel-major input, is transposed on its way.

use std::{marker::PhantomData, slice};

use heedful_hal::{View, cpu::SharedOutput};

use crate::{
    DType, Operand,
    cpu::{
        element::{narrow, widen},
        lookahead::LINE_BYTES,
        simd::{Simd, VectorBytes, lanes, prefetch},
    },
};

/// A tensor's type, and its strides in bytes.
#[derive(Clone, Copy)]
pub struct Layout {
    dtype: DType,
    strides: [usize; 4],
}

impl Layout {
    pub fn of<V>(operand: &Operand<V>, dtype: DType) -> Self {
        let [a, b, c] = operand.strides;
        // Strides are unbounded, and unused, in a tensor with no elements.
        Self { dtype, strides: [a, b, c, 1].map(|stride| stride.saturating_mul(dtype.size())) }
    }
}

/// A rectangle of a tensor.
#[derive(Clone, Copy)]
pub struct Part {
    /// The index of its first element.
    pub origin: [usize; 4],
    /// The axes that its rows and its columns are counted along.
    pub axes: [usize; 2],
    /// How many rows and columns it has.
    pub shape: [usize; 2],
}

/// A tensor that no block writes.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    bytes: &'a [u8],
    layout: Layout,
}

impl<'a> Input<'a> {
    pub fn of(operand: Operand<View<'a>>, dtype: DType) -> Self {
        Self { bytes: operand.view.bytes(), layout: Layout::of(&operand, dtype) }
    }

    #[inline]
    pub fn part(&self, part: Part) -> Matrix<'a> {
        Matrix::new(std::ptr::from_ref(self.bytes).cast_mut(), self.layout, part)
    }
}

/// A tensor that all blocks of a launch share.
pub struct Output {
    bytes: *mut [u8],
    layout: Layout,
}

impl Output {
    /// # Safety
    ///
    /// The result must not outlive the block. It must not read an element that another block writes,
    /// nor write one that another block touches.
    pub unsafe fn new(output: &SharedOutput, layout: Layout) -> Self {
        Self { bytes: output.as_ptr(), layout }
    }

    #[inline]
    pub fn part(&self, part: Part) -> Matrix<'_> {
        Matrix::new(self.bytes, self.layout, part)
    }

    /// Rounds rows of vectors that lie `pitch` apart in `from`, and stores them in `part`.
    #[inline(always)]
    pub fn write<S: Simd>(&mut self, simd: S, part: Part, from: &[S::Vector], pitch: usize) {
        // SAFETY: `new`'s contract lets this block write the part, and `&mut self` keeps it from
        // reading meanwhile.
        unsafe { self.part(part).write(simd, from, pitch) }
    }
}

/// Elements that lie inside their tensor, and that nothing else writes for `'a`.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    first: *mut u8,
    dtype: DType,
    shape: [usize; 2],
    /// In bytes.
    strides: [usize; 2],
    borrow: PhantomData<&'a [u8]>,
}

impl Matrix<'_> {
    #[inline]
    fn new(bytes: *mut [u8], Layout { dtype, strides }: Layout, part: Part) -> Self {
        let (mut shape, mut first) = ([0; 2], bytes.cast::<u8>());
        let along = part.axes.map(|axis| strides[axis]);
        if !part.shape.contains(&0) {
            shape = part.shape;
            let start: usize = part.origin.iter().zip(strides).map(|(i, stride)| i * stride).sum();
            let last = start + (shape[0] - 1) * along[0] + (shape[1] - 1) * along[1];
            assert!(last + dtype.size() <= bytes.len(), "a part lies outside its tensor");
            first = first.wrapping_add(start);
        }
        Self { first, dtype, shape, strides: along, borrow: PhantomData }
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> *mut u8 {
        self.first.wrapping_add(row * self.strides[0] + column * self.strides[1])
    }

    #[inline(always)]
    fn has_contiguous_rows(&self) -> bool {
        self.strides[1] == self.dtype.size()
    }

    /// The rows and columns that can be transposed in registers, in tiles of the given shape.
    #[inline(always)]
    fn transposable(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        let size = size_of::<f32>();
        match self.dtype == DType::F32 && self.strides[0] == size {
            true => [self.shape[0] / rows * rows, self.shape[1] / columns * columns],
            false => [0; 2],
        }
    }

    /// Starts to fetch the `index`th of `shares` equal shares of the elements.
    #[inline]
    pub fn prefetch(&self, index: usize, shares: usize) {
        let inner = usize::from(self.has_contiguous_rows());
        if self.strides[inner] != self.dtype.size() {
            return;
        }
        let (runs, run_bytes) = (self.shape[1 - inner], self.shape[inner] * self.dtype.size());
        for run in runs * index / shares..runs * (index + 1) / shares {
            let start = self.first.addr() + run * self.strides[1 - inner];
            (start & !(LINE_BYTES - 1)..start + run_bytes).step_by(LINE_BYTES).for_each(prefetch);
        }
    }

    /// Widens the rows into `to`, `pitch` vectors apart. A row's last vector ends in zeros.
    pub fn read<S: Simd>(&self, simd: S, to: &mut [S::Vector], pitch: usize) {
        let [rows, columns] = self.shape;
        simd.enter(
            #[inline(always)]
            || {
                if self.has_contiguous_rows() {
                    for row in 0..rows {
                        let bytes = columns * self.dtype.size();
                        // SAFETY: these bytes are one row's elements.
                        let stored = unsafe { slice::from_raw_parts(self.at(row, 0), bytes) };
                        widen(simd, self.dtype, stored, &mut to[row * pitch..]);
                    }
                    return;
                }
                let tiled = self.transposable([4, S::LANES]);
                for (index, column) in (0..columns).step_by(S::LANES).enumerate() {
                    let tiled_rows = if column < tiled[1] { tiled[0] } else { 0 };
                    for row in (0..tiled_rows).step_by(4) {
                        // SAFETY: the tile is whole, and its columns are contiguous f32.
                        let tile = unsafe {
                            transposed(simd, self.at(row, column).cast(), self.strides[1] / 4)
                        };
                        (0..4).for_each(|i| to[(row + i) * pitch + index] = tile[i]);
                    }
                    for row in tiled_rows..rows {
                        let mut stored: VectorBytes = [0; _];
                        self.copy_lanes::<S>(row, column, |element, lane, size| {
                            // SAFETY: the element is the matrix's, and its place is in `stored`.
                            unsafe { element.copy_to(stored[lane..][..size].as_mut_ptr(), size) }
                        });
                        let stored = &stored[..S::LANES * self.dtype.size()];
                        widen(simd, self.dtype, stored, &mut to[row * pitch + index..]);
                    }
                }
            },
        );
    }

    /// # Safety
    ///
    /// The elements may be written, and nothing else reads them meanwhile.
    unsafe fn write<S: Simd>(&self, simd: S, from: &[S::Vector], pitch: usize) {
        let [rows, columns] = self.shape;
        simd.enter(
            #[inline(always)]
            || {
                if self.has_contiguous_rows() {
                    for row in 0..rows {
                        let bytes = columns * self.dtype.size();
                        // SAFETY: these bytes are one row's elements, which the caller lends.
                        let stored = unsafe { slice::from_raw_parts_mut(self.at(row, 0), bytes) };
                        narrow(simd, &from[row * pitch..], self.dtype, stored);
                    }
                    return;
                }
                let (tiled, stride) = (self.transposable([S::LANES; 2]), pitch * S::LANES);
                for column in (0..tiled[1]).step_by(4) {
                    for row in (0..tiled[0]).step_by(S::LANES) {
                        let tile = &lanes(from)[row * stride + column..];
                        let tile = tile[..(S::LANES - 1) * stride + 4].as_ptr();
                        // SAFETY: the slice holds the tile, and each vector's place is a run of
                        // contiguous elements of the matrix.
                        unsafe {
                            for (i, run) in transposed(simd, tile, stride).into_iter().enumerate() {
                                self.at(row, column + i).cast::<S::Vector>().write_unaligned(run);
                            }
                        }
                    }
                }
                for (index, column) in (0..columns).step_by(S::LANES).enumerate() {
                    for row in if column < tiled[1] { tiled[0] } else { 0 }..rows {
                        let mut stored: VectorBytes = [0; _];
                        let whole = &mut stored[..S::LANES * self.dtype.size()];
                        narrow(simd, &from[row * pitch + index..], self.dtype, whole);
                        self.copy_lanes::<S>(row, column, |element, lane, size| {
                            // SAFETY: the element is the matrix's, and its place is in `stored`.
                            unsafe { element.copy_from(stored[lane..][..size].as_ptr(), size) }
                        });
                    }
                }
            },
        );
    }

    /// Calls `copy(address, byte in the vector, size)` for each element of a vector of a row. The
    /// size is a constant in each call, so that a copy is one move.
    #[inline(always)]
    fn copy_lanes<S: Simd>(
        &self,
        row: usize,
        column: usize,
        mut copy: impl FnMut(*mut u8, usize, usize),
    ) {
        let lanes = 0..S::LANES.min(self.shape[1] - column);
        match self.dtype.size() {
            4 => lanes.for_each(|lane| copy(self.at(row, column + lane), 4 * lane, 4)),
            _ => lanes.for_each(|lane| copy(self.at(row, column + lane), 2 * lane, 2)),
        }
    }
}

/// The four columns of `LANES` rows that are `stride` elements apart.
///
/// # Safety
///
/// Four f32 values must be readable at the start of each row.
#[inline(always)]
unsafe fn transposed<S: Simd>(simd: S, from: *const f32, stride: usize) -> [S::Vector; 4] {
    let mut quads = [simd.zero(); 4];
    for (row, quads) in quads.iter_mut().enumerate() {
        // SAFETY: these are the rows `row`, `row + 4` and so on.
        *quads = unsafe { simd.load_quads(from.add(row * stride), 4 * stride) };
    }
    simd.transpose_quads(quads)
}
