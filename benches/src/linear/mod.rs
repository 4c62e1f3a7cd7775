//! The delta rule and its convolution as one kind of work, for benchmarks and replays.
//!
//! To both, a layer is a list of tensors with a row for each token, and then a list of weights. The
//! convolution's channels count as heads of size 1.

mod inputs;
mod sizes;

use heedful::model::LinearLayers;
use heedful_conformance::linear::LinearSpec;

pub use self::{
    inputs::{LayerTensors, LinearInputs},
    sizes::LinearSizes,
};

/// A hybrid's operators, in the order that a layer runs them.
pub fn specs(layers: &LinearLayers) -> [LinearSpec; 2] {
    [LinearSpec::Conv(layers.conv), LinearSpec::Delta(layers.rule)]
}
