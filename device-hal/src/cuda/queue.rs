//! A context and a stream, ours or the caller's, which outlive all that was made on them.

use std::{
    ffi::c_void,
    marker::PhantomData,
    ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicPtr, Ordering},
    },
};

use super::{
    driver::{self, Gpu, call},
    staging::Staging,
    sys::{self, Attribute},
};
use crate::DeviceError;

pub(super) struct Queue {
    gpu: Gpu,
    context: sys::Context,
    /// Where work goes now.
    stream: AtomicPtr<c_void>,
    /// Set if we retained the context. It is null until the stream has been made.
    own_stream: Option<sys::Stream>,
    /// Whether memory can be allocated and freed in stream order, without waiting.
    has_pools: bool,
    /// What was dropped while the caller was capturing the stream, when nothing may be freed.
    retired: Mutex<Vec<Resource>>,
    staging: Mutex<Staging>,
}

// SAFETY: the driver's API is thread-safe, and each use makes the context current first.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

pub(super) enum Resource {
    Memory(sys::Address),
    Module(sys::Module),
}

/// Keeps a context current on this thread, and then gives the thread back the one that it had.
pub(super) struct Current(PhantomData<*const ()>);

impl Current {
    /// # Safety
    ///
    /// `context` must be alive.
    unsafe fn push(context: sys::Context) -> Result<Self, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuCtxPushCurrent_v2(context)) }.map(|()| Self(PhantomData))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes `push`, on the same thread.
        let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
    }
}

impl Queue {
    /// A new stream in the GPU's primary context, which CUDA's runtime API uses too.
    pub fn open(gpu: Gpu) -> Result<Self, DeviceError> {
        let (has_pools, mut context) = (has_pools(gpu)?, ptr::null_mut());
        // SAFETY: the pointer is to a local. Dropping the queue releases the context.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, gpu.0)) }?;
        let mut queue = Self::new(gpu, context, ptr::null_mut(), has_pools);
        queue.own_stream = Some(ptr::null_mut());
        let stream = queue.new_stream()?;
        (queue.stream, queue.own_stream) = (stream.into(), Some(stream));
        Ok(queue)
    }

    /// # Safety
    ///
    /// `stream` must belong to `context`, and both must outlive the queue.
    pub unsafe fn borrow(context: sys::Context, stream: sys::Stream) -> Result<Self, DeviceError> {
        if context.is_null() {
            return Err(DeviceError::Invalid("the borrowed context is null".into()));
        }
        let mut gpu = Gpu(0);
        // SAFETY: the caller's promise, and a pointer to a local.
        unsafe {
            let _current = Current::push(context)?;
            call!(cuCtxGetDevice(&mut gpu.0))?;
        }
        Ok(Self::new(gpu, context, stream, has_pools(gpu)?))
    }

    fn new(gpu: Gpu, context: sys::Context, stream: sys::Stream, has_pools: bool) -> Self {
        let (own_stream, retired, staging) = Default::default();
        Self { gpu, context, stream: stream.into(), own_stream, has_pools, retired, staging }
    }

    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    pub fn context(&self) -> sys::Context {
        self.context
    }

    pub fn stream(&self) -> sys::Stream {
        self.stream.load(Ordering::Acquire)
    }

    /// # Safety
    ///
    /// As for [`Cuda::set_stream`](super::Cuda::set_stream).
    pub unsafe fn set_stream(&self, stream: sys::Stream) -> Result<(), DeviceError> {
        let before = self.stream();
        if stream == before {
            return Ok(());
        }
        let current = self.enter()?;
        // A capture may neither wait for work outside it nor be waited for.
        if !is_captured(&current, before)? && !is_captured(&current, stream)? {
            let mut event = ptr::null_mut();
            // SAFETY: both streams are alive, and the wait outlasts the event's destruction.
            unsafe {
                call!(cuEventCreate(&mut event, sys::EVENT_DISABLE_TIMING))?;
                let ordered = call!(cuEventRecord(event, before))
                    .and_then(|()| call!(cuStreamWaitEvent(stream, event, 0)));
                call!(cuEventDestroy_v2(event)).and(ordered)?;
            }
        }
        self.stream.store(stream, Ordering::Release);
        Ok(())
    }

