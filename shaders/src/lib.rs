//! The source of Heedful's GPU kernels, embedded so that it survives packaging.
//!
//! This crate is an implementation detail of `heedful`, and its contents may change at any time.

#![forbid(unsafe_code)]

pub mod cuda;
pub mod wgsl;
