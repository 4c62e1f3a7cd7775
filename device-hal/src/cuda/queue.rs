//! A context and a stream, ours or the caller's, which outlive all that was made on them.

use std::{
    cell::Cell,
    ffi::c_void,
    ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, AtomicPtr, Ordering},
    },
};

use super::{
    driver::{self, Current, Gpu, call},
    flags::Flags,
    staging::Staging,
    sys::{self, Attribute},
};
use crate::DeviceError;

thread_local! {
    /// The queue whose launches this thread is recording, and the stream that takes them.
    pub(super) static RECORDING: Cell<Option<(*const Queue, sys::Stream)>> = const { Cell::new(None) };
}

pub(super) struct Queue {
    gpu: Gpu,
    context: sys::Context,
    /// Where work goes now.
    stream: AtomicPtr<c_void>,
    /// The stream that lives as long as the queue. If it is ours, it is null until it is made.
    home: sys::Stream,
    /// Whether we retained the context and made that stream.
    is_ours: bool,
    /// Follows the work on the last stream that was left, unless that was being captured.
    last_work: AtomicPtr<c_void>,
    /// Whether no stream has yet been made to wait for that.
    is_between_streams: AtomicBool,
    /// Whether memory can be allocated and freed in stream order, without waiting.
    has_pools: bool,
    /// What was dropped between streams or during a capture, when nothing may be freed.
    retired: Mutex<Vec<Resource>>,
    staging: Mutex<Staging>,
    pub flags: Flags,
}

// SAFETY: the driver's API is thread-safe, and each use makes the context current first.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

pub(super) enum Resource {
    Memory(sys::Address),
    Module(sys::Module),
}

impl Queue {
    /// A new stream in the GPU's primary context, which CUDA's runtime API uses too.
    pub fn open(gpu: Gpu) -> Result<Self, DeviceError> {
        let (has_pools, mut context) = (has_pools(gpu)?, ptr::null_mut());
        // SAFETY: the pointer is to a local. Dropping the queue releases the context.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, gpu.0)) }?;
        let mut queue = Self::new(gpu, context, ptr::null_mut(), has_pools);
        queue.is_ours = true;
        queue.home = queue.new_stream()?;
        queue.stream = queue.home.into();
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
        Self {
            gpu,
            context,
            stream: stream.into(),
            home: stream,
            is_ours: false,
            last_work: AtomicPtr::default(),
            is_between_streams: AtomicBool::default(),
            has_pools,
            retired: Mutex::default(),
            staging: Mutex::default(),
            flags: Flags::default(),
        }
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

    pub fn recording_stream(&self) -> Option<sys::Stream> {
        RECORDING.get().filter(|&(recorded, _)| ptr::eq(recorded, self)).map(|(_, stream)| stream)
    }

    /// # Safety
    ///
    /// As for [`Cuda::set_stream`](super::Cuda::set_stream).
    pub unsafe fn set_stream(&self, stream: sys::Stream) -> Result<(), DeviceError> {
        if !self.is_between_streams.load(Ordering::Acquire) {
            if stream == self.stream() {
                return Ok(());
            }
            self.leave_stream()?;
        }
        self.stream.store(stream, Ordering::Release);
        drop(self.enter()?);
        self.free_retired();
        Ok(())
    }

    /// Notes where the stream's work ends, so that the stream itself is never needed again.
    pub fn leave_stream(&self) -> Result<(), DeviceError> {
        let current = self.enter();
        let left = self.stream.swap(self.home, Ordering::AcqRel);
        self.is_between_streams.store(true, Ordering::Release);
        let current = current?;
        // A capture may neither wait for work outside it nor be waited for.
        if is_captured(&current, left)? {
            return Ok(());
        }
        let mut event = self.last_work.load(Ordering::Acquire);
        // SAFETY: the stream is still alive, and the event is the queue's own.
        unsafe {
            if event.is_null() {
                call!(cuEventCreate(&mut event, sys::EVENT_DISABLE_TIMING))?;
                self.last_work.store(event, Ordering::Release);
            }
            call!(cuEventRecord(event, left))
        }
    }

    fn follow_last_work(&self, current: &Current) -> Result<(), DeviceError> {
        if self.is_between_streams.load(Ordering::Acquire) {
            let (stream, event) = (self.stream(), self.last_work.load(Ordering::Acquire));
            if !event.is_null() && !is_captured(current, stream)? {
                // SAFETY: both are alive.
                unsafe { call!(cuStreamWaitEvent(stream, event, 0)) }?;
            }
            self.is_between_streams.store(false, Ordering::Release);
        }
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
        let current = unsafe { Current::push(self.context) }?;
        self.follow_last_work(&current)?;
        Ok(current)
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
        // The caller may be capturing a stream that we know nothing of.
        if !self.is_between_streams.load(Ordering::Acquire) {
            self.free_retired();
        }
    }

    /// Errors are ignored: they mean a lost context, which the next call reports.
    fn free_retired(&self) {
        let mut retired = self.retired.lock().unwrap_or_else(PoisonError::into_inner);
        if retired.is_empty() {
            return;
        }
        let Ok(_current) = self.enter_uncaptured("free") else { return };
        for resource in retired.drain(..) {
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
    match unsafe { (driver::api().cuStreamIsCapturing)(stream, &mut status) } {
        // Work on the default stream would join the capture of any stream that blocks with it.
        sys::ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
        code => driver::check("cuStreamIsCapturing", code)
            .map(|()| status != sys::STREAM_CAPTURE_STATUS_NONE),
    }
}

fn has_pools(gpu: Gpu) -> Result<bool, DeviceError> {
    Ok(gpu.attribute(Attribute::MemoryPoolsSupported)? != 0)
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.free_retired();
        if let Ok(current) = self.enter() {
            self.staging.get_mut().unwrap_or_else(PoisonError::into_inner).release(&current);
            let (stream, event) = (self.stream(), *self.last_work.get_mut());
            // SAFETY: these are the queue's own, and nothing else is left of what was made on it.
            unsafe {
                self.flags.release(&current, stream);
                if !event.is_null() {
                    let _ = call!(cuEventDestroy_v2(event));
                }
                if self.is_ours && !self.home.is_null() {
                    let _ = call!(cuStreamSynchronize(self.home));
                    let _ = call!(cuStreamDestroy_v2(self.home));
                }
            }
        }
        if self.is_ours {
            // SAFETY: `open` retained the context.
            let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.gpu.0)) };
        }
    }
}
