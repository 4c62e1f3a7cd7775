//! Memory that Python owns, borrowed through DLPack.

use std::{ffi::c_void, fmt, ops::Range, slice};

use dlpark::{
    DlpackFlags,
    ffi::{DLDataType, DLDevice, DLDeviceType},
    python::{DlpackStream, ImportedDlpack, StreamArg, consumer::stream, from_dlpack},
};
use heedful::hal::{Memory, cpu::HostBuffer, cuda::CudaMemory};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
};

use crate::error::{Result, require};

/// Where an array's memory is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Location {
    Host,
    /// The CUDA device of this index.
    Gpu(usize),
}

/// A strided array. Holding it keeps its memory alive.
pub struct Foreign {
    /// What errors call it.
    pub name: &'static str,
    pub dtype: DLDataType,
    pub shape: Vec<usize>,
    /// In elements. NumPy's may be negative.
    pub strides: Vec<isize>,
    /// The element whose indices are all zero.
    origin: *mut u8,
    /// The bytes from the lowest element to the end of the highest, counted from `origin`.
    span: Range<isize>,
    /// Those bytes, if they are on a GPU. The host then never follows `origin`.
    on_gpu: Option<CudaMemory>,
    owner: ImportedDlpack,
}

// SAFETY: DLPack memory is not tied to a thread, and a shared `Foreign` only reads it.
unsafe impl Send for Foreign {}
// SAFETY: as above.
unsafe impl Sync for Foreign {}

impl Foreign {
    pub fn borrow(name: &'static str, object: &Bound<'_, PyAny>, wanted: Location) -> Result<Self> {
        let refused = |why: String| PyTypeError::new_err(format!("{name} cannot be read: {why}"));
        let stream = (wanted != Location::Host).then_some(&SameStream as &dyn DlpackStream);
        let owner = from_dlpack(object.as_borrowed(), stream, None)
            .map_err(|error| refused(error.value(object.py()).to_string()))?;
        let tensor = owner.validate().map_err(|error| refused(error.to_string()))?;
        let location = Location::of(tensor.device());
        require!(
            location == Some(wanted),
            "{name} is on {}, but must be on {wanted}",
            location.map_or("another kind of device".into(), |location| location.to_string())
        );

        let dtype = tensor.dtype();
        let shape: Vec<_> = tensor.shape().iter().map(|&size| size as usize).collect();
        let strides = tensor.strides_or_compact().map_err(|error| refused(error.to_string()))?;
        let strides: Vec<_> = strides.iter().map(|&stride| stride as isize).collect();
        let span = span(&shape, &strides, dtype.element_size())
            .ok_or_else(|| PyValueError::new_err(format!("{name} is too large to address")))?;
        let data = tensor.data_ptr().cast::<u8>().cast_mut();
        if data.is_null() && !span.is_empty() {
            return Err(refused("it has no memory of its own".into()).into());
        }
        let origin = data.wrapping_add(tensor.byte_offset() as usize);
        let start = origin.addr().wrapping_add_signed(span.start) as u64;
        // SAFETY: DLPack promises that the range lies in one allocation. Work is queued on the
        // stream that the array's library is using, which frees and reuses memory in that order.
        let on_gpu = stream.map(|_| unsafe { CudaMemory::from_raw(start, span.len()) });
        Ok(Self { name, dtype, shape, strides, origin, span, on_gpu, owner })
    }

    /// The strides, if kernels can use the memory as it lies: aligned, forwards, and with a
    /// contiguous last axis.
    pub fn kernel_strides(&self) -> Option<Vec<usize>> {
        if self.span.is_empty() {
            return Some(vec![1; self.shape.len()]);
        }
        let used =
            |(&size, &stride)| if size == 1 { Some(1) } else { usize::try_from(stride).ok() };
        let strides: Vec<_> =
            self.shape.iter().zip(&self.strides).map(used).collect::<Option<_>>()?;
        let aligned = self.origin.addr().is_multiple_of(self.dtype.element_size());
        (aligned && strides.last().is_none_or(|&stride| stride == 1)).then_some(strides)
    }

