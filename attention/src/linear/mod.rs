//! Linear attention: the gated delta rule, and the causal convolution that comes before it.
//!
//! These layers keep a state of a fixed size for each sequence, where attention keeps keys. States
//! lie in a pool that you own, and a [`StateBatch`] names each sequence's slot in it. As with
//! attention, plan once a step and run once a layer:
//!
//! ```
//! use heedful::{DType, Runtime, Tensor, TensorMut, linear::*};
//!
//! let spec = DeltaSpec { gate: Gate::None, ..DeltaSpec::new(1, 1, 2, 1, DType::F32) };
//! let batch = StateBatch::from_iter([StateSequence::fresh(2, 0)]);
//! let mut plan = DeltaRule::new(&Runtime::cpu()?, spec)?.plan(&batch)?;
//!
//! // Two tokens store 3 and then 5 under one key. The correction replaces the first with the second.
//! let k = Tensor::from_slice(&[1.0, 0.0, 1.0, 0.0], &[2, 1, 2])?;
//! let v = Tensor::from_slice(&[3.0, 5.0], &[2, 1, 1])?;
//! let beta = Tensor::from_slice(&[1.0, 1.0], &[2, 1])?;
//! let (mut out, mut states) = ([0.0; 2], [0.0; 2]);
//! plan.run(
//!     DeltaInputs { scale: Some(1.0), ..DeltaInputs::new(k, k, v).beta(beta) },
//!     TensorMut::from_slice(&mut out, &[2, 1, 1])?,
//!     TensorMut::from_slice(&mut states, &[1, 1, 2, 1])?,
//! )?;
//! assert_eq!((out, states), ([3.0, 5.0], [5.0, 0.0]));
//! # Ok::<(), heedful::Error>(())
//! ```

mod batch;
mod check;
mod conv;
mod delta;
mod known_case;
mod plan;

pub use batch::{StateBatch, StateSequence};
pub use conv::{CausalConv, ConvInputs, ConvPlan, MAX_CHANNELS, MAX_CONV_WIDTH};
pub use delta::{DeltaInputs, DeltaPlan, DeltaRule, MAX_STATE_DIM};
pub use heedful_kernels::{ConvSpec, DeltaSpec, Gate, HeadMap, StateOrder};
pub use plan::{Recurrence, StatePlan, StateSpec, check_spec};
