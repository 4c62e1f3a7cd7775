//! Cases of linear attention: the gated delta rule, and its convolution.
//!
//! A [`LinearCase`] is to them what a [`Case`](crate::Case) is to attention. The
//! [`Suite`](crate::Suite) draws such cases for every device that has the operators:
//!
//! ```
//! let suite = heedful_conformance::Suite::new().only("delta rule").cases(4);
//! let report = suite.run(&heedful::Runtime::cpu()?)?;
//! assert!(report.conforms(), "{report}");
//! # Ok::<(), heedful::Error>(())
//! ```

mod case;
mod checks;
mod draw;

mod recipe;
mod reference;
mod rows;
mod spec;
mod staged;

pub use case::{ConvTensors, DeltaTensors, LinearCase, LinearCheck, LinearStaging, LinearTensors};
pub(crate) use draw::recipes;
pub(crate) use recipe::LinearRecipe;
pub(crate) use rows::{ROW, all_rows, check_row, staging_row};
pub(crate) use spec::operators_of;
pub use spec::{LinearPlan, LinearSpec};
