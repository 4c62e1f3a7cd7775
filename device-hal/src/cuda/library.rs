//! NVIDIA's libraries are opened at run time, so that building needs no toolkit and one binary
//! serves CUDA 12 and 13.
//!
//! The few functions that we call are declared here rather than taken from cudarc. That crate fixes
//! a CUDA version when it is built, either by a feature that clashes with a host program's own
//! choice, or by asking nvcc and failing at a version that it does not know.

use std::{ffi::c_int, fmt};

/// Declares a struct that holds a library and its functions, each of which returns a status code.
macro_rules! library {
    ($(#[$doc:meta])* $name:ident { $($function:ident($($argument:ty),*);)+ }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub(super) struct $name {
            $(pub $function: unsafe extern "system" fn($($argument),*) -> std::ffi::c_int,)+
            _library: libloading::Library,
        }

        impl $name {
            /// # Safety
            ///
            /// This runs the library's initialisers, and trusts it to be what its name says.
            pub unsafe fn open(path: &std::ffi::OsStr) -> Result<Self, libloading::Error> {
                // SAFETY: the caller's promise, and the signatures are those of NVIDIA's headers.
                unsafe {
                    let library = libloading::Library::new(path)?;
                    Ok(Self { $($function: *library.get(stringify!($function))?,)+ _library: library })
                }
            }
        }
    };
}
pub(super) use library;

/// A release of the driver's API or of NVRTC.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub major: c_int,
    pub minor: c_int,
}

impl Version {
    /// The oldest that the kernels are written for.
    pub const OLDEST: Self = Self { major: 12, minor: 0 };
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
