//! A kernel's source, and the kernel once it is loaded.

use std::{ffi::CString, fmt, ptr, sync::Arc};

use super::{
    driver::call,
    limits::CudaLimits,
    queue::{Queue, Resource},
    sys,
};
use crate::DeviceError;

const MAX_THREADS: u32 = 1024;

/// One kernel in CUDA C++, which includes no headers.
///
/// The kernel takes a pointer for each view of a [`Launch`](crate::Launch), inputs first, and then
/// the parameter block by value. Multiplies and adds are fused only where it says `fmaf`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CudaSource {
    /// The translation unit.
    pub text: String,
    /// The name of its `extern "C" __global__` function.
    pub entry: String,
    /// Threads in a block, along x.
    pub threads: u32,
    /// A block's dynamic shared memory.
    pub shared_bytes: usize,
}

impl CudaSource {
    /// A kernel that needs no shared memory.
    pub fn new(text: impl Into<String>, entry: impl Into<String>, threads: u32) -> Self {
        Self { text: text.into(), entry: entry.into(), threads, shared_bytes: 0 }
    }

    /// Gives each block dynamic shared memory.
    #[must_use]
    pub fn with_shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    pub(super) fn check(&self, limits: &CudaLimits) -> Result<(), DeviceError> {
        let Self { entry, threads, shared_bytes, .. } = self;
        if !(1..=MAX_THREADS).contains(threads) {
            return Err(DeviceError::Invalid(format!(
                "{entry} has {threads} threads, but must have from 1 to {MAX_THREADS}"
            )));
        }
        if *shared_bytes > limits.shared_bytes {
            return Err(DeviceError::Unsupported(format!(
                "{entry} needs {shared_bytes} bytes of shared memory, but this GPU has {}",
                limits.shared_bytes
            )));
        }
        Ok(())
    }
}

/// A kernel that is loaded on one [`Cuda`](super::Cuda) device.
pub struct CudaProgram {
    queue: Arc<Queue>,
    module: sys::Module,
    function: sys::Function,
    pub(super) threads: u32,
    pub(super) shared_bytes: u32,
}

// SAFETY: the handles never change, and the driver's API is thread-safe.
unsafe impl Send for CudaProgram {}
// SAFETY: as above.
unsafe impl Sync for CudaProgram {}

impl CudaProgram {
    /// Loads what the compiler made of `source`.
    pub(super) fn load(
        queue: &Arc<Queue>,
        source: &CudaSource,
        image: Vec<u8>,
    ) -> Result<Self, DeviceError> {
        let entry = c_string("entry", &source.entry)?;
        let (_current, mut module) = (queue.enter()?, ptr::null_mut());
        // SAFETY: the image is whole: it comes from NVRTC, or has matched its checksum on disk.
        unsafe { call!(cuModuleLoadData(&mut module, image.as_ptr().cast())) }?;
        let mut program = Self {
            queue: Arc::clone(queue),
            module,
            function: ptr::null_mut(),
            threads: source.threads,
            shared_bytes: source.shared_bytes as u32,
        };
        let shared = sys::FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded. Asking for the function also ends its lazy loading.
        unsafe {
            call!(cuModuleGetFunction(&mut program.function, module, entry.as_ptr()))?;
            call!(cuFuncSetAttribute(program.function, shared, source.shared_bytes as i32))?;
        }
        Ok(program)
    }

    pub(super) fn function_on(&self, queue: &Arc<Queue>) -> Result<sys::Function, DeviceError> {
        if Arc::ptr_eq(&self.queue, queue) {
            return Ok(self.function);
        }
        Err(DeviceError::Invalid("the program was compiled by another CUDA device".into()))
    }
}

pub(super) fn c_string(field: &str, text: &str) -> Result<CString, DeviceError> {
    CString::new(text).map_err(|error| {
        let at = error.nul_position();
        DeviceError::Invalid(format!("a program's {field} has a zero byte at {at}"))
    })
}

impl Drop for CudaProgram {
    fn drop(&mut self) {
        // SAFETY: the module was loaded on this queue, and we are its only owner.
        unsafe { self.queue.retire(Resource::Module(self.module)) };
    }
}

impl fmt::Debug for CudaProgram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaProgram({} threads, {} shared bytes)", self.threads, self.shared_bytes)
    }
}
