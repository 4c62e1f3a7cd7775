//! What the emulator counts for tests. Its counts are for the calling thread.

use std::ffi::c_void;

use libloading::Library;

use crate::Outcome;

/// What a piece of work cost.
#[derive(Debug, Clone, Copy)]
pub struct Cost {
    /// Bytes that kernels copied to shared memory: those of Q, K and V.
    pub copied_bytes: u64,
    /// Blocks that copied any.
    pub busy_blocks: u64,
    /// Calls in which a real driver might have waited for the stream.
    pub waits: u64,
}

fn function<F: Copy>(name: &str) -> Outcome<F> {
    // SAFETY: the device has loaded this library, which is never unloaded. Callers give its types.
    Ok(unsafe { *Library::new("libcuda.so")?.get(name)? })
}

pub fn cost_of(work: impl FnOnce() -> Outcome) -> Outcome<Cost> {
    let names = ["emulatorCopiedBytes", "emulatorBusyBlocks", "emulatorWaits"];
    let [bytes, blocks, waits] = names.map(function::<extern "C" fn() -> u64>);
    let counters = [bytes?, blocks?, waits?];
    let before = counters.map(|count| count());
    work()?;
    let [copied_bytes, busy_blocks, waits] = std::array::from_fn(|i| counters[i]() - before[i]);
    Ok(Cost { copied_bytes, busy_blocks, waits })
}

/// The kernels that have been launched or captured on a stream that is alive.
pub fn launches(stream: *mut c_void) -> Outcome<u64> {
    Ok(function::<extern "C" fn(*mut c_void) -> u64>("emulatorLaunches")?(stream))
}

/// Whether `stream` last waited for `other`.
pub fn follows(stream: *mut c_void, other: *mut c_void) -> Outcome<bool> {
    type Follows = extern "C" fn(*mut c_void, *mut c_void) -> bool;
    Ok(function::<Follows>("emulatorFollows")?(stream, other))
}

/// Calls a function of the driver that takes up to two words, and gives its status.
pub fn call(name: &str, first: *mut c_void, second: *mut c_void) -> Outcome<i32> {
    Ok(function::<extern "C" fn(*mut c_void, *mut c_void) -> i32>(name)?(first, second))
}
