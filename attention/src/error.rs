//! The library's one error type.

use std::path::{Path, PathBuf};

use heedful_hal::{DeviceError, reserve};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. A call that is refused has written nothing.
///
/// ```
/// use heedful::{Attention, DType, Error, Runtime, Spec};
///
/// // Three KV heads cannot serve eight query heads.
/// let refusal = Attention::new(&Runtime::cpu()?, Spec::new(8, 3, 64, DType::F32));
/// assert!(matches!(refusal, Err(Error::Invalid(why)) if why.contains("kv_heads")));
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A bad shape, index, length or option. The text names the field, its value and the limit.
    #[error("{0}")]
    Invalid(String),
    /// The request is valid, but this device cannot honour it.
    #[error("{0}")]
    Unsupported(String),
    /// A file could not be read, understood or written.
    #[error("{}: {message}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong, and where in the file.
        message: String,
    },
    /// A new program was needed after warm-up. The text says which part of its key was new.
    #[error("{0}")]
    CompileAfterWarmUp(String),
    /// The device gave a wrong answer to a known case.
    #[error("{0}")]
    SelfCheck(String),
    /// The device is missing, out of memory, or has failed.
    #[error(transparent)]
    Device(DeviceError),
}

impl Error {
    /// An error about the file at `path`.
    pub fn file(path: impl AsRef<Path>, message: impl ToString) -> Self {
        Self::File { path: path.as_ref().to_owned(), message: message.to_string() }
    }
}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::Invalid(message) => Self::Invalid(message),
            DeviceError::Unsupported(message) => Self::Unsupported(message),
            other => Self::Device(other),
        }
    }
}

/// Remembers that memory ran out in a builder whose methods return nothing, until it is checked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Shortage(Option<usize>);

impl Shortage {
    /// Adds `items` to `vec`, unless memory has run out or does so now.
    #[inline]
    pub fn extend<T>(&mut self, vec: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
        let mut items = items.into_iter();
        while self.0.is_none() {
            let (promised, most) = items.size_hint();
            if let Err(DeviceError::OutOfMemory { bytes }) = reserve(vec, promised.max(1)) {
                self.0 = Some(bytes);
            } else if most.is_some_and(|most| most <= vec.capacity() - vec.len()) {
                return vec.extend(items);
            } else {
                let Some(item) = items.next() else { return };
                vec.push(item);
            }
        }
    }

    pub fn check(self) -> Result<()> {
        self.0.map_or(Ok(()), |bytes| Err(DeviceError::OutOfMemory { bytes }.into()))
    }
}

/// Returns [`Error::Invalid`] with a formatted message.
#[doc(hidden)]
#[macro_export]
macro_rules! bail {
    ($($message:tt)+) => {
        return Err($crate::Error::Invalid(format!($($message)+)))
    };
}

/// The same, unless the condition holds.
#[doc(hidden)]
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($message)+);
        }
    };
}
pub(crate) use {bail, ensure};
