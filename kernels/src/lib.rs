//! Heedful's attention kernels, and the [`Kernels`] trait that links them to a device.
//!
//! The types here are plain data. The `heedful` crate checks them, and re-exports what a port
//! needs as `heedful::backend`; depend on that crate rather than on this one.

#[cfg(target_endian = "big")]
compile_error!("Heedful's tensors are little-endian");

mod any_spec;
mod args;
mod batch;
mod blocks;
mod bucket;
mod convert_args;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod dtype;
mod feature;
mod format;
mod key;
mod kv_type;
mod linear;
mod link;
mod mask;
mod operator;
mod spec;
#[cfg(feature = "wgpu")]
mod wgsl;
mod work;

pub use any_spec::AnySpec;
pub use args::{AppendArgs, AppendScales, AttendArgs, MergeArgs, Operand, Slot};
pub use batch::{CheckedBatch, CheckedSequence, Span};
pub use bucket::Bucket;
#[doc(hidden)]
pub use convert_args::Wraps;
pub use cpu::ceilings as cpu_ceilings;
pub use dtype::DType;
pub use feature::Feature;
pub use format::KvFormat;
pub use key::{Compiled, KernelKey, Role, Tile, Tiles};
pub use kv_type::{KvType, KvTypes};
pub use linear::{
    CheckedStateBatch, CheckedStateSequence, ConvArgs, ConvSpec, DeltaArgs, DeltaSpec, Gate,
    HeadMap, Save, StateOrder,
};
pub use link::{Backend, Kernels, Operation, Phase};
pub use mask::Mask;
pub use operator::{Operator, OperatorKernels, OperatorPlan, Operators};
pub use spec::{KeyLists, Spec};
