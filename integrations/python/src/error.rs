//! Heedful's errors as ordinary Python exceptions.

use std::collections::TryReserveError;

use heedful::{Error, hal::DeviceError};
use pyo3::{
    PyErr,
    exceptions::{PyMemoryError, PyNotImplementedError, PyOSError, PyRuntimeError, PyValueError},
};

pub type Result<T> = std::result::Result<T, Exception>;

/// A Python exception that `?` can make from either side's errors.
pub struct Exception(PyErr);

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error {
            Error::Invalid(_) => PyValueError::new_err(message),
            Error::Unsupported(_) => PyNotImplementedError::new_err(message),
            Error::File { .. } => PyOSError::new_err(message),
            Error::Device(DeviceError::OutOfMemory { .. }) => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<DeviceError> for Exception {
    fn from(error: DeviceError) -> Self {
        Error::from(error).into()
    }
}

impl From<TryReserveError> for Exception {
    fn from(error: TryReserveError) -> Self {
        Self(PyMemoryError::new_err(error.to_string()))
    }
}

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Exception> for PyErr {
    fn from(Exception(error): Exception) -> Self {
        error
    }
}

/// Raises `ValueError` with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(pyo3::exceptions::PyValueError::new_err(format!($($message)+)).into());
        }
    };
}
pub(crate) use require;
