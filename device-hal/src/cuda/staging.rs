//! A ring of pinned host memory that every write passes through.
//!
//! A copy from pageable memory may wait for the stream, which would stop an engine from planning
//! one step while the GPU runs the last. Here a write waits only if the GPU is a whole ring behind.

use std::{ffi::c_void, ptr};

use super::{
    driver::{Current, call},
    sys,
};
use crate::DeviceError;

const SLOT_BYTES: usize = 256 << 10;
const SLOTS: usize = 32;

#[derive(Default)]
pub(super) struct Staging {
    /// Null until the first write. Pinning memory may stall the GPU, so it is done only once.
    memory: *mut c_void,
    /// For each slot that has been used, the event that follows the last copy out of it.
    sent: Vec<sys::Event>,
    next: usize,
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
            let (memory, sent) = self.next_slot(current)?;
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

    /// The memory and the event of the slot that was used longest ago.
    fn next_slot(&mut self, _: &Current) -> Result<(*mut c_void, sys::Event), DeviceError> {
        let (slot, mut made) = (self.next, ptr::null_mut());
        if self.memory.is_null() {
            // SAFETY: the context is current, and the pointer is to a local.
            unsafe { call!(cuMemAllocHost_v2(&mut made, SLOTS * SLOT_BYTES)) }?;
            self.memory = made;
        }
        if slot == self.sent.len() {
            // SAFETY: as above.
            unsafe { call!(cuEventCreate(&mut made, sys::EVENT_DISABLE_TIMING)) }?;
            self.sent.push(made);
        }
        self.next = (slot + 1) % SLOTS;
        Ok((self.memory.wrapping_byte_add(slot * SLOT_BYTES), self.sent[slot]))
    }

    /// Errors are ignored: they mean a lost context, which has taken the memory with it.
    pub fn release(&mut self, _: &Current) {
        let Self { memory, sent, .. } = std::mem::take(self);
        // SAFETY: all of these are ours, and the last copies out of the memory are waited for.
        unsafe {
            for event in sent {
                let _ = call!(cuEventSynchronize(event));
                let _ = call!(cuEventDestroy_v2(event));
            }
            if !memory.is_null() {
                let _ = call!(cuMemFreeHost(memory));
            }
        }
    }
}
