//! NVRTC, which turns CUDA C++ into an image that the driver can load.

use std::{ffi::CString, ptr};

use super::{
    nvrtc::{self, Api, Nvrtc},
    program::c_string,
};
use crate::DeviceError;

/// Calls NVRTC, and names the function if it fails.
macro_rules! nvrtc {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        match ($api.$function)($($argument),*) {
            0 => Ok(()),
            code => Err(DeviceError::Compile(format!("{} gave {code}", stringify!($function)))),
        }
    };
}

/// Fetches one of a unit's outputs, given the functions for its size and for its bytes.
macro_rules! output {
    ($unit:expr, $size:ident, $get:ident) => {{
        let mut size = 0;
        nvrtc!($unit.api, $size($unit.handle, &mut size))?;
        let mut bytes = vec![0u8; size];
        nvrtc!($unit.api, $get($unit.handle, bytes.as_mut_ptr().cast()))?;
        bytes
    }};
}

pub(super) struct Compiler {
    api: &'static Api,
    /// Its name and version.
    pub name: String,
    options: [String; 3],
    /// NVRTC is older than the GPU, so it stops at PTX and the driver does the rest.
    emits_ptx: bool,
}

impl Compiler {
    pub fn new(Nvrtc { api, version, .. }: &'static Nvrtc, sm: u32) -> Result<Self, DeviceError> {
        let known =
            architectures(api)?.into_iter().filter(|&known| known <= sm).max().unwrap_or(sm);
        let emits_ptx = known != sm;
        let options = [
            format!("--gpu-architecture={}_{known}", if emits_ptx { "compute" } else { "sm" }),
            "--std=c++17".into(),
            // Left to itself the compiler could round one expression differently in two programs.
            "--fmad=false".into(),
        ];
        Ok(Self { api, name: format!("NVRTC {version}"), options, emits_ptx })
    }

    /// Everything besides the source that decides the image.
    pub fn identity(&self) -> impl Iterator<Item = &str> {
        self.options.iter().chain([&self.name]).map(String::as_str)
    }

    pub fn compile(&self, text: &str) -> Result<Vec<u8>, DeviceError> {
        let text = c_string("text", text)?;
        let options = self.options.iter().map(|option| c_string("option", option));
        let options: Vec<CString> = options.collect::<Result<_, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, mut handle) = (self.api, ptr::null_mut());
        let (name, none) = (c"program.cu".as_ptr(), ptr::null());
        // SAFETY: the strings outlive the calls, and each getter is paired with its own size.
        unsafe {
            nvrtc!(api, nvrtcCreateProgram(&mut handle, text.as_ptr(), name, 0, none, none))?;
            let (unit, count) = (Unit { api, handle }, options.len() as i32);
            if let Err(DeviceError::Compile(error)) =
                nvrtc!(api, nvrtcCompileProgram(handle, count, options.as_ptr()))
            {
                let log = output!(unit, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
                let log = String::from_utf8_lossy(&log);
                let log = log.trim_end_matches(['\0', '\n']);
                return Err(DeviceError::Compile(format!("{error}\n{log}")));
            }
            match self.emits_ptx {
                true => Ok(output!(unit, nvrtcGetPTXSize, nvrtcGetPTX)),
                false => Ok(output!(unit, nvrtcGetCUBINSize, nvrtcGetCUBIN)),
            }
        }
    }
}

fn architectures(api: &Api) -> Result<Vec<u32>, DeviceError> {
    let mut count = 0;
    // SAFETY: the list is made as long as NVRTC says.
    unsafe {
        nvrtc!(api, nvrtcGetNumSupportedArchs(&mut count))?;
        let mut list = vec![0u32; count as usize];
        nvrtc!(api, nvrtcGetSupportedArchs(list.as_mut_ptr().cast())).map(|()| list)
    }
}

/// A translation unit inside NVRTC.
struct Unit {
    api: &'static Api,
    handle: nvrtc::Unit,
}

impl Drop for Unit {
    fn drop(&mut self) {
        // SAFETY: the unit was created, and is destroyed once.
        unsafe { (self.api.nvrtcDestroyProgram)(&mut self.handle) };
    }
}
