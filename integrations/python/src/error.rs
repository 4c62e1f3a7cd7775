//! Heedful's errors as ordinary Python exceptions.

use heedful::{Error, hal::DeviceError};
use pyo3::{
    PyErr,
    exceptions::{
        PyMemoryError, PyNotImplementedError, PyOSError, PyRuntimeError, PyTypeError, PyValueError,
    },
};

pub type Result<T> = std::result::Result<T, Exception>;

/// An error of either side. Only Python's own need the GIL to be read.
#[derive(Debug, thiserror::Error)]
pub enum Exception {
    #[error(transparent)]
    Heedful(#[from] Error),
    #[error("{0}")]
    Type(String),
    #[error("a Python exception")]
    Python(#[from] PyErr),
}

impl From<DeviceError> for Exception {
    fn from(error: DeviceError) -> Self {
        Self::Heedful(error.into())
    }
}

impl From<Exception> for PyErr {
    fn from(exception: Exception) -> Self {
        let error = match exception {
            Exception::Heedful(error) => error,
            Exception::Type(message) => return PyTypeError::new_err(message),
            Exception::Python(error) => return error,
        };
        let message = error.to_string();
        match error {
            Error::Invalid(_) | Error::Device(DeviceError::Invalid(_)) => {
                PyValueError::new_err(message)
            }
            Error::Unsupported(_) => PyNotImplementedError::new_err(message),
            Error::File { .. } => PyOSError::new_err(message),
            Error::Device(DeviceError::OutOfMemory { .. }) => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        }
    }
}

/// Raises `ValueError` with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(heedful::Error::Invalid(format!($($message)+)).into());
        }
    };
}
pub(crate) use require;
