//! Dividing a block's workspace into its buffers.

use bytemuck::Pod;

use super::lookahead::LINE_BYTES;

/// The part of a block's workspace that has not been handed out.
pub struct Workspace<'a> {
    /// `None` while buffers are only being measured.
    rest: Option<&'a mut [u8]>,
    taken: usize,
}

impl<'a> Workspace<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { rest: Some(bytes), taken: 0 }
    }

    /// The bytes that `carve` takes. The buffers that it is given here are empty.
    pub fn measure(carve: impl FnOnce(&mut Self)) -> usize {
        let mut workspace = Self { rest: None, taken: 0 };
        carve(&mut workspace);
        workspace.taken
    }

    /// A buffer that starts a cache line, and holds whatever the last block left there.
    pub fn take<T: Pod>(&mut self, len: usize) -> &'a mut [T] {
        let bytes = len * size_of::<T>();
        let lines = bytes.next_multiple_of(LINE_BYTES);
        self.taken += lines;
        let Some(rest) = &mut self.rest else { return &mut [] };
        let buffer = rest.split_off_mut(..lines).expect("the program measured its workspace");
        bytemuck::cast_slice_mut(&mut buffer[..bytes])
    }
}
