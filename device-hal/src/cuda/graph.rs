//! Launches that are recorded once, and replayed with one call to the driver.

use std::{fmt, ptr, sync::Arc};

use super::{
    device::Cuda,
    driver::call,
    queue::{Queue, RECORDING},
    sys,
};
use crate::DeviceError;

/// The launches that [`Cuda::capture`] recorded: their programs, addresses and parameters.
pub struct CudaGraph {
    queue: Arc<Queue>,
    executable: sys::GraphExec,
}

// SAFETY: a graph may move between threads. It is used by one at a time, through `&mut`.
unsafe impl Send for CudaGraph {}
// SAFETY: a shared reference reaches nothing.
unsafe impl Sync for CudaGraph {}

impl Cuda {
    /// Records the launches that `record` makes on this device and thread, without running them.
    ///
    /// Everything else, such as a write or another thread's launch, happens at once as usual. To
    /// put kernels of your own in the same graph, lend the device your stream and capture that.
    pub fn capture<E: From<DeviceError>>(
        &self,
        record: impl FnOnce() -> Result<(), E>,
    ) -> Result<CudaGraph, E> {
        let recording = Recording::begin(&self.queue)?;
        record()?;
        Ok(recording.finish()?)
    }
}

impl CudaGraph {
    /// Queues the recorded launches on the device's stream. They read memory as it is by then.
    ///
    /// # Safety
    ///
    /// None of the checks that came before the launches is repeated. So every program and buffer
    /// that they used must still be alive, and making the same calls now would have to be accepted.
    /// For attention that means: keep the plans and tensors, and refill a plan only with batches
    /// whose tokens, pages and slots lie inside the recorded tensors.
    pub unsafe fn replay(&mut self) -> Result<(), DeviceError> {
        if self.queue.recording_stream().is_some() {
            return Err(DeviceError::Invalid("cannot replay a graph during a capture".into()));
        }
        self.queue.flags.check()?;
        let _current = self.queue.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(cuGraphLaunch(self.executable, self.queue.stream())) }
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        if let Ok(_current) = self.queue.enter() {
            // SAFETY: we own the graph, and the driver lets queued replays finish first.
            let _ = unsafe { call!(cuGraphExecDestroy(self.executable)) };
        }
    }
}

impl fmt::Debug for CudaGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaGraph").finish_non_exhaustive()
    }
}

/// A capture in progress, which an error or a panic ends cleanly.
///
/// It has a stream of its own, since the default stream cannot be captured, and since other
/// threads must be able to go on using the device's.
struct Recording<'a> {
    queue: &'a Arc<Queue>,
    stream: sys::Stream,
    is_open: bool,
}

impl<'a> Recording<'a> {
    fn begin(queue: &'a Arc<Queue>) -> Result<Self, DeviceError> {
        if RECORDING.get().is_some() {
            return Err(DeviceError::Invalid("this thread is already capturing a graph".into()));
        }
        let (_current, stream) = (queue.enter()?, queue.new_stream()?);
        let mut recording = Self { queue, stream, is_open: false };
        let mode = sys::STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is new and ours.
        unsafe { call!(cuStreamBeginCapture_v2(stream, mode)) }?;
        recording.is_open = true;
        RECORDING.set(Some((Arc::as_ptr(queue), stream)));
        Ok(recording)
    }

    fn finish(mut self) -> Result<CudaGraph, DeviceError> {
        let _current = self.queue.enter()?;
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        self.is_open = false;
        // SAFETY: the capture is open, and the executable does not need the graph once it is made.
        unsafe {
            call!(cuStreamEndCapture(self.stream, &mut graph))?;
            let made = call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            let _ = call!(cuGraphDestroy(graph));
            made.map(|()| CudaGraph { queue: Arc::clone(self.queue), executable })
        }
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        RECORDING.set(None);
        let (Ok(_current), mut graph) = (self.queue.enter(), ptr::null_mut()) else { return };
        // SAFETY: the stream is ours, and so is the graph of an abandoned capture.
        unsafe {
            if self.is_open && call!(cuStreamEndCapture(self.stream, &mut graph)).is_ok() {
                let _ = call!(cuGraphDestroy(graph));
            }
            let _ = call!(cuStreamDestroy_v2(self.stream));
        }
    }
}
