//! A simulated accelerator that runs only the shapes it was compiled for, as Gaudi's graphs do.
//!
//! It is a whole port, written against Heedful's public API alone. `docs/porting.md` walks through
//! it. Its arithmetic runs on the host and is slow: it is for counting compiles and padding.
//!
//! ```
//! use heedful::{Attention, Batch, DType, Mask, Runtime, Spec};
//! use heedful_static_shape::StaticShape;
//!
//! let runtime = Runtime::new(StaticShape::new());
//! let attention = Attention::new(&runtime, Spec::new(8, 2, 64, DType::BF16))?;
//! for tokens in [100, 120, 500] {
//!     attention.plan(&Batch::packed([tokens]), Mask::causal())?;
//! }
//! // The first two prompts fall in one bucket.
//! assert_eq!(runtime.stats().misses, 2);
//! # Ok::<(), heedful::Error>(())
//! ```

mod device;
mod graph;
mod hardware;
mod kernels;

pub use device::{Features, StaticShape};
pub use graph::Graph;
pub use kernels::FlatPlan;
