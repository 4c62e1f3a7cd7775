//! Heedful's attention on candle tensors, without copies.
//!
//! The `flash_attn*` functions have the names, arguments and meaning of candle-flash-attn's, so
//! switching is a change of import. They also run on the CPU, take f32 and any head size,
//! and check every length and page. The [`cpu`] module opens the rest of Heedful to candle tensors.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use heedful_candle::flash_attn;
//!
//! let qkv = Tensor::randn(0f32, 1.0, (2, 10, 8 + 2 + 2, 64), &Device::Cpu)?;
//! let (q, k, v) = (qkv.narrow(2, 0, 8)?, qkv.narrow(2, 8, 2)?, qkv.narrow(2, 10, 2)?);
//! assert_eq!(flash_attn(&q, &k, &v, 0.125, true)?.dims(), [2, 10, 8, 64]);
//! # Ok::<(), candle_core::Error>(())
//! ```

pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod forward;
mod metadata;
mod op;
mod padded;
mod varlen;
mod view;

/// The version of Heedful that [`cpu`] works with.
pub use heedful;
pub use padded::*;
pub use varlen::*;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/integrating.md")]
struct IntegrationGuide;
