//! A reference, case files and a conformance suite for any Heedful device.
//!
//! A [`Case`] is one attention call with its tensors on the host. It can be read from a file,
//! answered by a plain f64 reference, and run on any device.

#![forbid(unsafe_code)]

mod case;
mod file;
mod host_tensor;
mod reference;
mod run;
mod tolerance;
mod visibility;

pub use case::{Case, CaseSequence};
pub use host_tensor::HostTensor;
pub use reference::Reference;
pub use run::Results;
pub use tolerance::{Comparison, compare_lse, compare_out, tolerance};

/// Returns [`heedful::Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(heedful::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
