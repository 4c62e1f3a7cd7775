//! Finding the CUDA driver, asking it about a GPU, and turning its codes into errors.

use std::{
    ffi::{CStr, c_int},
    marker::PhantomData,
    ptr,
    sync::LazyLock,
};

use super::{
    library::Version,
    sys::{self, Attribute, Driver},
};
use crate::DeviceError;

/// The first is what the linker would take, and the last what the driver's installer leaves.
const NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

/// Calls the driver, and names the function if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::cuda::driver::check(
            stringify!($function),
            ($crate::cuda::driver::api().$function)($($argument),*),
        )
    };
}
pub(super) use call;

/// The first library that starts. The toolkit's stub never does, and since it answers to both
/// names, it is closed before the next is opened.
static STARTED: LazyLock<Result<(Driver, Version), String>> = LazyLock::new(|| {
    let missing = Err("libcuda was not found: install NVIDIA's driver, 525 or later".into());
    NAMES.iter().fold(missing, |found, name| {
        // SAFETY: these are the names of NVIDIA's driver.
        found.or_else(|why| unsafe { Driver::open(name.as_ref()) }.map_or(Err(why), initialize))
    })
});

fn initialize(driver: Driver) -> Result<(Driver, Version), String> {
    let oldest = Version::OLDEST;
    let mut number = 0;
    // SAFETY: the pointer is to a local.
    let codes = unsafe { [(driver.cuInit)(0), (driver.cuDriverGetVersion)(&mut number)] };
    if let Some(&code) = codes.iter().find(|&&code| code != sys::SUCCESS) {
        return Err(format!("the CUDA driver did not start: {}", describe(&driver, code)));
    }
    let version = Version { major: number / 1000, minor: number % 1000 / 10 };
    if version < oldest {
        return Err(format!("the driver has CUDA {version}, but {oldest} is the oldest"));
    }
    Ok((driver, version))
}

/// Loads and starts the driver, once. Nothing else may call the driver until this has succeeded.
pub(super) fn start() -> Result<Version, DeviceError> {
    STARTED.as_ref().map(|&(_, version)| version).map_err(|why| DeviceError::Missing(why.clone()))
}

pub(super) fn api() -> &'static Driver {
    &STARTED.as_ref().expect("every handle comes from a driver that has started").0
}

pub(super) fn check(function: &str, code: c_int) -> Result<(), DeviceError> {
    match code {
        sys::SUCCESS => Ok(()),
        code => Err(DeviceError::Failed(format!("{function}: {}", describe(api(), code)))),
    }
}

fn describe(driver: &Driver, code: c_int) -> String {
    let mut text = ptr::null();
    // SAFETY: the driver gives a static string if it knows the code.
    let text = unsafe {
        let is_known = (driver.cuGetErrorString)(code, &mut text) == sys::SUCCESS;
        if is_known { CStr::from_ptr(text) } else { c"unknown" }
    };
    format!("{} (CUDA error {code})", text.to_string_lossy())
}

/// A GPU that the started driver has named.
#[derive(Debug, Clone, Copy)]
pub(super) struct Gpu(pub c_int);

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

    pub fn attribute(self, attribute: Attribute) -> Result<u32, DeviceError> {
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

/// Keeps a context current on this thread, and then gives the thread back the one that it had.
pub(super) struct Current(PhantomData<*const ()>);

impl Current {
    /// # Safety
    ///
    /// `context` must be alive.
    pub unsafe fn push(context: sys::Context) -> Result<Self, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuCtxPushCurrent_v2(context)) }.map(|()| Self(PhantomData))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes `push`, on the same thread.
        let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
    }
}
