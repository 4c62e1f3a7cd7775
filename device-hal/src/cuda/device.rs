//! The device itself.

use std::{
    ffi::c_void,
    fmt, ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use super::{
    compiler::Compiler,
    disk_cache::{self, DiskCache},
    driver::call,
    limits::CudaLimits,
    memory::{CudaBuffer, CudaMemory},
    program::{CudaProgram, CudaSource},
    queue::{self, Queue},
};
use crate::{Device, DeviceError, DeviceInfo, Launch, View, ViewMut};

/// The most views that one launch takes.
const MAX_VIEWS: usize = 31;

/// An NVIDIA GPU of compute capability 8.0 or later. All its work goes to one stream.
pub struct Cuda {
    pub(super) queue: Arc<Queue>,
    pub(super) info: DeviceInfo,
    pub(super) limits: CudaLimits,
    pub(super) compiler: Compiler,
    pub(super) disk_cache: Option<DiskCache>,
    pub(super) disk_hits: AtomicU64,
}

impl Cuda {
    /// The `CUcontext` that the device works in.
    pub fn raw_context(&self) -> *mut c_void {
        self.queue.context()
    }

    /// The `CUstream` that the device queues its work on.
    pub fn raw_stream(&self) -> *mut c_void {
        self.queue.stream()
    }

    /// Queues all later work on this `CUstream`, as `cublasSetStream` does. Null is the default one.
    ///
    /// Buffers, programs and plans stay valid, and work stays in order: the new stream is made to
    /// wait for the old one. The host never waits, and the same stream again costs nothing.
    ///
    /// # Safety
    ///
    /// `stream` must belong to the device's context. It must live until it is
    /// [left](Self::leave_stream) or another is set, or until the device and all its buffers,
    /// programs and graphs are gone. No other thread may be using the device, now or when the
    /// stream is left. If either stream is being captured the two cannot be ordered here, so the
    /// caller must have ordered them.
    pub unsafe fn set_stream(&self, stream: *mut c_void) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.set_stream(stream) }
    }

    /// Stops using the stream that was [set](Self::set_stream), which may then be destroyed.
    ///
    /// Later work still waits for what was queued on it, whether that goes to the next stream that
    /// is set or to the one that the device was opened with.
    pub fn leave_stream(&self) -> Result<(), DeviceError> {
        self.queue.leave_stream()
    }

    /// The address of a new 64-bit word, in which a kernel reports bad input that only it can see.
    ///
    /// The word starts at zero and lives as long as the device. Once a kernel has stored anything
    /// else, the next [`check_flags`](Self::check_flags), `sync`, `read` or replay of a graph
    /// clears it, and fails with what `describe` makes of it.
    pub fn flag(&self, describe: fn(u64) -> String) -> Result<u64, DeviceError> {
        self.queue.flags.add(&self.queue.enter_uncaptured("allocate")?, describe)
    }

    /// Fails if a kernel that has already run raised a [`flag`](Self::flag). It never waits.
    pub fn check_flags(&self) -> Result<(), DeviceError> {
        self.queue.flags.check()
    }

    /// Whether the caller is capturing the device's stream, so that only launches can be queued.
    pub fn is_captured(&self) -> Result<bool, DeviceError> {
        queue::is_captured(&self.queue.enter()?, self.queue.stream())
    }

    fn address(&self, view: View<'_, CudaMemory>) -> Result<u64, DeviceError> {
        view.memory().check_owner(&self.queue)?;
        Ok(view.memory().address() + view.byte_range().start as u64)
    }

    /// The address of a view that `bytes` bytes are copied to or from.
    fn copy_address(&self, view: View<'_, CudaMemory>, bytes: usize) -> Result<u64, DeviceError> {
        if view.byte_len() != bytes {
            let message = format!("cannot copy {bytes} bytes with a range of {}", view.byte_len());
            return Err(DeviceError::Invalid(message));
        }
        self.address(view)
    }
}

impl Device for Cuda {
    type Source = CudaSource;
    type Program = CudaProgram;
    type Memory = CudaMemory;
    type Buffer = CudaBuffer;
    type Limits = CudaLimits;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn limits(&self) -> &CudaLimits {
        &self.limits
    }

    fn alloc(&self, bytes: usize) -> Result<CudaBuffer, DeviceError> {
        CudaBuffer::zeroed(&self.queue, bytes)
    }

