//! A context and a stream, ours or the caller's, which outlive all that was made on them.

use std::{
    marker::PhantomData,
    ptr,
    sync::{Mutex, PoisonError},
};

use cudarc::driver::sys::{self, CUdevice_attribute::*};

use super::driver::{self, Gpu, call};
use crate::DeviceError;

pub(super) struct Queue {
    gpu: Gpu,
    context: sys::CUcontext,
    stream: sys::CUstream,
    is_borrowed: bool,
    /// Whether memory can be allocated and freed in stream order, without waiting.
    has_pools: bool,
    /// What was dropped while the caller was capturing the stream, when nothing may be freed.
    retired: Mutex<Vec<Resource>>,
}

// SAFETY: the driver's API is thread-safe, and each use makes the context current first.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

pub(super) enum Resource {
    Memory(sys::CUdeviceptr),
    Module(sys::CUmodule),
}

/// Keeps a context current on this thread, and then gives the thread back the one that it had.
pub(super) struct Current(PhantomData<*const ()>);

impl Current {
    /// # Safety
    ///
    /// `context` must be alive.
    unsafe fn push(context: sys::CUcontext) -> Result<Self, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuCtxPushCurrent_v2(context)) }.map(|()| Self(PhantomData))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes `push`, on the same thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    }
}

impl Queue {
    /// A new stream in the GPU's primary context, which CUDA's runtime API uses too.
    pub fn open(gpu: Gpu) -> Result<Self, DeviceError> {
        let has_pools = has_pools(gpu)?;
        let (mut context, stream, retired) = (ptr::null_mut(), ptr::null_mut(), Mutex::default());
        // SAFETY: the pointer is to a local. Dropping the queue releases the context.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, gpu.0)) }?;
        let mut queue = Self { gpu, context, stream, is_borrowed: false, has_pools, retired };
        queue.stream = queue.new_stream()?;
        Ok(queue)
    }

    /// # Safety
    ///
    /// `stream` must belong to `context`, and both must outlive the queue.
    pub unsafe fn borrow(
        context: sys::CUcontext,
        stream: sys::CUstream,
    ) -> Result<Self, DeviceError> {
        if context.is_null() {
            return Err(DeviceError::Invalid("the borrowed context is null".into()));
        }
        let mut gpu = Gpu(0);
        // SAFETY: the caller's promise, and a pointer to a local.
        unsafe {
            let _current = Current::push(context)?;
            call!(cuCtxGetDevice(&mut gpu.0))?;
        }
        let (has_pools, retired) = (has_pools(gpu)?, Mutex::default());
        Ok(Self { gpu, context, stream, is_borrowed: true, has_pools, retired })
    }

    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    pub fn context(&self) -> sys::CUcontext {
        self.context
    }

    pub fn stream(&self) -> sys::CUstream {
        self.stream
    }

    pub fn enter(&self) -> Result<Current, DeviceError> {
        // SAFETY: the context outlives the queue.
        unsafe { Current::push(self.context) }
    }

    /// Enters for an `action` that must not become part of a graph that the caller is capturing.
    pub fn enter_uncaptured(&self, action: &str) -> Result<Current, DeviceError> {
        let current = self.enter()?;
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream outlives the queue, and the pointer is to a local.
        unsafe { call!(cuStreamIsCapturing(self.stream, &mut status)) }?;
        if status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            let message = format!("cannot {action} while the stream is captured: do it before");
            return Err(DeviceError::Invalid(message));
        }
        Ok(current)
    }

    /// A stream that never waits for the default one. The caller destroys it.
    pub fn new_stream(&self) -> Result<sys::CUstream, DeviceError> {
        let (_current, mut stream) = (self.enter()?, ptr::null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut stream, flags)) }.map(|()| stream)
    }

    /// Memory that holds anything, until it is retired. `bytes` is not zero.
    pub fn allocate(&self, _: &Current, bytes: usize) -> Result<sys::CUdeviceptr, DeviceError> {
        let mut address = 0;
        // SAFETY: the context is current, and the pointer is to a local.
        let code = unsafe {
            match self.has_pools {
                true => sys::cuMemAllocAsync(&mut address, bytes, self.stream),
                false => sys::cuMemAlloc_v2(&mut address, bytes),
            }
        };
        match code {
            // The second is the answer to a size that no GPU could have.
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY | sys::CUresult::CUDA_ERROR_INVALID_VALUE => {
                Err(DeviceError::OutOfMemory { bytes })
            }
            code => driver::check("cuMemAlloc", code).map(|()| address),
        }
    }

    /// Frees `resource` after the work that is queued so far.
    ///
    /// # Safety
    ///
    /// It was made on this queue, and is neither used nor retired again.
    pub unsafe fn retire(&self, resource: Resource) {
        self.retired.lock().unwrap_or_else(PoisonError::into_inner).push(resource);
        self.free_retired();
    }

    /// Errors are ignored: they mean a lost context, which the next call reports.
    fn free_retired(&self) {
        let Ok(_current) = self.enter_uncaptured("free") else { return };
        for resource in self.retired.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            // SAFETY: only queued work can still use the resource, and each arm comes after it.
            unsafe {
                match resource {
                    Resource::Memory(address) if self.has_pools => {
                        sys::cuMemFreeAsync(address, self.stream);
                    }
                    Resource::Memory(address) => {
                        sys::cuStreamSynchronize(self.stream);
                        sys::cuMemFree_v2(address);
                    }
                    Resource::Module(module) => {
                        sys::cuStreamSynchronize(self.stream);
                        sys::cuModuleUnload(module);
                    }
                }
            }
        }
    }
}

fn has_pools(gpu: Gpu) -> Result<bool, DeviceError> {
    Ok(gpu.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0)
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.free_retired();
        if self.is_borrowed {
            return;
        }
        // SAFETY: `open` made the stream and retained the context, and nothing is left on them.
        unsafe {
            if let (false, Ok(_current)) = (self.stream.is_null(), self.enter()) {
                sys::cuStreamSynchronize(self.stream);
                sys::cuStreamDestroy_v2(self.stream);
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.gpu.0);
        }
    }
}
