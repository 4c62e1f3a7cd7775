//! The two operators of linear attention, as every device sees them. Both carry a state for each
//! sequence from one step to the next, so they share a batch.

mod batch;
mod conv;
mod delta;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub mod items;

pub use batch::{CheckedStateBatch, CheckedStateSequence, Save};
pub use conv::{ConvArgs, ConvSpec};
pub use delta::{DeltaArgs, DeltaSpec, Gate, HeadMap, StateOrder};
