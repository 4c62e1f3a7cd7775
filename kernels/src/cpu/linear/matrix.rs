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
        lookahead::{Lookahead, Queue},
        simd::{Simd, VectorBytes, lanes},
    },
};

/// Rows of a panel that are moved or passed over between two steps of a [`Lookahead`].
pub const ROWS_TO_A_STEP: usize = 4;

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

impl Part {
    /// The same elements, with rows as columns.
    pub fn transposed(self) -> Self {
        let ([a, b], [rows, columns]) = (self.axes, self.shape);
        Self { axes: [b, a], shape: [columns, rows], ..self }
    }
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
        unsafe { self.part(part).write(simd, from, pitch, || ()) }
    }

    /// A part whose rows are contiguous f32, to write a vector at a time.
    #[inline]
    pub fn rows_mut<S: Simd>(&self, part: Part) -> RowsMut<'_, S> {
        RowsMut(self.part(part).rows())
    }

    /// The reverse of [`Matrix::read_panel`].
    pub fn write_panel<S: Simd, const W: usize>(
        &mut self,
        simd: S,
        part: Part,
        panel: &[[S::Vector; W]],
        ahead: &mut Lookahead<'_>,
    ) {
        let matrix = self.part(part);
        if !matrix.has_rows_of::<[S::Vector; W]>() {
            // SAFETY: as for `write`.
            return unsafe { matrix.write(simd, panel.as_flattened(), W, each_tile::<W>(ahead)) };
        }
        simd.enter(
            #[inline(always)]
            || {
                for (group, rows) in panel[..matrix.shape[0]].chunks(ROWS_TO_A_STEP).enumerate() {
                    ahead.step();
                    for (row, &vectors) in (group * ROWS_TO_A_STEP..).zip(rows) {
                        // SAFETY: as for `write`, and the vectors are just the row's size.
                        unsafe {
                            matrix.at(row, 0).cast::<[S::Vector; W]>().write_unaligned(vectors)
                        }
                    }
                }
            },
        );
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

impl<'a> Matrix<'a> {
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

    /// Whether each row is f32, and has just the bytes of an `R`.
    #[inline(always)]
    fn has_rows_of<R>(&self) -> bool {
        self.dtype == DType::F32
            && self.has_contiguous_rows()
            && self.shape[1] * size_of::<f32>() == size_of::<R>()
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

    /// The whole vectors of its rows, which must be contiguous f32.
    #[inline]
    pub fn rows<S: Simd>(self) -> Rows<'a, S> {
        assert!(self.dtype == DType::F32 && self.has_contiguous_rows());
        let shape = [self.shape[0], self.shape[1] / S::LANES];
        Rows { first: self.first.cast(), shape, stride: self.strides[0], borrow: PhantomData }
    }

    /// Adds its runs to `queue`: at most as many as it has rows, or columns if those are the runs.
    #[inline]
    pub fn enqueue(&self, queue: &mut Queue<'_>) {
        let inner = usize::from(self.has_contiguous_rows());
        if self.strides[inner] == self.dtype.size() {
            let (runs, stride) = (0..self.shape[1 - inner], self.strides[1 - inner]);
            let starts = runs.map(|run| self.first.addr() + run * stride);
            queue.extend(starts, self.shape[inner] * self.dtype.size());
        }
    }

    /// Widens the rows into `to`, `pitch` vectors apart. A row's last vector ends in zeros.
    pub fn read<S: Simd>(&self, simd: S, to: &mut [S::Vector], pitch: usize) {
        self.read_by_tiles(simd, to, pitch, || ());
    }

    /// Like [`read`](Self::read), for a panel of a state, whose traffic is all that a decode does.
    pub fn read_panel<S: Simd, const W: usize>(
        &self,
        simd: S,
        panel: &mut [[S::Vector; W]],
        ahead: &mut Lookahead<'_>,
    ) {
        if !self.has_rows_of::<[S::Vector; W]>() {
            return self.read_by_tiles(simd, panel.as_flattened_mut(), W, each_tile::<W>(ahead));
        }
        simd.enter(
            #[inline(always)]
            || {
                for (group, rows) in panel[..self.shape[0]].chunks_mut(ROWS_TO_A_STEP).enumerate() {
                    ahead.step();
                    for (row, vectors) in (group * ROWS_TO_A_STEP..).zip(rows) {
                        // SAFETY: the vectors are just the row's size.
                        *vectors =
                            unsafe { self.at(row, 0).cast::<[S::Vector; W]>().read_unaligned() };
                    }
                }
            },
        );
    }

    fn read_by_tiles<S: Simd>(
        &self,
        simd: S,
        to: &mut [S::Vector],
        pitch: usize,
        mut at_tile: impl FnMut(),
    ) {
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
                        at_tile();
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
    unsafe fn write<S: Simd>(
        &self,
        simd: S,
        from: &[S::Vector],
        pitch: usize,
        mut at_tile: impl FnMut(),
    ) {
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
                        at_tile();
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

/// A [`Matrix`] as rows of vectors.
pub struct Rows<'a, S: Simd> {
    first: *mut S::Vector,
    shape: [usize; 2],
    /// In bytes.
    stride: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Rows that may be written. They may be the very ones that a [`Rows`] reads, as cells may.
pub struct RowsMut<'a, S: Simd>(Rows<'a, S>);

impl<S: Simd> Rows<'_, S> {
    /// How many rows there are, and vectors in each.
    #[inline(always)]
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The address of a vector, which `rows - 1` more must follow down its column.
    #[inline(always)]
    fn column(&self, row: usize, rows: usize, index: usize) -> *mut S::Vector {
        assert!(row <= self.shape[0] && rows <= self.shape[0] - row && index < self.shape[1]);
        self.first.wrapping_byte_add(row * self.stride).wrapping_add(index)
    }

    /// The `index`th vector of `N` rows from `row`.
    #[inline(always)]
    pub fn get<const N: usize>(&self, row: usize, index: usize) -> [S::Vector; N] {
        let first = self.column(row, N, index);
        // SAFETY: `column` has checked that they are the matrix's.
        std::array::from_fn(|i| unsafe { first.byte_add(i * self.stride).read_unaligned() })
    }

    /// Four columns, from a multiple of four, of `LANES` rows from `row`.
    #[inline(always)]
    pub fn transposed(&self, simd: S, row: usize, column: usize) -> [S::Vector; 4] {
        let vector = self.column(row, S::LANES, column / S::LANES).cast::<f32>();
        // SAFETY: `column` has checked the vectors, and the four lanes lie in them.
        unsafe { transposed(simd, vector.add(column % S::LANES / 4 * 4), self.stride / 4) }
    }
}

impl<S: Simd> RowsMut<'_, S> {
    /// The reverse of [`Rows::get`].
    #[inline(always)]
    pub fn set<const N: usize>(&mut self, row: usize, index: usize, vectors: [S::Vector; N]) {
        let first = self.0.column(row, N, index);
        for (i, vector) in vectors.into_iter().enumerate() {
            // SAFETY: they are an `Output`'s, which this block may write, and no reference to its
            // bytes outlives a call.
            unsafe { first.byte_add(i * self.0.stride).write_unaligned(vector) }
        }
    }
}

/// What to call at each transposed tile of four vectors, to step as often as a plain copy does.
#[inline(always)]
fn each_tile<const W: usize>(ahead: &mut Lookahead<'_>) -> impl FnMut() {
    let mut vectors = 0usize;
    move || {
        if vectors.is_multiple_of(ROWS_TO_A_STEP * W) {
            ahead.step();
        }
        vectors += 4;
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
