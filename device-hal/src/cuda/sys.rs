//! The part of `cuda.h` that we use.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::library::library;

pub type Address = u64;
pub type Context = *mut c_void;
pub type Event = *mut c_void;
pub type Function = *mut c_void;
pub type Graph = *mut c_void;
pub type GraphExec = *mut c_void;
pub type Module = *mut c_void;
pub type Stream = *mut c_void;

pub const SUCCESS: c_int = 0;
pub const ERROR_INVALID_VALUE: c_int = 1;
pub const ERROR_OUT_OF_MEMORY: c_int = 2;
pub const ERROR_STREAM_CAPTURE_IMPLICIT: c_int = 906;

pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
pub const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
pub const STREAM_CAPTURE_STATUS_NONE: c_int = 0;
pub const STREAM_NON_BLOCKING: c_uint = 1;

#[derive(Debug, Clone, Copy)]
#[repr(i32)]
pub enum Attribute {
    MultiprocessorCount = 16,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    MaxSharedMemoryPerBlockOptin = 97,
    MemoryPoolsSupported = 115,
}

library! {
    /// The driver's API.
    Driver {
        cuInit(c_uint);
        cuDriverGetVersion(*mut c_int);
        cuGetErrorString(c_int, *mut *const c_char);

        cuDeviceGet(*mut c_int, c_int);
        cuDeviceGetAttribute(*mut c_int, Attribute, c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGetName(*mut c_char, c_int, c_int);
        cuDeviceTotalMem_v2(*mut usize, c_int);

        cuDevicePrimaryCtxRetain(*mut Context, c_int);
        cuDevicePrimaryCtxRelease_v2(c_int);
        cuCtxGetDevice(*mut c_int);
        cuCtxPushCurrent_v2(Context);
        cuCtxPopCurrent_v2(*mut Context);

        cuStreamCreate(*mut Stream, c_uint);
        cuStreamDestroy_v2(Stream);
        cuStreamSynchronize(Stream);
        cuStreamWaitEvent(Stream, Event, c_uint);
        cuEventCreate(*mut Event, c_uint);
        cuEventDestroy_v2(Event);
        cuEventRecord(Event, Stream);
        cuEventSynchronize(Event);

        cuMemAlloc_v2(*mut Address, usize);
        cuMemAllocAsync(*mut Address, usize, Stream);
        cuMemAllocHost_v2(*mut *mut c_void, usize);
        cuMemFree_v2(Address);
        cuMemFreeAsync(Address, Stream);
        cuMemFreeHost(*mut c_void);
        cuMemcpyDtoDAsync_v2(Address, Address, usize, Stream);
        cuMemcpyDtoHAsync_v2(*mut c_void, Address, usize, Stream);
        cuMemcpyHtoDAsync_v2(Address, *const c_void, usize, Stream);
        cuMemsetD8Async(Address, u8, usize, Stream);

        cuModuleLoadData(*mut Module, *const c_void);
        cuModuleGetFunction(*mut Function, Module, *const c_char);
        cuModuleUnload(Module);
        cuFuncSetAttribute(Function, c_int, c_int);
        cuLaunchKernel(
            Function, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Stream,
            *mut *mut c_void, *mut *mut c_void
        );

        cuStreamBeginCapture_v2(Stream, c_int);
        cuStreamEndCapture(Stream, *mut Graph);
        cuStreamIsCapturing(Stream, *mut c_int);
        cuGraphInstantiateWithFlags(*mut GraphExec, Graph, u64);
        cuGraphLaunch(GraphExec, Stream);
        cuGraphDestroy(Graph);
        cuGraphExecDestroy(GraphExec);
    }
}
