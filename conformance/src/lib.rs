//! A reference, case files and a conformance suite for any Heedful device.
//!
//! A [`Case`] is one attention call with its tensors on the host. It can be read from a file,
//! answered by a plain f64 reference, and run on any device. A [`Suite`] draws many such cases:
//!
//! ```
//! let runtime = heedful::Runtime::cpu()?;
//! let report = heedful_conformance::Suite::new().only("sinks").cases(6).run(&runtime)?;
//! assert!(report.conforms(), "{report}");
//! # Ok::<(), heedful::Error>(())
//! ```

#![forbid(unsafe_code)]

mod any_case;
mod blocks;
mod case;
mod checks;
mod descend;
mod file;
mod host_tensor;
pub mod linear;
mod recipe;
mod reference;
mod results;
mod run;
mod staging;
pub mod strategies;
mod suite;
mod tolerance;
mod visibility;

pub use any_case::{AnyCase, Judged};
pub use case::{Case, CaseSequence};
pub use checks::Check;
use heedful::ensure;
pub use host_tensor::HostTensor;
pub use recipe::{Recipe, Values};
pub use reference::Reference;
pub use results::Results;
pub use staging::Staging;
pub use suite::{Failure, Report, Row, Suite, Verdict};
pub use tolerance::{Comparison, compare_lse, compare_out, tolerance};

#[cfg(doctest)]
#[doc = include_str!("../../docs/conformance.md")]
struct Guide;
