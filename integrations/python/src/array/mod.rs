//! Memory that Python or PyTorch owns, as Heedful's tensors.

mod borrow;

use std::{any::Any, ptr::NonNull, slice};

pub use borrow::Wanted;
use dlpark::ffi::{DLDataType, DLDataTypeCode};
use heedful::{
    DType, Footprint, Tensor, TensorMut,
    dynamic::{AnyMemory, DeviceName, Family, Wraps},
    hal::{View, ViewMut, cuda::CudaMemory},
};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::{
    error::{Exception, Result, require},
    library::Torch,
};

pub type Axes<T> = SmallVec<[T; 4]>;

/// The CPU.
pub const HOST: DeviceName = DeviceName::new(Family::Cpu, 0);

/// An array that kernels can use as it lies: aligned, forwards, and with a contiguous last axis.
pub struct Array {
    /// What errors call it.
    pub name: &'static str,
    pub element: Element,
    pub device: DeviceName,
    pub shape: Axes<usize>,
    /// In elements.
    pub strides: Axes<usize>,
    /// Set if it is a tensor.
    pub torch: Option<&'static Torch>,
    origin: *mut u8,
    memory: AnyMemory,
    /// The Python array that is viewed, which may be a copy of the caller's.
    object: Option<Py<PyAny>>,
    /// Whatever else keeps the memory alive.
    _owner: Option<Box<dyn Any>>,
}

// SAFETY: the memory is not tied to a thread, and a shared `Array` only reads it. An array is
// dropped by the thread that made it.
unsafe impl Send for Array {}
// SAFETY: as above.
unsafe impl Sync for Array {}

/// The type of an array's elements, which may be one that only indices have, or none of Heedful's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Known(DType),
    Other(DLDataTypeCode, u8),
}

impl Array {
    /// `None` if kernels cannot follow its strides.
    ///
    /// # Safety
    ///
    /// All elements must lie in one allocation on `device` that outlives the result. As with any
    /// array library, no other thread may write to them meanwhile.
    pub unsafe fn new(
        name: &'static str,
        (element, device): (Element, DeviceName),
        origin: *mut u8,
        shape: &[i64],
        strides: &[i64],
    ) -> Option<Self> {
        let (is_empty, size) = (shape.contains(&0), element.size());
        let (mut sizes, mut steps, mut elements) = (Axes::new(), Axes::new(), 1usize);
        for (&len, &stride) in shape.iter().zip(strides) {
            let len = usize::try_from(len).ok()?;
            let step = if is_empty || len == 1 { 1 } else { usize::try_from(stride).ok()? };
            elements = elements.checked_add(len.saturating_sub(1).checked_mul(step)?)?;
            sizes.push(len);
            steps.push(step);
        }
        let (origin, bytes) = match is_empty {
            true => (NonNull::<u64>::dangling().cast(), 0),
            false => (NonNull::new(origin)?, elements.checked_mul(size)?),
        };
        let is_aligned = origin.addr().get().is_multiple_of(size);
        (is_aligned && steps.last().is_none_or(|&step| step == 1)).then_some(())?;
        // SAFETY: the caller's promise. On a GPU, work is queued on the stream that the array's
        // library is using, which frees and reuses memory in that order.
        let memory = unsafe {
            match device {
                HOST => AnyMemory::from_host(NonNull::slice_from_raw_parts(origin, bytes)),
                _ => {
                    AnyMemory::new(Box::new(CudaMemory::from_raw(origin.addr().get() as _, bytes)))
                }
            }
        };
        let (shape, strides, origin) = (sizes, steps, origin.as_ptr());
        let (torch, object, _owner) = (None, None, None);
        Some(Self { name, element, device, shape, strides, torch, origin, memory, object, _owner })
    }

    pub fn dtype(&self) -> Result<DType> {
        match self.element {
            Element::Known(dtype) => Ok(dtype),
            Element::Other(..) => Err(self.wrong_type("float32, float16 or bfloat16")),
        }
    }

    pub fn wrong_type(&self, wanted: &str) -> Exception {
        Exception::Type(format!("{} is {}, but must be {wanted}", self.name, self.element.name()))
    }

    /// Refuses any other number of axes than these.
    pub fn check_axes(&self, axes: &[&str]) -> Result<()> {
        let Self { name, shape, .. } = self;
        require!(
            shape.len() == axes.len(),
            "{name} has shape {shape:?}, but must be [{}]",
            axes.join(", ")
        );
        Ok(())
    }

    /// Adds leading axes of size 1, as broadcasting does.
    pub fn pad_to_four_axes(&mut self) {
        for _ in self.shape.len()..4 {
            self.shape.insert(0, 1);
            self.strides.insert(0, 1);
        }
    }

