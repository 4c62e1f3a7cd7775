//! ggml's tensors, and Heedful's views of them.

use std::{
    ffi::{c_char, c_void},
    slice,
};

use heedful::{DType, KvFormat, KvType, Result, Tensor, ensure, hal::View};

/// The numbers of the types that a [`Host`](crate::host::Host) is checked for.
pub const F32: u32 = 0;
pub const F16: u32 = 1;
pub const I32: u32 = 26;

/// The start of `ggml_tensor`, whose end differs between builds.
///
/// Only ggml makes one, and a reference is made only once its host has been checked. `data` then
/// holds every element that `ne` and `nb` reach.
#[repr(C)]
pub struct Node {
    pub kind: u32,
    buffer: *mut c_void,
    /// Elements along each axis, innermost first.
    pub ne: [usize; 4],
    /// Strides in bytes.
    pub nb: [usize; 4],
    pub op: u32,
    pub op_params: [u32; 16],
    flags: i32,
    pub src: [*const Node; 10],
    view_src: *const Node,
    view_offs: usize,
    pub data: *mut u8,
    pub name: [c_char; 0],
}

// SAFETY: while a node is computed, nothing writes it or its sources, and its data is written only
// through `output`.
unsafe impl Sync for Node {}

impl Node {
    pub fn optional(&self, index: usize) -> Option<&Self> {
        // SAFETY: a source is a tensor of the same ggml, and outlives the node.
        unsafe { self.src[index].as_ref() }
    }

    /// The first `N` sources.
    pub fn sources<const N: usize>(&self) -> Result<[&Self; N]> {
        ensure!(!self.src[..N].contains(&std::ptr::null()), "it has fewer than {N} operands");
        Ok(std::array::from_fn(|index| self.optional(index).unwrap_or(self)))
    }

    /// A later ggml may add an operand or a number, and must then compute the node itself.
    pub fn check_known(&self, sources: usize, params: usize) -> Result<()> {
        let source = (sources..self.src.len()).find(|&index| !self.src[index].is_null());
        ensure!(source.is_none(), "src[{}] is set, and is new to Heedful", source.unwrap_or(0));
        let param = (params..self.op_params.len()).find(|&index| self.op_params[index] != 0);
        ensure!(param.is_none(), "op_params[{}] is set, and is new to Heedful", param.unwrap_or(0));
        Ok(())
    }

    /// A view of f32, f16 or i32, outermost axis first.
    pub fn input(&self, name: &str, dtype: DType) -> Result<Tensor<'_>> {
        self.check_type(name, dtype)?;
        self.stored(name, dtype.into())
    }

    /// Like [`input`](Self::input), where the host has said that the tensor holds `stored`.
    pub fn stored(&self, name: &str, stored: KvType) -> Result<Tensor<'_>> {
        let Layout { shape, strides, bytes } = self.layout(name, stored)?;
        // SAFETY: these are the tensor's own bytes.
        let bytes = unsafe { slice::from_raw_parts(self.data, bytes) };
        Tensor::strided(View::new(bytes), stored.dtype, &shape, &strides)
    }

    /// The innermost axis at `[ne1, ne2, ne3]`, of a tensor that [`input`](Self::input) has taken.
    pub fn row<T: bytemuck::Pod>(&self, index: [usize; 3]) -> &[T] {
        assert!(self.nb[0] == size_of::<T>() && (0..3).all(|axis| index[axis] < self.ne[axis + 1]));
        let start = (0..3).map(|axis| index[axis] * self.nb[axis + 1]).sum();
        // SAFETY: the row is the tensor's, and is contiguous.
        let bytes = unsafe { slice::from_raw_parts(self.data.add(start), self.ne[0] * self.nb[0]) };
        bytemuck::cast_slice(bytes)
    }

    /// The elements of a contiguous tensor of f32.
    pub fn contiguous(&self, name: &str) -> Result<&[f32]> {
        // SAFETY: they are the tensor's own, and aligned.
        Ok(unsafe { slice::from_raw_parts(self.data.cast(), self.contiguous_len(name)?) })
    }

    /// The result of a node, which is contiguous f32.
    ///
    /// # Safety
    ///
    /// Nothing else reads or writes it meanwhile.
    #[expect(clippy::mut_from_ref, reason = "the data lies outside the node")]
    pub unsafe fn output(&self) -> Result<&mut [f32]> {
        // SAFETY: as for `contiguous`, and the caller has them alone.
        Ok(unsafe {
            slice::from_raw_parts_mut(self.data.cast(), self.contiguous_len("the result")?)
        })
    }

    fn contiguous_len(&self, name: &str) -> Result<usize> {
        self.check_type(name, DType::F32)?;
        let Layout { shape, strides, .. } = self.layout(name, DType::F32.into())?;
        let follows = |axis: usize| strides[axis] == shape[axis + 1..].iter().product::<usize>();
        ensure!((0..3).all(|axis| shape[axis] == 1 || follows(axis)), "{name} is not contiguous");
        Ok(shape.iter().product())
    }

    fn check_type(&self, name: &str, dtype: DType) -> Result<()> {
        let pair = (self.kind, dtype);
        let holds = matches!(pair, (F32, DType::F32) | (F16, DType::F16) | (I32, DType::I32));
        ensure!(holds, "{name} has ggml's type {}, but must be {dtype}", self.kind);
        Ok(())
    }

    fn layout(&self, name: &str, KvType { dtype, format }: KvType) -> Result<Layout> {
        let ([len, a, b, c], [step, outer @ ..]) = (self.ne, self.nb);
        let (shape, size) = ([c, b, a, format.stored_len(len)], dtype.size());
        ensure!(!self.data.is_null() && !shape.contains(&0), "{name} is empty");
        let alignment = if format == KvFormat::Elements { size } else { 2 };
        let offsets = outer.iter().fold(self.data.addr(), |bits, stride| bits | stride);
        ensure!(
            step == format.block_bytes().unwrap_or(size) && offsets.is_multiple_of(alignment),
            "{name} has rows that are strided or misaligned"
        );
        let strides = [outer[2] / size, outer[1] / size, outer[0] / size, 1];
        let last: usize = shape.iter().zip(strides).map(|(len, stride)| (len - 1) * stride).sum();
        Ok(Layout { shape, strides, bytes: (last + 1) * size })
    }
}

struct Layout {
    shape: [usize; 4],
    strides: [usize; 4],
    bytes: usize,
}
