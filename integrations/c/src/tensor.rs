//! Tensors as C describes them, and the checks that let Rust borrow their memory.

use std::{
    ffi::c_void,
    ptr::{self, NonNull},
};

use heedful::{
    Cpu, DType, Device, Error, Footprint, Result, Tensor, TensorMut, bail,
    dynamic::{AnyDevice, AnyMemory},
    ensure,
    hal::{DeviceError, View, ViewMut},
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

/// A tensor of C's, with the name that errors give it.
pub(crate) type Named = (&'static str, *const heedful_tensor);

/// A tensor whose description has been checked.
pub(crate) struct Borrowed {
    layout: Layout,
    place: Place,
}

enum Place {
    Callers(AnyMemory),
    Buffer(NonNull<heedful_buffer>),
}

impl Borrowed {
    /// # Safety
    ///
    /// `tensor` is null or valid, and describes memory of `device` that outlives the result.
    pub(crate) unsafe fn new((name, tensor): Named, device: &AnyDevice) -> Result<Self> {
        // SAFETY: the caller's promise.
        let tensor = unsafe { heedful_tensor::read(name, tensor) }?;
        let layout = Layout::of(name, &tensor)?;
        let place = match NonNull::new(tensor.buffer) {
            Some(buffer) => {
                ensure!(tensor.data.is_null(), "{name} has both data and a buffer");
                Place::Buffer(buffer)
            }
            // SAFETY: the caller's promise; `tensor_mut` asks for the rest.
            None => Place::Callers(unsafe { callers(name, layout.at_data(&tensor)?, device) }?),
        };
        Ok(Self { layout, place })
    }

    fn tensor(&self) -> Result<Tensor<'_, AnyMemory>> {
        let Layout { start, bytes, .. } = self.layout;
        let view = match &self.place {
            Place::Callers(memory) => Ok(View::new(memory)),
            // SAFETY: the buffer outlives `self`, and `tensor_mut` lends only one that is apart.
            Place::Buffer(buffer) => unsafe {
                View::new(&*buffer.as_ref().memory).slice(byte_range(start, bytes))
            },
        };
        self.layout.apply(view, Tensor::strided)
    }

    /// # Safety
    ///
    /// The memory may be written, and has been found [apart](Self::check_apart) from every other
    /// tensor that is in use.
    pub(crate) unsafe fn tensor_mut(&mut self) -> Result<TensorMut<'_, AnyMemory>> {
        let Layout { start, bytes, .. } = self.layout;
        let view = match &mut self.place {
            Place::Callers(memory) => Ok(ViewMut::new(memory)),
            // SAFETY: the buffer outlives `self`, and no other tensor lies in it.
            Place::Buffer(buffer) => unsafe {
                ViewMut::new(&mut *buffer.as_mut().memory).slice(byte_range(start, bytes))
            },
        };
        self.layout.apply(view, TensorMut::strided)
    }

    /// Refuses an output that shares memory with one of `others`.
    fn check_apart<'a>(&self, others: impl IntoIterator<Item = &'a Self>) -> Result<()> {
        let own = &self.layout;
        for Self { layout: other, .. } in others {
            let shared = own.buffer != 0 && own.buffer == other.buffer || own.overlaps(other);
            ensure!(!shared, "{} is written, but shares memory with {}", own.name, other.name);
        }
        Ok(())
    }
}

/// All the tensors of one layer: those that it must and may read, `out`, and perhaps a second that
/// it writes.
pub(crate) struct Operands<const R: usize, const O: usize> {
    required: [Borrowed; R],
    optional: [Option<Borrowed>; O],
    out: Borrowed,
    second: Option<Borrowed>,
}

