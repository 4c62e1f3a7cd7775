//! Why a command failed, and the exit code that says so.

use std::fmt::Display;

use heedful::{Error, hal::DeviceError};

pub const EXIT_CODES: &str = "Exit codes: 0 fine; 1 a result is wrong; 2 bad input, output or usage; \
                              3 device missing or feature unsupported.";

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    WrongResult = 1,
    BadInput = 2,
    Unavailable = 3,
    /// These two are what a shell gives, since `exec` leaves all other codes to its program.
    NotRunnable = 126,
    NoProgram = 127,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: Status,
    pub message: String,
}

impl Failure {
    pub fn new(status: Status, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    /// The failure of `error`, with what it happened to before its message.
    pub fn about(subject: impl Display, error: Error) -> Self {
        let Self { status, message } = error.into();
        Self::new(status, format!("{subject}: {message}"))
    }
}

/// Refuses bad input or usage.
pub fn refuse<T>(message: impl ToString) -> Outcome<T> {
    Err(Failure::new(Status::BadInput, message))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::SelfCheck(_) | Error::CompileAfterWarmUp(_) => Status::WrongResult,
            // Asking for more memory than there is, is a fault of the input's sizes.
            Error::Device(DeviceError::OutOfMemory { .. }) => Status::BadInput,
            Error::Unsupported(_) | Error::Device(_) => Status::Unavailable,
            _ => Status::BadInput,
        };
        Self::new(status, error)
    }
}

impl From<DeviceError> for Failure {
    fn from(error: DeviceError) -> Self {
        Error::from(error).into()
    }
}