    /// Everything from the lowest element to the highest, or nothing if it is on a GPU.
    pub fn bytes(&self) -> &[u8] {
        if self.span.is_empty() || self.on_gpu.is_some() {
            return &[];
        }
        // SAFETY: DLPack promises that all elements lie in one allocation, which `owner` keeps
        // alive. As with any array library, other threads must not write to it meanwhile.
        unsafe { slice::from_raw_parts(self.origin.offset(self.span.start), self.span.len()) }
    }

    /// Like [`bytes`](Self::bytes), for writing.
    ///
    /// # Safety
    ///
    /// No slice of an array that [`overlaps`](Self::overlaps) this one may be in use.
    unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        if self.span.is_empty() || self.on_gpu.is_some() {
            return &mut [];
        }
        // SAFETY: as in `bytes`, and the caller rules out other slices of this memory.
        unsafe { slice::from_raw_parts_mut(self.origin.offset(self.span.start), self.span.len()) }
    }

    pub fn is_read_only(&self) -> bool {
        self.owner.flags().contains(DlpackFlags::READ_ONLY)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let [a, b] = [self, other].map(|array| {
            let address = |offset| array.origin.addr().wrapping_add_signed(offset);
            address(array.span.start)..address(array.span.end)
        });
        a.start.max(b.start) < a.end.min(b.end)
    }

    /// Copies the elements whose indices are below `shape`, in row-major order.
    pub fn gather(&self, shape: &[usize]) -> Result<HostBuffer> {
        let size = self.dtype.element_size();
        super::gather::gather(self.bytes(), -self.span.start, size, shape, &self.strides)
    }
}

/// The memory of a device that arrays can be on.
pub trait ArrayMemory: Memory {
    /// An array's bytes, or the `copy` that was made of them, unless they are on another device.
    fn of<'a>(array: &'a Foreign, copy: Option<&'a [u8]>) -> Option<&'a Self>;

    /// # Safety
    ///
    /// No memory of an array that [`overlaps`](Foreign::overlaps) this one may be in use.
    unsafe fn of_mut(array: &mut Foreign) -> Option<&mut Self>;
}

impl ArrayMemory for [u8] {
    fn of<'a>(array: &'a Foreign, copy: Option<&'a [u8]>) -> Option<&'a Self> {
        array.on_gpu.is_none().then(|| copy.unwrap_or_else(|| array.bytes()))
    }

    unsafe fn of_mut(array: &mut Foreign) -> Option<&mut Self> {
        // SAFETY: the rules are the same.
        array.on_gpu.is_none().then(|| unsafe { array.bytes_mut() })
    }
}

impl ArrayMemory for CudaMemory {
    fn of<'a>(array: &'a Foreign, _: Option<&'a [u8]>) -> Option<&'a Self> {
        array.on_gpu.as_ref()
    }

    unsafe fn of_mut(array: &mut Foreign) -> Option<&mut Self> {
        array.on_gpu.as_mut()
    }
}

impl Location {
    fn of(device: DLDevice) -> Option<Self> {
        match device.device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => Some(Self::Host),
            DLDeviceType::CUDA => device.device_id.try_into().ok().map(Self::Gpu),
            _ => None,
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => write!(f, "the CPU"),
            Self::Gpu(index) => write!(f, "cuda:{index}"),
        }
    }
}

/// Tells an array's library that its own current stream will be used, so nothing need be ordered.
struct SameStream;

// SAFETY: it names no stream.
unsafe impl DlpackStream for SameStream {
    fn as_python_arg(&self, _: Python<'_>, device: DLDevice) -> PyResult<StreamArg> {
        let has_streams = device.device_type == DLDeviceType::CUDA;
        Ok(if has_streams { stream::no_sync() } else { stream::none() })
    }

    unsafe fn wait_for_producer(&self, _: DLDevice, _: *mut c_void) -> PyResult<bool> {
        Ok(true)
    }
}

fn span(shape: &[usize], strides: &[isize], element_size: usize) -> Option<Range<isize>> {
    if shape.contains(&0) {
        return Some(0..0);
    }
    let element_size = element_size as isize;
    let mut span = 0..element_size;
    for (&size, &stride) in shape.iter().zip(strides) {
        let reach = (size as isize - 1).checked_mul(stride)?.checked_mul(element_size)?;
        let end = if reach < 0 { &mut span.start } else { &mut span.end };
        *end = end.checked_add(reach)?;
    }
    span.end.checked_sub(span.start).map(|_| span)
}
