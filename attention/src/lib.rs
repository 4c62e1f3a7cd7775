#![doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]

mod append;
mod atomic_file;
mod attention;
mod batch;
pub mod bucket;
pub mod dynamic;
mod error;
mod inputs;
mod key_ranges;
mod kv_cache;
pub mod limits;
mod merge;
pub mod model;
mod one_call;
mod page_allocator;
mod page_copy;
mod plan;
pub mod prefill;
mod runtime;
mod self_check;
mod stored;
mod tensor;
mod text_file;
pub mod tuning;
mod warm_up;

pub use append::{AppendPlan, AppendTensors};
#[doc(hidden)]
pub use atomic_file::{check_writable, write_atomically};
pub use attention::Attention;
pub use batch::{Batch, Padding, Sequence};
pub use error::{Error, Result};
pub use half::{bf16, f16};
/// The device layer: the [`Device`] trait, and the devices that come with Heedful.
pub use heedful_hal as hal;
pub use heedful_hal::{
    Device,
    cpu::{Cpu, SimdLevel},
};
pub use heedful_kernels::{Backend, Bucket, DType, Feature, KeyLists, KvFormat, Mask, Spec};
pub use inputs::{Inputs, Outputs};
pub use key_ranges::KeyRanges;
pub use kv_cache::{KvCache, KvLayout, kv_bytes_per_token};
pub use merge::MergePlan;
pub use one_call::attend;
pub use page_allocator::PageAllocator;
pub use page_copy::copy_pages;
pub use plan::Plan;
pub use runtime::Runtime;
pub use tensor::{DeviceTensor, Element, Strided, Tensor, TensorMut};
#[doc(hidden)]
pub use text_file::read_text;
pub use warm_up::{LateCompile, WarmUp};

/// What a port implements to run attention on a new [`Device`].
pub mod backend {
    #[doc(hidden)]
    pub use heedful_kernels::cpu_ceilings;
    pub use heedful_kernels::{
        AppendArgs, AppendScales, AttendArgs, CheckedBatch, CheckedSequence, Compiled, KernelKey,
        Kernels, MergeArgs, Operand, Operation, Phase, Role, Slot, Span, Tile, Tiles,
    };
}