    /// Queues a copy from the host, and has taken `data` when it returns.
    ///
    /// # Safety
    ///
    /// As many bytes must be valid at `to`.
    pub unsafe fn write(&self, to: sys::Address, data: &[u8]) -> Result<(), DeviceError> {
        let current = self.enter_uncaptured("write")?;
        let mut staging = self.staging.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise.
        unsafe { staging.send(&current, self.stream(), to, data) }
    }

    pub fn enter(&self) -> Result<Current, DeviceError> {
        // SAFETY: the context outlives the queue.
        unsafe { Current::push(self.context) }
    }

    /// Enters for an `action` that must not become part of a graph that the caller is capturing.
    pub fn enter_uncaptured(&self, action: &str) -> Result<Current, DeviceError> {
        let current = self.enter()?;
        if is_captured(&current, self.stream())? {
            let message = format!("cannot {action} while the stream is captured: do it before");
            return Err(DeviceError::Invalid(message));
        }
        Ok(current)
    }

    /// A stream that never waits for the default one. The caller destroys it.
    pub fn new_stream(&self) -> Result<sys::Stream, DeviceError> {
        let (_current, mut stream) = (self.enter()?, ptr::null_mut());
        let flags = sys::STREAM_NON_BLOCKING;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut stream, flags)) }.map(|()| stream)
    }

    /// Memory that holds anything, until it is retired. `bytes` is not zero.
    pub fn allocate(&self, _: &Current, bytes: usize) -> Result<sys::Address, DeviceError> {
        let mut address = 0;
        // SAFETY: the context is current, and the pointer is to a local.
        let code = unsafe {
            match self.has_pools {
                true => (driver::api().cuMemAllocAsync)(&mut address, bytes, self.stream()),
                false => (driver::api().cuMemAlloc_v2)(&mut address, bytes),
            }
        };
        match code {
            // The second is the answer to a size that no GPU could have.
            sys::ERROR_OUT_OF_MEMORY | sys::ERROR_INVALID_VALUE => {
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
                        let _ = call!(cuMemFreeAsync(address, self.stream()));
                    }
                    Resource::Memory(address) => {
                        let _ = call!(cuStreamSynchronize(self.stream()));
                        let _ = call!(cuMemFree_v2(address));
                    }
                    Resource::Module(module) => {
                        let _ = call!(cuStreamSynchronize(self.stream()));
                        let _ = call!(cuModuleUnload(module));
                    }
                }
            }
        }
    }
}

pub(super) fn is_captured(_: &Current, stream: sys::Stream) -> Result<bool, DeviceError> {
    let mut status = sys::STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: a queue's streams outlive their use, and the pointer is to a local.
    unsafe { call!(cuStreamIsCapturing(stream, &mut status)) }?;
    Ok(status != sys::STREAM_CAPTURE_STATUS_NONE)
}

fn has_pools(gpu: Gpu) -> Result<bool, DeviceError> {
    Ok(gpu.attribute(Attribute::MemoryPoolsSupported)? != 0)
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.free_retired();
        if let Ok(current) = self.enter() {
            self.staging.get_mut().unwrap_or_else(PoisonError::into_inner).release(&current);
        }
        let Some(stream) = self.own_stream else { return };
        // SAFETY: `open` made the stream and retained the context, and nothing is left on them.
        unsafe {
            if let (false, Ok(_current)) = (stream.is_null(), self.enter()) {
                let _ = call!(cuStreamSynchronize(stream));
                let _ = call!(cuStreamDestroy_v2(stream));
            }
            let _ = call!(cuDevicePrimaryCtxRelease_v2(self.gpu.0));
        }
    }
}
