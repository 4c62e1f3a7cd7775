//! Linear attention: the gated delta rule, and the causal convolution that comes before it.

mod batch;
mod conv;
mod delta;
