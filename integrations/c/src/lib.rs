//! Heedful's C API. The doc comments here become `include/heedful.h`, whose opening gives the rules
//! that every function shares.
//!
//! # Safety
//!
//! Each unsafe function trusts its caller to keep those rules: a pointer is null or valid, for as
//! many elements or bytes as are stated beside it. Handles arrive as `Option<&T>`, which is
//! C's nullable pointer, so most functions need no `unsafe` to use them.

#![expect(non_camel_case_types, reason = "these are the names that C sees")]

mod append;
mod attention;
mod batch;
mod buffer;
mod dtype;
mod key_ranges;
mod linear;
mod merge;
mod plan;
mod pointer;
mod run;
mod runtime;
mod status;
mod tensor;
mod thread_pool;
