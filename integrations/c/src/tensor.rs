//! Tensors as C describes them, and the checks that let Rust borrow their memory.

use std::{
    ffi::c_void,
    ops::Range,
    ptr::{self, NonNull},
};

use heedful::{
    Cpu, DType, Device, Error, Footprint, Outputs, Result, Tensor, TensorMut,
    dynamic::{AnyDevice, AnyMemory},
    ensure,
    hal::{View, ViewMut},
};

use crate::{
    buffer::{byte_range, heedful_buffer},
    dtype::{dtype, heedful_dtype},
    pointer::{Growable, given},
};

/// A typed, strided view of memory. The last axis must be contiguous.
///
/// A tensor that a call writes is refused if it shares an element, or a buffer, with another tensor
/// of that call. In your own memory they may interleave. Inputs may overlap, and are never written.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct heedful_tensor {
    pub struct_size: usize,
    /// The first element: a host address on the CPU, or a device address on CUDA.
    pub data: *mut c_void,
    /// Instead of `data`, the buffer that holds the tensor.
    pub buffer: *mut heedful_buffer,
    /// How many bytes after `data`, or after the start of `buffer`, the first element lies.
    pub offset: usize,
    pub dtype: heedful_dtype,
    /// How many axes there are, from 1 to 4.
    pub rank: u32,
    /// Elements along each axis, the outermost first.
    pub shape: [usize; 4],
    /// Elements from one index to the next along each axis. All zero means contiguous.
    pub strides: [usize; 4],
}

// SAFETY: it is as the trait asks.
unsafe impl Growable for heedful_tensor {}

/// A tensor whose description has been checked.
pub(crate) struct Borrowed {
    name: &'static str,
    place: Place,
    dtype: DType,
    rank: usize,
    shape: [usize; 4],
    strides: [usize; 4],
}

enum Place {
    Callers { addresses: Range<usize>, memory: AnyMemory },
    Buffer { buffer: NonNull<heedful_buffer>, bytes: Range<usize> },
}

/// The bytes that a tensor covered.
pub(crate) struct Region {
    pub name: &'static str,
    /// The address of its buffer, or 0 in the caller's memory.
    buffer: usize,
    start: usize,
    dtype: DType,
    shape: Vec<usize>,
    strides: [usize; 4],
}

impl Region {
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer && self.footprint().overlaps(&other.footprint())
    }

    fn footprint(&self) -> Footprint<'_> {
        Footprint::new(self.start as u64, self.dtype.size(), &self.shape, &self.strides)
    }
}

impl Borrowed {
    /// # Safety
    ///
    /// `tensor` is null or valid, and describes memory of `device` that outlives the result.
    pub(crate) unsafe fn new(
        name: &'static str,
        tensor: *const heedful_tensor,
        device: &AnyDevice,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let tensor = unsafe { heedful_tensor::read(name, tensor) }?;
        let layout = Layout::of(name, &tensor)?;
        let place = match NonNull::new(tensor.buffer) {
            Some(buffer) => {
                ensure!(tensor.data.is_null(), "{name} has both data and a buffer");
                Place::Buffer { buffer, bytes: byte_range(tensor.offset, layout.bytes) }
            }
            None => {
                let bytes = layout.at_data(name, &tensor)?;
                let addresses = byte_range(bytes.addr().get(), bytes.len());
                // SAFETY: the caller's promise; `tensor_mut` asks for the rest.
                Place::Callers { addresses, memory: unsafe { callers(name, bytes, device) }? }
            }
        };
        let Layout { dtype, rank, strides, .. } = layout;
        Ok(Self { name, place, dtype, rank, shape: tensor.shape, strides })
    }

    /// Like [`new`](Self::new), with `None` for null.
    ///
    /// # Safety
    ///
    /// As there.
    pub(crate) unsafe fn optional(
        name: &'static str,
        tensor: *const heedful_tensor,
        device: &AnyDevice,
    ) -> Result<Option<Self>> {
        // SAFETY: the caller's promise.
        (!tensor.is_null()).then(|| unsafe { Self::new(name, tensor, device) }).transpose()
    }