    fn write(&self, target: ViewMut<'_, CudaMemory>, data: &[u8]) -> Result<(), DeviceError> {
        let address = self.copy_address(target.as_view(), data.len())?;
        if data.is_empty() {
            return Ok(());
        }
        // SAFETY: the range is valid, and as long as the data.
        unsafe { self.queue.write(address, data) }
    }

    fn read(&self, source: View<'_, CudaMemory>, data: &mut [u8]) -> Result<(), DeviceError> {
        let address = self.copy_address(source, data.len())?;
        let _current = self.queue.enter_uncaptured("read")?;
        let stream = self.queue.stream();
        // SAFETY: both ranges are valid and equally long, and the copy ends before the borrow.
        unsafe {
            if !data.is_empty() {
                call!(cuMemcpyDtoHAsync_v2(data.as_mut_ptr().cast(), address, data.len(), stream))?;
            }
            call!(cuStreamSynchronize(stream))?;
        }
        self.check_flags()
    }

    fn copy_within(
        &self,
        memory: ViewMut<'_, CudaMemory>,
        bytes: usize,
        copies: &[(usize, usize)],
    ) -> Result<(), DeviceError> {
        let at = |start: usize| {
            self.address(memory.as_view().slice(start..start.saturating_add(bytes))?)
        };
        let copies = copies.iter().map(|&(from, to)| Ok((at(from)?, at(to)?)));
        let copies: Vec<_> = copies.collect::<Result<_, DeviceError>>()?;
        let (_current, stream) = (self.queue.enter_uncaptured("copy")?, self.queue.stream());
        copies.into_iter().filter(|_| bytes > 0).try_for_each(|(from, to)| {
            // SAFETY: both ranges lie within the view.
            unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, stream)) }
        })
    }

    fn compile(&self, source: &CudaSource) -> Result<CudaProgram, DeviceError> {
        source.check(&self.limits)?;
        let key = disk_cache::key(self.compiler.identity().chain([source.text.as_str()]));
        let cached = self.disk_cache.as_ref().and_then(|cache| cache.load(&key));
        if let Some(Ok(program)) = cached.map(|image| CudaProgram::load(&self.queue, source, image))
        {
            self.disk_hits.fetch_add(1, Ordering::Relaxed);
            return Ok(program);
        }
        let image = self.compiler.compile(&source.text)?;
        if let Some(Err(error)) = self.disk_cache.as_ref().map(|cache| cache.store(&key, &image)) {
            crate::warn(format!("a compiled CUDA program could not be cached: {error}"));
        }
        CudaProgram::load(&self.queue, source, image)
    }

    unsafe fn launch(
        &self,
        program: &CudaProgram,
        launch: Launch<'_, '_, CudaMemory>,
    ) -> Result<(), DeviceError> {
        let Launch { grid: [x, y, z], inputs, outputs, params, .. } = launch;
        let function = program.function_on(&self.queue)?;
        let count = inputs.len() + outputs.len();
        if count > MAX_VIEWS {
            let message = format!("a launch has {count} views, but {MAX_VIEWS} fit");
            return Err(DeviceError::Invalid(message));
        }
        let mut addresses = [0; MAX_VIEWS];
        let views = inputs.iter().copied().chain(outputs.iter().map(ViewMut::as_view));
        for (address, view) in addresses.iter_mut().zip(views) {
            *address = self.address(view)?;
        }
        if x == 0 || y == 0 || z == 0 {
            return Ok(());
        }
        let mut arguments = [params.as_ptr().cast_mut().cast::<c_void>(); MAX_VIEWS + 1];
        for (argument, address) in arguments.iter_mut().zip(&mut addresses[..count]) {
            *argument = ptr::from_mut(address).cast();
        }

        let _current = self.queue.enter()?;
        let stream = self.queue.recording_stream().unwrap_or(self.queue.stream());
        let (threads, shared) = (program.threads, program.shared_bytes);
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller vouches for the program on these arguments, which the driver copies.
        unsafe {
            call!(cuLaunchKernel(
                function, x, y, z, threads, 1, 1, shared, stream, arguments, extra
            ))
        }
    }

    fn sync(&self) -> Result<(), DeviceError> {
        let _current = self.queue.enter_uncaptured("sync")?;
        // SAFETY: the stream lives as long as the queue.
        unsafe { call!(cuStreamSynchronize(self.queue.stream())) }?;
        self.check_flags()
    }

    fn disk_hits(&self) -> u64 {
        self.disk_hits.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cuda").field("name", &self.info.name).field("limits", &self.limits).finish()
    }
}