type Views<'a, const R: usize, const O: usize> = (
    [Tensor<'a, AnyMemory>; R],
    [Option<Tensor<'a, AnyMemory>>; O],
    TensorMut<'a, AnyMemory>,
    Option<TensorMut<'a, AnyMemory>>,
);

impl<const R: usize, const O: usize> Operands<R, O> {
    /// # Safety
    ///
    /// Each is as [`Borrowed::new`] asks, the last two may be written, and no other is in use.
    pub(crate) unsafe fn borrow(
        device: &AnyDevice,
        required: [Named; R],
        optional: [Named; O],
        [out, second]: [Named; 2],
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let new = |tensor| unsafe { Borrowed::new(tensor, device) };
        let unless_null = |tensor: Named| (!tensor.1.is_null()).then(|| new(tensor)).transpose();
        let (required, optional) = (all(required.map(new))?, all(optional.map(unless_null))?);
        Ok(Self { required, optional, out: new(out)?, second: unless_null(second)? })
    }

    /// Where `out` lies, and the second output.
    pub(crate) fn outputs(&self) -> (Layout, Option<Layout>) {
        (self.out.layout, self.second.as_ref().map(|second| second.layout))
    }

    /// Refuses an output that shares memory with any other tensor.
    pub(crate) fn views(&mut self) -> Result<Views<'_, R, O>> {
        let Self { required, optional, out, second } = self;
        let read = required.iter().chain(optional.iter().flatten());
        out.check_apart(read.clone().chain(&*second))?;
        second.iter().try_for_each(|second| second.check_apart(read.clone()))?;
        let required = all(required.each_ref().map(Borrowed::tensor))?;
        let optional = optional.each_ref().map(|x| x.as_ref().map(Borrowed::tensor).transpose());
        // SAFETY: the promise that `borrow` was given, and the checks above.
        let (out, second) = unsafe { (out.tensor_mut()?, second.as_mut().map(|x| x.tensor_mut())) };
        Ok((required, all(optional)?, out, second.transpose()?))
    }
}

/// The values, or the first error.
fn all<T, const N: usize>(results: [Result<T>; N]) -> Result<[T; N]> {
    match results.iter().find_map(|result| result.as_ref().err()) {
        Some(error) => Err(error.clone()),
        None => Ok(results.map(|result| result.expect("none is an error"))),
    }
}

/// A tensor that is on the host whatever the device.
///
/// # Safety
///
/// `tensor` is null or valid, and describes host memory that does not change for `'a`.
pub(crate) unsafe fn on_host<'a>((name, tensor): Named) -> Result<Tensor<'a>> {
    // SAFETY: the caller's promise.
    let tensor = unsafe { heedful_tensor::read(name, tensor) }?;
    ensure!(tensor.buffer.is_null(), "{name} is in a buffer, but must be host data");
    let layout = Layout::of(name, &tensor)?;
    // SAFETY: the caller's promise.
    layout.apply(Ok(View::new(unsafe { layout.at_data(&tensor)?.as_ref() })), Tensor::strided)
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
    bail!("{name} has no buffer, but every tensor on {family} must")
}

/// Which bytes a tensor covers. It borrows nothing, so it may outlive them.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub name: &'static str,
    /// The address of its buffer, or 0 in the caller's memory.
    buffer: usize,
    /// The first element's offset in that buffer, or its address.
    start: usize,
    /// From the first element to just past the last.
    bytes: usize,
    dtype: DType,
    rank: usize,
    shape: [usize; 4],
    strides: [usize; 4],
}

impl Layout {
    fn of(name: &'static str, tensor: &heedful_tensor) -> Result<Self> {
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
        let (buffer, start) =
            (tensor.buffer.addr(), tensor.data.addr().wrapping_add(tensor.offset));
        Ok(Self { name, buffer, start, bytes, dtype, rank, shape: tensor.shape, strides })
    }

    /// The pages of a cache or its scales, and the slots of each.
    pub(crate) fn slots(&self) -> [usize; 2] {
        if self.rank == 4 { [self.shape[0], self.shape[1]] } else { [1, self.shape[0]] }
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|x| {
            Footprint::new(x.start as u64, x.dtype.size(), &x.shape[..x.rank], &x.strides)
        });
        self.buffer == other.buffer && own.overlaps(&others)
    }

    /// Makes a tensor of a view of its bytes, with its name in any error.
    fn apply<V, T>(
        &self,
        view: Result<V, DeviceError>,
        strided: impl FnOnce(V, DType, &[usize], &[usize]) -> Result<T>,
    ) -> Result<T> {
        let (shape, strides) = (&self.shape[..self.rank], &self.strides[..self.rank]);
        let tensor = view.map_err(Error::from).and_then(|x| strided(x, self.dtype, shape, strides));
        tensor.map_err(|error| Error::Invalid(format!("{}: {error}", self.name)))
    }

    /// The bytes that the tensor spans, if it is at an address of the caller's.
    fn at_data(&self, tensor: &heedful_tensor) -> Result<NonNull<[u8]>> {
        let name = self.name;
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
