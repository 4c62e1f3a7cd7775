//! What a CPU program is, and what each of its blocks is given.

use crate::View;

/// The most outputs that one launch may have.
pub(super) const MAX_OUTPUTS: usize = 4;

/// A CPU program: a function that rustc has already specialised, and the workspace that it needs.
#[derive(Debug, Clone, Copy)]
pub struct CpuSource {
    pub(super) entry: unsafe fn(Block<'_>),
    pub(super) workspace_bytes: usize,
}

impl CpuSource {
    /// A program that calls `entry` once for each block of the grid.
    pub fn new(entry: unsafe fn(Block<'_>), workspace_bytes: usize) -> Self {
        Self { entry, workspace_bytes }
    }
}

/// A [`CpuSource`] whose workspace has been set aside.
#[derive(Debug, Clone, Copy)]
pub struct CpuProgram(pub(super) CpuSource);

/// One block of a launch. Blocks are handed out in order, so put the longest first.
#[derive(Debug)]
pub struct Block<'a> {
    /// The block's place in the grid.
    pub index: [u32; 3],
    /// The launch's inputs.
    pub inputs: &'a [View<'a>],
    /// The launch's outputs, which other blocks are writing too.
    pub outputs: &'a [SharedOutput],
    /// The launch's parameters.
    pub params: &'a [u8],
    /// This block's alone, like a GPU's shared memory: 64-byte aligned, and holding anything.
    pub workspace: &'a mut [u8],
}

/// An output that all blocks of a launch write, each to bytes of its own.
#[derive(Debug, Clone, Copy)]
pub struct SharedOutput(*mut [u8]);

// SAFETY: this is only an address. `Device::launch` obliges whoever writes through it to keep to
// bytes that no other block touches.
unsafe impl Send for SharedOutput {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedOutput {}

impl SharedOutput {
    pub(super) fn new(bytes: &mut [u8]) -> Self {
        Self(bytes)
    }

    /// The output's bytes, valid until the block returns.
    pub fn as_ptr(&self) -> *mut [u8] {
        self.0
    }
}
