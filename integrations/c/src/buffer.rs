//! Device memory that Heedful allocates.

use std::{ffi::c_void, mem::MaybeUninit, ops::Range};

use heedful::{
    Device,
    dynamic::AnyMemory,
    hal::{View, ViewMut},
};

use crate::{
    pointer::{array, create, given, zeroed_bytes},
    runtime::{AnyRuntime, heedful_runtime},
    status::{destroy, guard, heedful_status},
};

/// Memory on a device. Tensors on wgpu lie in these; elsewhere they may also be your own memory.
pub struct heedful_buffer {
    runtime: AnyRuntime,
    pub(crate) memory: Box<AnyMemory>,
}

/// A range whose end is refused by any view if it would overflow.
pub(crate) fn byte_range(offset: usize, bytes: usize) -> Range<usize> {
    offset..offset.saturating_add(bytes)
}

/// Allocates `bytes` zeroed bytes.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_buffer_create(
    runtime: Option<&heedful_runtime>,
    bytes: usize,
    buffer: Option<&mut MaybeUninit<*mut heedful_buffer>>,
) -> heedful_status {
    create("buffer", buffer, || {
        let runtime = given("runtime", runtime)?.runtime.clone();
        Ok(heedful_buffer { memory: runtime.device().alloc(bytes)?, runtime })
    })
}

/// Work that is still queued on the buffer finishes first.
#[unsafe(no_mangle)]
pub extern "C" fn heedful_buffer_destroy(buffer: Option<Box<heedful_buffer>>) {
    destroy(buffer);
}

/// Copies `bytes` bytes from the host to byte `offset` of the buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_buffer_write(
    buffer: Option<&mut heedful_buffer>,
    offset: usize,
    data: *const c_void,
    bytes: usize,
) -> heedful_status {
    guard(|| {
        let heedful_buffer { runtime, memory } = given("buffer", buffer)?;
        let target = ViewMut::new(&mut **memory).slice(byte_range(offset, bytes))?;
        // SAFETY: the header's rules.
        Ok(runtime.device().write(target, unsafe { array("data", data.cast(), bytes) }?)?)
    })
}

/// Waits for earlier work, then copies `bytes` bytes from byte `offset` of the buffer to the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn heedful_buffer_read(
    buffer: Option<&heedful_buffer>,
    offset: usize,
    data: *mut c_void,
    bytes: usize,
) -> heedful_status {
    guard(|| {
        let heedful_buffer { runtime, memory } = given("buffer", buffer)?;
        let source = View::new(&**memory).slice(byte_range(offset, bytes))?;
        // SAFETY: the header's rules.
        Ok(runtime.device().read(source, unsafe { zeroed_bytes("data", data.cast(), bytes) }?)?)
    })
}
