//! Launches that wait in a caller's encoder, and that a copy from the host would overtake.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::{
    dispatch::Dispatch,
    gpu::Gpu,
    memory::{WgpuMemory, pieces},
};
use crate::{DeviceError, View};

#[derive(Default)]
pub(super) struct Recorded(Mutex<Vec<Waiting>>);

/// wgpu has no callback for a submit, but it does start to map a buffer then. Unmapping that buffer
/// ends its callback at once, where before the submit it does nothing. Neither waits for the GPU.
struct Waiting {
    marker: wgpu::Buffer,
    /// Alive until that callback has run, or has been dropped with its encoder.
    callback: Weak<()>,
    dispatches: Vec<Dispatch>,
}

impl Recorded {
    /// Notes that `dispatches` have been added to `encoder`.
    pub fn add(
        &self,
        gpu: &Gpu,
        encoder: &wgpu::CommandEncoder,
        dispatches: Vec<Dispatch>,
    ) -> Result<(), DeviceError> {
        let descriptor = wgpu::BufferDescriptor {
            label: Some("heedful marker"),
            size: wgpu::MAP_ALIGNMENT,
            usage: wgpu::BufferUsages::MAP_READ,
            mapped_at_creation: false,
        };
        let marker = gpu.guard(0, || gpu.device.create_buffer(&descriptor))?;
        let token = Arc::new(());
        let callback = Arc::downgrade(&token);
        encoder.map_buffer_on_submit(&marker, wgpu::MapMode::Read, .., move |_| drop(token));
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|waiting| waiting.callback.strong_count() > 0);
        all.push(Waiting { marker, callback, dispatches });
        Ok(())
    }

    /// Refuses a write to memory that a launch uses which has not been submitted.
    pub fn check_write(&self, target: View<'_, WgpuMemory>) -> Result<(), DeviceError> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|waiting| {
            waiting.marker.unmap();
            waiting.callback.strong_count() > 0
        });
        let mut dispatches = all.iter().flat_map(|waiting| &waiting.dispatches);
        if dispatches.any(|each| pieces(target).any(|(buffer, bytes)| each.uses(buffer, &bytes))) {
            let message = "recorded work still waits to use this memory: submit its encoder \
                before you refill a plan or write to a tensor that it uses";
            return Err(DeviceError::Invalid(message.into()));
        }
        Ok(())
    }
}