    pub(crate) fn tensor(&self) -> Result<Tensor<'_, AnyMemory>> {
        let view = match &self.place {
            Place::Callers { memory, .. } => Ok(View::new(memory)),
            Place::Buffer { buffer, bytes } => {
                // SAFETY: the buffer outlives `self`, and `tensor_mut` lends only one that is apart.
                View::new(&*unsafe { buffer.as_ref() }.memory).slice(bytes.clone())
            }
        };
        let (shape, strides) = (&self.shape[..self.rank], &self.strides[..self.rank]);
        let tensor = view.map_err(Error::from);
        named(self.name, tensor.and_then(|view| Tensor::strided(view, self.dtype, shape, strides)))
    }

    /// # Safety
    ///
    /// The memory may be written, and has been found [apart](Self::check_apart) from every other
    /// tensor that is in use.
    pub(crate) unsafe fn tensor_mut(&mut self) -> Result<TensorMut<'_, AnyMemory>> {
        let view = match &mut self.place {
            Place::Callers { memory, .. } => Ok(ViewMut::new(memory)),
            Place::Buffer { buffer, bytes } => {
                // SAFETY: the buffer outlives `self`, and no other tensor lies in it.
                ViewMut::new(&mut *unsafe { buffer.as_mut() }.memory).slice(bytes.clone())
            }
        };
        let (shape, strides) = (&self.shape[..self.rank], &self.strides[..self.rank]);
        let (view, dtype) = (view.map_err(Error::from), self.dtype);
        named(self.name, view.and_then(|view| TensorMut::strided(view, dtype, shape, strides)))
    }

    /// The pages of a cache or its scales, and the slots of each.
    pub(crate) fn slots(&self) -> [usize; 2] {
        if self.rank == 4 { [self.shape[0], self.shape[1]] } else { [1, self.shape[0]] }
    }

    pub(crate) fn region(&self) -> Region {
        let (buffer, start) = match &self.place {
            Place::Callers { addresses, .. } => (0, addresses.start),
            Place::Buffer { buffer, bytes } => (buffer.addr().get(), bytes.start),
        };
        let Self { name, dtype, strides, .. } = *self;
        Region { name, buffer, start, dtype, shape: self.shape[..self.rank].to_vec(), strides }
    }

    /// Refuses an output that shares memory with one of `others`.
    pub(crate) fn check_apart<'a>(&self, others: impl IntoIterator<Item = &'a Self>) -> Result<()> {
        for other in others {
            let shared = match (&self.place, &other.place) {
                (Place::Callers { addresses: a, .. }, Place::Callers { addresses: b, .. }) => {
                    a.start.max(b.start) < a.end.min(b.end)
                        && self.region().overlaps(&other.region())
                }
                (Place::Buffer { buffer: a, .. }, Place::Buffer { buffer: b, .. }) => a == b,
                _ => false,
            };
            ensure!(!shared, "{} is written, but shares memory with {}", self.name, other.name);
        }
        Ok(())
    }
}

/// `out` and a `second` output, once they are known to be apart from each other and from `inputs`.
///
/// # Safety
///
/// Both may be written, and `inputs` are all the other tensors that are in use.
pub(crate) unsafe fn written<'a, 'i>(
    out: &'a mut Borrowed,
    second: &'a mut Option<Borrowed>,
    inputs: impl Iterator<Item = &'i Borrowed> + Clone,
) -> Result<(TensorMut<'a, AnyMemory>, Option<TensorMut<'a, AnyMemory>>)> {
    out.check_apart(inputs.clone())?;
    out.check_apart(&*second)?;
    second.iter().try_for_each(|second| second.check_apart(inputs.clone()))?;
    // SAFETY: the caller's promise, and the checks above.
    unsafe {
        Ok((out.tensor_mut()?, second.as_mut().map(|second| second.tensor_mut()).transpose()?))
    }
}

/// Attention's outputs, as [`written`] gives them.
///
/// # Safety
///
/// As there.
pub(crate) unsafe fn outputs<'a, 'i>(
    out: &'a mut Borrowed,
    lse: &'a mut Option<Borrowed>,
    inputs: impl Iterator<Item = &'i Borrowed> + Clone,
) -> Result<Outputs<'a, AnyMemory>> {
    // SAFETY: the caller's promise.
    let (out, lse) = unsafe { written(out, lse, inputs) }?;
    Ok(lse.into_iter().fold(Outputs::new(out), Outputs::lse))
}

