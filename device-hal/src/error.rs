//! What can go wrong on a device, and the ways in which every crate reports it.

use std::{fmt::Display, io::Write};

use strum::VariantArray;
use tracing::subscriber::NoSubscriber;

/// A failure of a device, or a request that it cannot honour.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The device, its driver or its compiler is absent. The text says what to install.
    #[error("{0}")]
    Missing(String),
    /// The device works, but cannot do what was asked.
    #[error("{0}")]
    Unsupported(String),
    /// The request is malformed, such as a range that lies outside its buffer.
    #[error("{0}")]
    Invalid(String),
    /// An allocation failed.
    #[error("the device is out of memory: it could not allocate {bytes} bytes")]
    OutOfMemory {
        /// The size of the request.
        bytes: usize,
    },
    /// The compiler refused a program. The text is its log.
    #[error("a program failed to compile: {0}")]
    Compile(String),
    /// The driver reported a fault, or the device was lost.
    #[error("the device failed: {0}")]
    Failed(String),
}

/// Makes room in `vec` for `more` elements. Where `Vec::reserve` would abort, this is an error.
#[inline]
pub fn reserve<T>(vec: &mut Vec<T>, more: usize) -> Result<(), DeviceError> {
    let bytes = vec.len().saturating_add(more).saturating_mul(size_of::<T>());
    vec.try_reserve(more).map_err(|_| DeviceError::OutOfMemory { bytes })
}

/// The variant that is displayed as `name`, in any letter case. The error lists them all.
pub fn by_name<T: VariantArray + Display + Copy>(
    field: &str,
    name: &str,
) -> Result<T, DeviceError> {
    let names = || T::VARIANTS.iter().map(T::to_string);
    let index = names().position(|known| known.eq_ignore_ascii_case(name)).ok_or_else(|| {
        let known = Vec::from_iter(names()).join(", ");
        DeviceError::Invalid(format!("{field} is {name:?}, but must be one of {known}"))
    })?;
    Ok(T::VARIANTS[index])
}

/// Warns through `tracing`, or on standard error in a program that has no subscriber.
pub fn warn(message: impl Display) {
    if tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
        // A closed standard error is no reason to fail.
        let _ = writeln!(std::io::stderr(), "heedful: warning: {message}");
    } else {
        tracing::warn!("{message}");
    }
}
