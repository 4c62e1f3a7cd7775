//! NVRTC, which turns CUDA C++ into an image that the driver can load.

use std::{ffi::CString, ptr, sync::LazyLock};

use cudarc::nvrtc::sys;

use super::{
    driver::{Version, is_present},
    program::c_string,
};
use crate::DeviceError;

/// Calls NVRTC, and names the function if it fails.
macro_rules! nvrtc {
    ($function:ident($($argument:expr),*)) => {
        sys::$function($($argument),*).result().map_err(|error| {
            DeviceError::Compile(format!("{} gave {:?}", stringify!($function), error.0))
        })
    };
}

/// Fetches one of a unit's outputs, given the functions for its size and for its bytes.
macro_rules! output {
    ($unit:expr, $size:ident, $get:ident) => {{
        let mut size = 0;
        nvrtc!($size($unit.0, &mut size))?;
        let mut bytes = vec![0u8; size];
        nvrtc!($get($unit.0, bytes.as_mut_ptr().cast()))?;
        bytes
    }};
}

pub(super) struct Compiler {
    /// Its name and version.
    pub name: String,
    options: [String; 3],
    /// NVRTC is older than the GPU, so it stops at PTX and the driver does the rest.
    emits_ptx: bool,
}

impl Compiler {
    pub fn new(sm: u32, driver: Version) -> Result<Self, DeviceError> {
        let version = load()?;
        if version < Version::OLDEST || version.major > driver.major {
            return Err(DeviceError::Missing(format!(
                "NVRTC is {version} and the driver has CUDA {driver}: put NVRTC {} first on the \
                 library path",
                driver.major
            )));
        }
        let known = architectures()?.into_iter().filter(|&known| known <= sm).max().unwrap_or(sm);
        let emits_ptx = known != sm;
        let options = [
            format!("--gpu-architecture={}_{known}", if emits_ptx { "compute" } else { "sm" }),
            "--std=c++17".into(),
            // Left to itself the compiler could round one expression differently in two programs.
            "--fmad=false".into(),
        ];
        Ok(Self { name: format!("NVRTC {version}"), options, emits_ptx })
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
        let (mut handle, name) = (ptr::null_mut(), c"program.cu".as_ptr());
        // SAFETY: the strings outlive the calls, and each getter is paired with its own size.
        unsafe {
            nvrtc!(nvrtcCreateProgram(
                &mut handle,
                text.as_ptr(),
                name,
                0,
                ptr::null(),
                ptr::null()
            ))?;
            let unit = Unit(handle);
            if let Err(error) =
                sys::nvrtcCompileProgram(handle, options.len() as i32, options.as_ptr()).result()
            {
                let log = output!(unit, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
                let log = String::from_utf8_lossy(&log);
                let log = log.trim_end_matches(['\0', '\n']);
                return Err(DeviceError::Compile(format!("{:?}\n{log}", error.0)));
            }
            match self.emits_ptx {
                true => Ok(output!(unit, nvrtcGetPTXSize, nvrtcGetPTX)),
                false => Ok(output!(unit, nvrtcGetCUBINSize, nvrtcGetCUBIN)),
            }
        }
    }
}

fn load() -> Result<Version, DeviceError> {
    static PRESENT: LazyLock<bool> = LazyLock::new(|| is_present!(cudarc::nvrtc::sys));
    if !*PRESENT {
        let message = "libnvrtc was not found: install CUDA 12 or 13, or `pip install \
                       nvidia-cuda-nvrtc`, and put its folder on the library path";
        return Err(DeviceError::Missing(message.into()));
    }
    let mut version = Version { major: 0, minor: 0 };
    // SAFETY: the library is present, and every release has this function.
    unsafe { nvrtc!(nvrtcVersion(&mut version.major, &mut version.minor)) }.map(|()| version)
}

fn architectures() -> Result<Vec<u32>, DeviceError> {
    let mut count = 0;
    // SAFETY: the list is made as long as NVRTC says.
    unsafe {
        nvrtc!(nvrtcGetNumSupportedArchs(&mut count))?;
        let mut list = vec![0u32; count as usize];
        nvrtc!(nvrtcGetSupportedArchs(list.as_mut_ptr().cast())).map(|()| list)
    }
}

/// A translation unit inside NVRTC.
struct Unit(sys::nvrtcProgram);

impl Drop for Unit {
    fn drop(&mut self) {
        // SAFETY: the unit was created, and is destroyed once.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}
