//! Gathers dispatches into as few submits as their hints allow, or into a thread's recording.

use std::{
    mem,
    sync::{Mutex, MutexGuard, PoisonError},
    thread::{self, ThreadId},
};

use super::{
    dispatch::{Dispatch, Params, Spares},
    gpu::Gpu,
    memory::WgpuMemory,
    program::WgpuProgram,
};
use crate::{DeviceError, Handover, Launch};

/// No more dispatches than this wait for a use. Room for their parameters is made at the start.
const USUAL_BATCH: usize = 256;

pub(super) struct Submitter {
    state: Mutex<State>,
    pub spares: Spares,
}

struct State {
    /// In the queue's order, though not yet in the queue.
    held: Vec<Dispatch>,
    /// The queue orders each write of these before the submit that follows it.
    params: Params,
    recordings: Vec<(ThreadId, Vec<Dispatch>)>,
    /// Whether the caller can submit work too, and so observe a dispatch at any time.
    queue_is_shared: bool,
    submits: u64,
}

impl Submitter {
    pub fn new(gpu: &Gpu) -> Result<Self, DeviceError> {
        let params = gpu.guard(0, || Params::new(gpu, USUAL_BATCH))?;
        let (held, recordings) = Default::default();
        let state = State { held, params, recordings, queue_is_shared: false, submits: 0 };
        Ok(Self { state: Mutex::new(state), spares: Spares::new(gpu)? })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn submits(&self) -> u64 {
        self.state().submits
    }

    pub fn launch(
        &self,
        gpu: &Gpu,
        program: &WgpuProgram,
        launch: Launch<'_, '_, WgpuMemory>,
    ) -> Result<(), DeviceError> {
        self.push(gpu, Dispatch::new(gpu, &self.spares, program, &launch)?, launch.handover)
    }

    pub fn push(
        &self,
        gpu: &Gpu,
        dispatches: impl IntoIterator<Item = Dispatch>,
        handover: Handover,
    ) -> Result<(), DeviceError> {
        let mut state = self.state();
        if let Some(index) = state.recording() {
            state.recordings[index].1.extend(dispatches);
            return Ok(());
        }
        state.held.extend(dispatches);
        let may_wait = match handover {
            Handover::Now => false,
            Handover::WithNext => true,
            Handover::BeforeUse => !state.queue_is_shared && state.held.len() < USUAL_BATCH,
        };
        if may_wait { Ok(()) } else { state.submit(gpu) }
    }

    /// Submits what is held, so that `next`, which goes straight to the queue, keeps its place.
    pub fn flush(&self, gpu: &Gpu, next: &str) -> Result<(), DeviceError> {
        let mut state = self.state();
        state.refuse_if_recording(next)?;
        state.submit(gpu)
    }

    /// Submits what is held, and from now on holds nothing between calls.
    pub fn share_queue(&self, gpu: &Gpu) {
        let mut state = self.state();
        state.queue_is_shared = true;
        if let Err(error) = state.submit(gpu) {
            // There is no one to tell here, and later calls must not go on without that work.
            gpu.faults.lose(error);
        }
    }

    /// Runs `work`, and returns what this thread launched in it rather than submit that.
    pub fn record<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Vec<Dispatch>), DeviceError> {
        /// Ends the recording even if `work` panics.
        struct Recording<'a>(&'a Submitter);
        impl Drop for Recording<'_> {
            fn drop(&mut self) {
                self.0.state().end_recording();
            }
        }

        let mut state = self.state();
        state.refuse_if_recording("another recording")?;
        state.recordings.push((thread::current().id(), Vec::new()));
        drop(state);
        let _recording = Recording(self);
        let result = work();
        let dispatches = self.state().end_recording();
        Ok((result, dispatches))
    }
}

impl State {
    /// Where the current thread's recording is.
    fn recording(&self) -> Option<usize> {
        self.recordings.iter().position(|(thread, _)| *thread == thread::current().id())
    }

    fn end_recording(&mut self) -> Vec<Dispatch> {
        self.recording().map(|index| self.recordings.swap_remove(index).1).unwrap_or_default()
    }

    fn refuse_if_recording(&self, what: &str) -> Result<(), DeviceError> {
        self.recording().map_or(Ok(()), |_| {
            Err(DeviceError::Invalid(format!(
                "{what} cannot be part of a recording: plan and upload before it, and read after"
            )))
        })
    }

    fn submit(&mut self, gpu: &Gpu) -> Result<(), DeviceError> {
        let dispatches = mem::take(&mut self.held);
        if dispatches.is_empty() {
            return Ok(());
        }
        if dispatches.len() > self.params.capacity() {
            self.params =
                gpu.guard(0, || Params::new(gpu, dispatches.len().next_power_of_two()))?;
        }
        self.submits += 1;
        gpu.guard(0, || {
            let mut encoder = gpu.device.create_command_encoder(&Default::default());
            self.params.encode(gpu, &dispatches, &mut encoder);
            gpu.queue.submit([encoder.finish()]);
        })
    }
}
