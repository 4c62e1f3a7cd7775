//! Finding the CUDA driver, asking it about a GPU, and turning its codes into errors.

use std::{
    ffi::{CStr, c_int},
    fmt, ptr,
    sync::LazyLock,
};

use cudarc::driver::{DriverError, sys};

use crate::DeviceError;

/// Calls the driver, and names the function if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::cuda::driver::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use call;

pub(super) fn check(function: &str, code: sys::CUresult) -> Result<(), DeviceError> {
    code.result().map_err(|error| DeviceError::Failed(format!("{function}: {}", describe(error))))
}

fn describe(error: DriverError) -> String {
    let text = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
    format!("{text} ({:?})", error.0)
}

/// A release of the driver's API or of NVRTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub major: c_int,
    pub minor: c_int,
}

impl Version {
    /// The oldest that has every function we call. cudarc panics at a missing one.
    pub const OLDEST: Self = Self { major: 12, minor: 0 };
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Whether one of cudarc's `sys` modules can load its library, which it panics without.
///
/// cudarc has the probe only if the host program lets it load libraries at run time. The glob
/// then shadows ours; otherwise the library was linked, and so is present.
macro_rules! is_present {
    ($($module:ident)::+) => {{
        #[allow(dead_code)]
        unsafe fn is_culib_present() -> bool {
            true
        }
        {
            #[allow(unused_imports)]
            use $($module)::+::*;
            // SAFETY: this runs the initialisers of NVIDIA's library, as any use of it must.
            unsafe { is_culib_present() }
        }
    }};
}
pub(super) use is_present;

/// Loads and starts the driver, once. Nothing else may call the driver until this has succeeded.
pub(super) fn start() -> Result<Version, DeviceError> {
    static STARTED: LazyLock<Result<Version, DeviceError>> = LazyLock::new(|| {
        let missing = |message: String| Err(DeviceError::Missing(message));
        if !is_present!(cudarc::driver::sys) {
            return missing("libcuda was not found: install NVIDIA's driver, 525 or later".into());
        }
        let mut number = 0;
        // SAFETY: the library is present, and every release has these two functions.
        let started = unsafe {
            sys::cuInit(0).result().and_then(|()| sys::cuDriverGetVersion(&mut number).result())
        };
        if let Err(error) = started {
            return missing(format!("the CUDA driver did not start: {}", describe(error)));
        }
        let (version, oldest) =
            (Version { major: number / 1000, minor: number % 1000 / 10 }, Version::OLDEST);
        if version < oldest {
            return missing(format!("the driver has CUDA {version}, but {oldest} is the oldest"));
        }
        Ok(version)
    });
    STARTED.clone()
}

/// A GPU that the started driver has named.
#[derive(Debug, Clone, Copy)]
pub(super) struct Gpu(pub sys::CUdevice);

impl Gpu {
    pub fn at(index: usize) -> Result<Self, DeviceError> {
        let (mut count, mut device) = (0, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        let Some(ordinal) = c_int::try_from(index).ok().filter(|&ordinal| ordinal < count) else {
            let message = format!("the GPU's index is {index}, but the CUDA driver sees {count}");
            return Err(DeviceError::Missing(message));
        };
        // SAFETY: as above.
        unsafe { call!(cuDeviceGet(&mut device, ordinal)) }?;
        Ok(Self(device))
    }

    pub fn attribute(self, attribute: sys::CUdevice_attribute) -> Result<u32, DeviceError> {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.0)) }?;
        Ok(value as u32)
    }

    pub fn name(self) -> Result<String, DeviceError> {
        let mut name = [0u8; 256];
        // SAFETY: the driver writes no more than it is told to, which leaves the last zero.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.0)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn memory_bytes(self) -> Result<usize, DeviceError> {
        let mut bytes = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceTotalMem_v2(&mut bytes, self.0)) }?;
        Ok(bytes)
    }
}

/// Whether the driver knows this host memory, and so would copy from it after returning.
pub(super) fn is_pinned(data: &[u8]) -> bool {
    let mut memory_type = 0u32;
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let (answer, address) = (ptr::from_mut(&mut memory_type).cast(), data.as_ptr() as u64);
    // SAFETY: this attribute is one `u32`, and the address is only looked up.
    unsafe { sys::cuPointerGetAttribute(answer, attribute, address) }.result().is_ok()
}
