//! The delta rule and its convolution as one kind of work, for benchmarks and replays.
//!
//! To both, a layer is a list of tensors with a row for each token, and then a list of weights. The
//! convolution's channels count as heads of size 1.

mod inputs;
mod plan;
mod spec;

pub use self::{
    inputs::{Input, LinearInputs},
    plan::LinearPlan,
    spec::LinearSpec,
};
