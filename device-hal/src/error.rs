//! What can go wrong on a device.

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
