//! Batches, limits, sparse and linear attention, quantized caches and page copies, through the
//! public API.
//!
//! The conformance suite judges the kernels. These tests are of what `heedful` makes and checks.

mod append;
mod defaults;
mod engines;
mod forks;
mod key_lists;
mod key_ranges;
mod limits;
mod linear;
mod quantized;
