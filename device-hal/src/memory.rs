//! Borrowed byte ranges of device memory.

use std::{fmt, ops::Range};

use crate::DeviceError;

/// Bytes that a device can address, whoever owns them.
///
/// It is to [`Device::Buffer`](crate::Device::Buffer) what `[u8]` is to `Vec<u8>`, and on the
/// host it is `[u8]`. Borrowing it gives device memory Rust's aliasing rules.
///
/// # Duties
///
/// The trait is safe to implement, but every check of bounds rests on it. The device must be able
/// to reach all [`byte_len`](Self::byte_len) bytes for as long as the value is borrowed, and while
/// it is borrowed mutably no other value may reach any of them. So a constructor that takes an
/// address must be `unsafe`.
pub trait Memory: Send + Sync + 'static {
    /// The size in bytes, which must not change while the memory is borrowed.
    fn byte_len(&self) -> usize;

    /// The bytes, if the host can read them in place. It lets small tensors' values be checked.
    fn on_host(&self) -> Option<&[u8]> {
        None
    }
}

impl Memory for [u8] {
    fn byte_len(&self) -> usize {
        self.len()
    }

    fn on_host(&self) -> Option<&[u8]> {
        Some(self)
    }
}

/// A range of device memory that is only read. It always lies within its memory.
pub struct View<'a, M: Memory + ?Sized = [u8]> {
    memory: &'a M,
    offset: usize,
    len: usize,
}

/// A range of device memory that may be written. It always lies within its memory.
pub struct ViewMut<'a, M: Memory + ?Sized = [u8]> {
    memory: &'a mut M,
    offset: usize,
    len: usize,
}

impl<'a, M: Memory + ?Sized> View<'a, M> {
    /// Views all of `memory`.
    pub fn new(memory: &'a M) -> Self {
        Self { memory, offset: 0, len: memory.byte_len() }
    }

    /// Narrows the view to `bytes`, counted from its start.
    pub fn slice(self, bytes: Range<usize>) -> Result<Self, DeviceError> {
        check_range(&bytes, self.len)?;
        Ok(Self { offset: self.offset + bytes.start, len: bytes.len(), ..self })
    }

    /// The whole memory that this is a range of.
    pub fn memory(&self) -> &'a M {
        self.memory
    }

    /// Where the view lies in [`memory`](Self::memory).
    pub fn byte_range(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    /// The size in bytes.
    pub fn byte_len(&self) -> usize {
        self.len
    }
}

impl<'a, M: Memory + ?Sized> ViewMut<'a, M> {
    /// Views all of `memory`.
    pub fn new(memory: &'a mut M) -> Self {
        Self { offset: 0, len: memory.byte_len(), memory }
    }

    /// Narrows the view to `bytes`, counted from its start.
    pub fn slice(self, bytes: Range<usize>) -> Result<Self, DeviceError> {
        check_range(&bytes, self.len)?;
        Ok(Self { offset: self.offset + bytes.start, len: bytes.len(), ..self })
    }

    /// The same range for a shorter time, so that this view can be used again.
    pub fn reborrow(&mut self) -> ViewMut<'_, M> {
        ViewMut { memory: self.memory, offset: self.offset, len: self.len }
    }

    /// The whole memory that this is a range of, and where in it the range lies.
    pub fn into_parts(self) -> (&'a mut M, Range<usize>) {
        (self.memory, self.offset..self.offset + self.len)
    }

    /// The same range, read-only.
    pub fn as_view(&self) -> View<'_, M> {
        View { memory: self.memory, offset: self.offset, len: self.len }
    }

    /// The size in bytes.
    pub fn byte_len(&self) -> usize {
        self.len
    }
}

impl<'a> View<'a> {
    /// The bytes of a view of host memory.
    pub fn bytes(&self) -> &'a [u8] {
        &self.memory[self.byte_range()]
    }
}

impl ViewMut<'_> {
    /// The bytes of a view of host memory.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.offset..self.offset + self.len]
    }
}

fn check_range(bytes: &Range<usize>, len: usize) -> Result<(), DeviceError> {
    if bytes.start <= bytes.end && bytes.end <= len {
        return Ok(());
    }
    Err(DeviceError::Invalid(format!("bytes {bytes:?} lie outside a view of {len} bytes")))
}

impl<M: Memory + ?Sized> Clone for View<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M: Memory + ?Sized> Copy for View<'_, M> {}

impl<M: Memory + ?Sized> fmt::Debug for View<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("View").field(&self.byte_range()).finish()
    }
}

impl<M: Memory + ?Sized> fmt::Debug for ViewMut<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ViewMut").field(&self.as_view().byte_range()).finish()
    }
}
