//! GPU memory, ours or the caller's.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use super::{
    driver::call,
    queue::{Queue, Resource},
};
use crate::{DeviceError, Memory};

/// A range of GPU memory.
pub struct CudaMemory {
    address: u64,
    bytes: usize,
    /// Set if we allocated it. Ownership lies here, not in the buffer, since safe code can swap
    /// two of these.
    owner: Option<Arc<Queue>>,
}

/// Memory that a [`Cuda`](super::Cuda) device allocated. No other device accepts it.
#[derive(Debug)]
pub struct CudaBuffer(CudaMemory);

impl CudaMemory {
    /// Borrows `bytes` bytes from the `CUdeviceptr` `address`, and never frees them.
    ///
    /// # Safety
    ///
    /// The range must be valid in the context of each device that it is given to, until the work
    /// queued on it is done. Until then nothing may write to it, or read what that work writes,
    /// except in the order of the device's stream. A range that is an output of a launch must not
    /// overlap another view of that launch.
    pub unsafe fn from_raw(address: u64, bytes: usize) -> Self {
        Self { address, bytes, owner: None }
    }

    /// The `CUdeviceptr` of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Another device's memory may lie on another GPU, and is freed in another stream's order.
    pub(super) fn check_owner(&self, queue: &Arc<Queue>) -> Result<(), DeviceError> {
        if self.owner.as_ref().is_none_or(|owner| Arc::ptr_eq(owner, queue)) {
            return Ok(());
        }
        Err(DeviceError::Invalid("the buffer was allocated by another CUDA device".into()))
    }
}

impl CudaBuffer {
    pub(super) fn zeroed(queue: &Arc<Queue>, bytes: usize) -> Result<Self, DeviceError> {
        if bytes == 0 {
            return Ok(Self(CudaMemory { address: 0, bytes, owner: None }));
        }
        let current = queue.enter_uncaptured("allocate")?;
        let address = queue.allocate(&current, bytes)?;
        let buffer = Self(CudaMemory { address, bytes, owner: Some(Arc::clone(queue)) });
        // SAFETY: the range has just been allocated on this stream.
        unsafe { call!(cuMemsetD8Async(address, 0, bytes, queue.stream())) }?;
        Ok(buffer)
    }
}

impl Memory for CudaMemory {
    fn byte_len(&self) -> usize {
        self.bytes
    }
}

impl Drop for CudaMemory {
    fn drop(&mut self) {
        if let Some(queue) = &self.owner {
            // SAFETY: this queue allocated the memory, and we are its only owner.
            unsafe { queue.retire(Resource::Memory(self.address)) };
        }
    }
}

impl Deref for CudaBuffer {
    type Target = CudaMemory;

    fn deref(&self) -> &CudaMemory {
        &self.0
    }
}

impl DerefMut for CudaBuffer {
    fn deref_mut(&mut self) -> &mut CudaMemory {
        &mut self.0
    }
}

impl fmt::Debug for CudaMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaMemory({} bytes at {:#x})", self.bytes, self.address)
    }
}