    /// The pages of a cache or of its scales, and the slots in each.
    pub fn pages(&self, heads_first: bool) -> [usize; 2] {
        [self.shape[0], self.shape[if heads_first { 2 } else { 1 }]]
    }

    pub fn memory(&self) -> &AnyMemory {
        &self.memory
    }

    /// The shape and strides with tokens before heads, as kernels take them.
    fn token_major(&self, heads_first: bool) -> [Axes<usize>; 2] {
        [&self.shape, &self.strides].map(|axes| match **axes {
            [rows, heads, tokens, dim] if heads_first => [rows, tokens, heads, dim].into(),
            _ => Axes::from_slice(axes),
        })
    }

    /// `heads_first` says that four axes are `[batch or pages, heads, tokens, dim]`.
    pub fn tensor(&self, heads_first: bool) -> Result<Tensor<'_, AnyMemory>> {
        let [shape, strides] = &self.token_major(heads_first);
        Ok(Tensor::strided(View::new(&self.memory), self.dtype()?, shape, strides)?)
    }

    pub fn host_tensor(&self) -> Result<Tensor<'_>> {
        let view = AnyMemory::inner_view(View::new(&self.memory))?;
        Ok(Tensor::strided(view, self.dtype()?, &self.shape, &self.strides)?)
    }

    /// Like [`tensor`](Self::tensor), for writing.
    ///
    /// # Safety
    ///
    /// It must be writable, and [apart](Self::check_apart) from every other array in use.
    pub unsafe fn tensor_mut(&mut self, heads_first: bool) -> Result<TensorMut<'_, AnyMemory>> {
        let (dtype, [shape, strides]) = (self.dtype()?, &self.token_major(heads_first));
        Ok(TensorMut::strided(ViewMut::new(&mut self.memory), dtype, shape, strides)?)
    }

    /// Refuses to share an element with any of the `others`. Arrays may interleave.
    pub fn check_apart<'a>(&self, others: impl IntoIterator<Item = &'a Self>) -> Result<()> {
        for other in others {
            let overlaps = self.footprint().overlaps(&other.footprint());
            require!(!overlaps, "{} must not share memory with {}", self.name, other.name);
        }
        Ok(())
    }

    fn footprint(&self) -> Footprint<'_> {
        Footprint::new(self.origin.addr() as u64, self.element.size(), &self.shape, &self.strides)
    }

    /// The bytes of each run along the last axis, in row-major order. It is for host arrays.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        assert_eq!(self.device, HOST);
        let (&width, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        let size = self.element.size();
        (0..outer.iter().fold(1, |rows, &len| len.saturating_mul(rows))).map(move |mut row| {
            let mut offset = 0;
            for (len, stride) in outer.iter().zip(&self.strides).rev() {
                offset += row % len * stride;
                row /= len;
            }
            let offset = if width == 0 { 0 } else { offset };
            // SAFETY: these are elements of the array, which `new`'s caller has vouched for.
            unsafe { slice::from_raw_parts(self.origin.add(offset * size), width * size) }
        })
    }
}

impl Element {
    pub fn size(self) -> usize {
        match self {
            Self::Known(dtype) => dtype.size(),
            Self::Other(_, bits) => usize::from(bits).div_ceil(8),
        }
    }

    /// As the array libraries spell it.
    fn name(self) -> String {
        match self {
            Self::Known(DType::F32) => "float32".into(),
            Self::Known(DType::F16) => "float16".into(),
            Self::Known(DType::BF16) => "bfloat16".into(),
            Self::Known(dtype) => dtype.to_string(),
            Self::Other(DLDataTypeCode::INT, bits) => format!("int{bits}"),
            Self::Other(DLDataTypeCode::UINT, bits) => format!("uint{bits}"),
            Self::Other(DLDataTypeCode::COMPLEX, bits) => format!("complex{bits}"),
            Self::Other(_, bits) => format!("float{bits}"),
        }
    }
}

impl From<DLDataType> for Element {
    fn from(DLDataType { code, bits, lanes }: DLDataType) -> Self {
        Self::Known(match (code, bits, lanes) {
            (DLDataTypeCode::FLOAT, 32, 1) => DType::F32,
            (DLDataTypeCode::FLOAT, 16, 1) => DType::F16,
            (DLDataTypeCode::BFLOAT, 16, 1) => DType::BF16,
            (DLDataTypeCode::FLOAT8_E4M3FN, 8, 1) => DType::F8E4M3,
            (DLDataTypeCode::FLOAT8_E5M2, 8, 1) => DType::F8E5M2,
            (DLDataTypeCode::BOOL, 8, 1) => DType::Bool,
            (DLDataTypeCode::INT, 8, 1) => DType::I8,
            (DLDataTypeCode::UINT, 8, 1) => DType::U8,
            (DLDataTypeCode::INT, 32, 1) => DType::I32,
            _ => return Self::Other(code, bits),
        })
    }
}
