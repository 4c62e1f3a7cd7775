//! Device memory of the kernels' own: work lists, softmax states and stages.

use heedful_hal::{
    Device, DeviceError, Memory, View, ViewMut,
    wgpu::{WgpuLimits, WgpuMemory},
};

use super::launch::WgslDevice;

/// Work is cut so that the states, and each stage, need no more than this where it can be.
pub fn scratch_budget(limits: &WgpuLimits) -> usize {
    (32 << 20).min(limits.binding_bytes / 2)
}

/// Device memory that one binding holds, which is allocated and grows when it must.
pub struct Scratch<D: Device>(Option<D::Buffer>);

impl<D: Device> Default for Scratch<D> {
    fn default() -> Self {
        Self(None)
    }
}

impl<D: WgslDevice> Scratch<D> {
    /// Makes room for `bytes`, which hold `what`. It may lose the contents.
    pub fn reserve(&mut self, device: &D, bytes: usize, what: &str) -> Result<(), DeviceError> {
        let limit = device.limits().binding_bytes;
        if bytes > limit {
            let message = format!("{what} take {bytes} bytes, but a binding holds {limit}");
            return Err(DeviceError::Unsupported(message));
        }
        if self.0.is_none() || self.bytes() < bytes {
            self.0 = Some(device.alloc(bytes.next_power_of_two().min(limit))?);
        }
        Ok(())
    }

    pub fn view(&self) -> View<'_, WgpuMemory> {
        View::new(self.0.as_ref().expect("scratch is reserved before it is used"))
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, WgpuMemory> {
        ViewMut::new(self.0.as_mut().expect("scratch is reserved before it is used"))
    }

    pub fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |buffer| buffer.byte_len())
    }
}
