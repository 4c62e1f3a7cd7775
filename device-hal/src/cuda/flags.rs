//! Words in which kernels report bad input that only the GPU can see.
//!
//! They lie in pinned host memory, which the GPU addresses as the host does. So the host can look
//! at them as often as it likes, with no call to the driver and no wait.

use std::{
    ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use super::{
    driver::{Current, call},
    sys,
};
use crate::DeviceError;

#[derive(Default)]
pub(super) struct Flags(Mutex<Vec<Flag>>);

struct Flag {
    word: *mut AtomicU64,
    describe: fn(u64) -> String,
}

impl Flags {
    pub fn add(&self, _: &Current, describe: fn(u64) -> String) -> Result<u64, DeviceError> {
        let mut memory = ptr::null_mut();
        // SAFETY: the context is current, and the driver aligns the memory for any type.
        let word = unsafe {
            call!(cuMemAllocHost_v2(&mut memory, size_of::<AtomicU64>()))?;
            memory.cast::<AtomicU64>().write(AtomicU64::new(0));
            memory.cast()
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(Flag { word, describe });
        Ok(word.expose_provenance() as u64)
    }

    /// Lowers the first flag that is raised, and says what it meant.
    pub fn check(&self) -> Result<(), DeviceError> {
        for flag in &*self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: the word lives until `release`.
            let word = unsafe { &*flag.word };
            // Only a raised flag is written, so that one being raised just now is not lost.
            if word.load(Ordering::Relaxed) != 0 {
                return Err(DeviceError::Invalid((flag.describe)(word.swap(0, Ordering::Relaxed))));
            }
        }
        Ok(())
    }

    /// Errors are ignored: they mean a lost context, which has taken the memory with it.
    ///
    /// # Safety
    ///
    /// `stream` is alive, and follows all the work that may raise a flag.
    pub unsafe fn release(&mut self, _: &Current, stream: sys::Stream) {
        for flag in self.0.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..) {
            // SAFETY: the caller's promise, and the memory is ours.
            unsafe {
                let _ = call!(cuStreamSynchronize(stream));
                let _ = call!(cuMemFreeHost(flag.word.cast()));
            }
        }
    }
}
