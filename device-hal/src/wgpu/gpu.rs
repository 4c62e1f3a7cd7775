//! wgpu's handles. Its errors, which it would panic on or keep to itself, become results here.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
};

use pollster::block_on;
use wgpu::ErrorFilter;

use super::limits::WgpuLimits;
use crate::DeviceError;

/// The handles that every part of the device works with.
pub(super) struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub limits: WgpuLimits,
    pub faults: Faults,
    pub params_layout: wgpu::BindGroupLayout,
}

/// Why the device was lost, once it has been.
#[derive(Default)]
pub(super) struct Faults(Arc<OnceLock<String>>);

impl Faults {
    /// Takes over the device's callback, so this is not for a device that the caller owns.
    pub fn watching(device: &wgpu::Device) -> Self {
        let faults = Self::default();
        let reason = Arc::clone(&faults.0);
        device.set_device_lost_callback(move |kind, message| {
            reason.get_or_init(|| format!("{kind:?} {message}"));
        });
        faults
    }

    /// Notes that the device is lost, and returns the error that every later call gets.
    pub fn lose(&self, reason: impl ToString) -> DeviceError {
        let reason = self.0.get_or_init(|| reason.to_string());
        DeviceError::Failed(format!("it was lost ({})", reason.trim()))
    }

    fn check(&self) -> Result<(), DeviceError> {
        self.0.get().map_or(Ok(()), |reason| Err(self.lose(reason)))
    }
}

impl Gpu {
    /// Runs `calls` to wgpu, which ask for `bytes` of memory, and reports what they raised.
    ///
    /// Error scopes belong to a thread, so a caller's own errors and handler are not disturbed.
    pub(super) fn guard<T>(
        &self,
        bytes: usize,
        calls: impl FnOnce() -> T,
    ) -> Result<T, DeviceError> {
        self.faults.check()?;
        let [validation, internal, memory] =
            [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
                .map(|filter| self.device.push_error_scope(filter));
        let result = calls();
        // A failed allocation makes every use of it invalid too, so it is reported first.
        let errors = [memory, internal, validation].map(|scope| block_on(scope.pop()));
        self.faults.check()?;
        match errors.into_iter().flatten().next() {
            None => Ok(result),
            Some(wgpu::Error::OutOfMemory { .. }) => Err(DeviceError::OutOfMemory { bytes }),
            Some(wgpu::Error::Internal { description, .. }) => {
                Err(DeviceError::Failed(one_line(&description)))
            }
            Some(wgpu::Error::Validation { description, .. }) => {
                Err(DeviceError::Invalid(one_line(&description)))
            }
        }
    }

    /// Waits for everything that has been submitted.
    pub(super) fn wait(&self) -> Result<(), DeviceError> {
        // wgpu panics if the driver reports a lost device during the wait.
        let poll = AssertUnwindSafe(|| self.device.poll(wgpu::PollType::wait_indefinitely()));
        match catch_unwind(poll) {
            Ok(Ok(_)) => self.faults.check(),
            Ok(Err(error)) => Err(DeviceError::Failed(error.to_string())),
            Err(_) => Err(self.faults.lose("the driver failed during a wait")),
        }
    }
}

fn one_line(description: &str) -> String {
    description.split_whitespace().collect::<Vec<_>>().join(" ")
}
