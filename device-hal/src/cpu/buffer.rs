//! Zeroed, aligned host memory whose allocation can fail.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;

use crate::DeviceError;

/// From this size, memory is mapped: it is then zeroed lazily and may use huge pages.
const MAPPED_FROM_BYTES: usize = 1 << 20;

/// Host memory that starts on a 64-byte boundary, so that no vector load spans two cache lines.
#[derive(Debug)]
pub struct HostBuffer(Storage);

#[derive(Debug)]
enum Storage {
    Heap { lines: Vec<CacheLine>, bytes: usize },
    Mapped(MmapMut),
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

impl HostBuffer {
    /// Allocates `bytes` zeroed bytes.
    pub fn zeroed(bytes: usize) -> Result<Self, DeviceError> {
        let out_of_memory = DeviceError::OutOfMemory { bytes };
        if bytes >= MAPPED_FROM_BYTES {
            let map = MmapMut::map_anon(bytes).map_err(|_| out_of_memory)?;
            // Scattered reads of a large buffer otherwise miss the TLB on every 4 KiB. This is
            // only advice, so a kernel that refuses it is no error.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage);
            return Ok(Self(Storage::Mapped(map)));
        }
        let count = bytes.div_ceil(size_of::<CacheLine>());
        let mut lines = Vec::new();
        lines.try_reserve_exact(count).map_err(|_| out_of_memory)?;
        lines.resize(count, CacheLine::zeroed());
        Ok(Self(Storage::Heap { lines, bytes }))
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::Heap { lines, bytes } => &bytemuck::cast_slice(lines)[..*bytes],
            Storage::Mapped(map) => map,
        }
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Storage::Heap { lines, bytes } => &mut bytemuck::cast_slice_mut(lines)[..*bytes],
            Storage::Mapped(map) => map,
        }
    }
}