/// A tensor that is on the host whatever the device.
///
/// # Safety
///
/// `tensor` is null or valid, and describes host memory that does not change for `'a`.
pub(crate) unsafe fn on_host<'a>(name: &str, tensor: *const heedful_tensor) -> Result<Tensor<'a>> {
    // SAFETY: the caller's promise.
    let tensor = unsafe { heedful_tensor::read(name, tensor) }?;
    ensure!(tensor.buffer.is_null(), "{name} is in a buffer, but must be host data");
    let layout = Layout::of(name, &tensor)?;
    // SAFETY: the caller's promise.
    let view = View::new(unsafe { layout.at_data(name, &tensor)?.as_ref() });
    let (shape, strides) = (&tensor.shape[..layout.rank], &layout.strides[..layout.rank]);
    named(name, Tensor::strided(view, layout.dtype, shape, strides))
}

/// # Safety
///
/// `bytes` is memory of `device` that outlives the result, and is written only if it may be.
unsafe fn callers(name: &str, bytes: NonNull<[u8]>, device: &AnyDevice) -> Result<AnyMemory> {
    if device.downcast_ref::<Cpu>().is_some() {
        // SAFETY: the caller's promise.
        return Ok(unsafe { AnyMemory::from_host(bytes) });
    }
    #[cfg(feature = "cuda")]
    if device.downcast_ref::<heedful::hal::cuda::Cuda>().is_some() {
        let address = bytes.addr().get() as u64;
        // SAFETY: the caller's promise.
        let memory = unsafe { heedful::hal::cuda::CudaMemory::from_raw(address, bytes.len()) };
        return Ok(AnyMemory::new(Box::new(memory)));
    }
    let family = &device.info().backend;
    Err(Error::Invalid(format!("{name} has no buffer, but every tensor on {family} must")))
}

fn named<T>(name: &str, result: Result<T>) -> Result<T> {
    result.map_err(|error| Error::Invalid(format!("{name}: {error}")))
}

struct Layout {
    dtype: DType,
    rank: usize,
    strides: [usize; 4],
    /// From the first element to just past the last.
    bytes: usize,
}

impl Layout {
    fn of(name: &str, tensor: &heedful_tensor) -> Result<Self> {
        let (dtype, rank) = (dtype(name, "dtype", tensor.dtype)?, tensor.rank as usize);
        ensure!((1..=4).contains(&rank), "{name}->rank is {rank}, but must be from 1 to 4");
        let (shape, mut strides) = (&tensor.shape[..rank], tensor.strides);
        if strides[..rank].iter().all(|&stride| stride == 0) {
            strides[rank - 1] = 1;
            for axis in (1..rank).rev() {
                strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
            }
        }
        let reach = |(&size, stride): (&usize, usize)| (size - 1).saturating_mul(stride);
        let elements = match shape.contains(&0) {
            true => 0,
            false => shape.iter().zip(strides).map(reach).fold(1, usize::saturating_add),
        };
        let bytes = elements.saturating_mul(dtype.size());
        ensure!(
            isize::try_from(bytes).is_ok(),
            "{name} has shape {shape:?} and strides {:?}, which is too large to address",
            &strides[..rank]
        );
        Ok(Self { dtype, rank, strides, bytes })
    }

    /// The bytes that the tensor spans, if it is at an address of the caller's.
    fn at_data(&self, name: &str, tensor: &heedful_tensor) -> Result<NonNull<[u8]>> {
        if self.bytes == 0 {
            return Ok(NonNull::slice_from_raw_parts(NonNull::<u128>::dangling().cast(), 0));
        }
        ensure!(!tensor.data.is_null(), "{name}->data is NULL");
        let first = tensor.data.cast::<u8>().wrapping_add(tensor.offset);
        let end = tensor.data.addr().checked_add(byte_range(tensor.offset, self.bytes).end);
        ensure!(end.is_some(), "{name} starts at {first:p}, and would pass the last address");
        // Blocks start with an f16.
        let alignment = if self.dtype == DType::U8 { 2 } else { self.dtype.size() };
        ensure!(
            first.addr().is_multiple_of(alignment),
            "{name} starts at {first:p}, but must be aligned to {alignment} bytes"
        );
        given(name, NonNull::new(ptr::slice_from_raw_parts_mut(first, self.bytes)))
    }
}
