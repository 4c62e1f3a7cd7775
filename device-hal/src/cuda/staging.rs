//! A ring of pinned host memory that every write passes through.
//!
//! A copy from pageable memory may wait for the stream, which would stop an engine from planning
//! one step while the GPU runs the last. Here a write waits only if the GPU is a whole ring behind.

use std::{collections::VecDeque, ffi::c_void, ptr};

use super::{driver::call, queue::Current, sys};
use crate::DeviceError;

const SLOT_BYTES: usize = 256 << 10;
const SLOTS: usize = 32;

#[derive(Default)]
pub(super) struct Staging {
    /// Made as they are first needed, the least recently used first.
    slots: VecDeque<Slot>,
}

struct Slot {
    memory: *mut c_void,
    /// Follows the last copy out of `memory`.
    sent: sys::Event,
}

impl Staging {
    /// # Safety
    ///
    /// `stream` is alive, and as many bytes as `data` has are valid at `to`.
    pub unsafe fn send(
        &mut self,
        current: &Current,
        stream: sys::Stream,
        to: sys::Address,
        data: &[u8],
    ) -> Result<(), DeviceError> {
        for (piece, to) in data.chunks(SLOT_BYTES).zip((to..).step_by(SLOT_BYTES)) {
            if self.slots.len() < SLOTS {
                self.slots.push_back(Slot::new(current)?);
            } else {
                self.slots.rotate_left(1);
            }
            let Slot { memory, sent } = self.slots[self.slots.len() - 1];
            // SAFETY: once the event has passed nothing reads the slot, and the piece fits it.
            unsafe {
                call!(cuEventSynchronize(sent))?;
                ptr::copy_nonoverlapping(piece.as_ptr(), memory.cast(), piece.len());
                call!(cuMemcpyHtoDAsync_v2(to, memory, piece.len(), stream))?;
                call!(cuEventRecord(sent, stream))?;
            }
        }
        Ok(())
    }

    /// Errors are ignored: they mean a lost context, which has taken the memory with it.
    pub fn release(&mut self, _: &Current) {
        for Slot { memory, sent } in self.slots.drain(..) {
            // SAFETY: both are ours, and the last copy out of the memory is waited for.
            unsafe {
                let _ = call!(cuEventSynchronize(sent));
                let _ = call!(cuEventDestroy_v2(sent));
                let _ = call!(cuMemFreeHost(memory));
            }
        }
    }
}

impl Slot {
    fn new(_: &Current) -> Result<Self, DeviceError> {
        let (mut memory, mut sent) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the context is current, and the pointers are to locals.
        unsafe {
            call!(cuEventCreate(&mut sent, sys::EVENT_DISABLE_TIMING))?;
            call!(cuMemAllocHost_v2(&mut memory, SLOT_BYTES))
                .inspect_err(|_| drop(call!(cuEventDestroy_v2(sent))))?;
        }
        Ok(Self { memory, sent })
    }
}
