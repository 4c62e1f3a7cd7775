//! Attention kernels for LLM inference that mean the same on the CPU, on CUDA and on WGPU.
//!
//! Plan once a step, and run once a layer, on memory that you own:
//!
//! ```
//! use heedful::{Attention, Batch, DType, Inputs, Mask, Runtime, Spec, Tensor, TensorMut};
//!
//! // 8 query heads share 2 KV heads of size 64. Prompts of 5 and 3 tokens are packed end to end.
//! let attention = Attention::new(&Runtime::cpu()?, Spec::new(8, 2, 64, DType::F32))?;
//! let mut plan = attention.plan(&Batch::packed([5, 3]), Mask::causal())?;
//!
//! let (q, kv, mut out) = ([0.5; 8 * 8 * 64], [2.0; 8 * 2 * 64], [0.0; 8 * 8 * 64]);
//! let q = Tensor::from_slice(&q, &[8, 8, 64])?; // [tokens, heads, head_dim]
//! let kv = Tensor::from_slice(&kv, &[8, 2, 64])?;
//! plan.run(Inputs::new(q, kv, kv), TensorMut::from_slice(&mut out, &[8, 8, 64])?)?;
//! assert!(out.iter().all(|x| (x - 2.0).abs() < 1e-6));
//! # Ok::<(), heedful::Error>(())
//! ```
//!
//! [`attend`] does one sequence in one call.
//!
//! # The main types
//!
//! | Made once for each | Type | It holds |
//! |---|---|---|
//! | Device | [`Runtime`] | The device, and the programs that have been compiled for it |
//! | Kind of layer | [`Spec`], [`Attention`] | Heads, types, and the options that are on |
//! | Step | [`Batch`], [`Mask`], [`Plan`] | The sequences, their pages, and the keys that they see |
//! | Layer | [`Inputs`], [`Outputs`] | [Tensors](Strided), and numbers such as the scale |
//!
//! Every argument is checked. A call that is refused gives an [`Error`] that names the field, and
//! has written nothing. An option that a device lacks is refused too, and never ignored.
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | Serve a model from a paged KV cache | [`ModelCache`]; for a cache of your own, [`AppendPlan`] |
//! | Call with no place to keep a plan | [`PlanCache`] |
//! | Store it in 8 or 4 bits | [`KvFormat`] |
//! | Take an engine's metadata | [`Batch::from_vllm`], [`Batch::from_flashinfer`] |
//! | Attend to fewer keys | [`KeyRanges`], [`Inputs::key_indices`] |
//! | Get the same bits in prefill and decode | [`Spec::with_invariant`] |
//! | Join results over separate keys | [`MergePlan`] |
//! | Run linear attention: the gated delta rule | [`linear`] |
//! | Read a model's `config.json` | [`model`] |
//! | Compile everything before serving | [`bucket`], [`Runtime::warm_up`] |
//! | Choose the device at run time | [`dynamic`] |
//! | Bring up a new device | [`Device`], [`backend`] |
//!
//! The cargo features `cuda` and `wgpu` add those devices to [`hal`]. Neither needs a toolkit to
//! build. The repository's `docs` folder has the guides, and `semantics.md` there says exactly what
//! is computed.

#[macro_use]
mod debug;

mod append;
mod atomic_file;
mod attention;
mod batch;
pub mod bucket;
pub mod dynamic;
mod error;
mod footprint;
mod inputs;
mod json_file;
mod key_ranges;
mod kv_cache;
mod late_compile;
mod ledger;
pub mod limits;
pub mod linear;
mod merge;
pub mod model;
mod one_call;
mod operator;
mod page_allocator;
mod page_copy;
mod plan;
mod plan_cache;
pub mod prefill;
mod runtime;
mod self_check;
mod serving;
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
pub use footprint::Footprint;
pub use half::{bf16, f16};
/// The device layer: the [`Device`] trait, and the devices that come with Heedful.
pub use heedful_hal as hal;
pub use heedful_hal::{
    Device,
    cpu::{Cpu, Products, SimdLevel},
};
pub use heedful_kernels::{
    AnySpec, Backend, Bucket, DType, Feature, KeyLists, KvFormat, KvType, KvTypes, Mask, Spec,
};
pub use inputs::{Inputs, Outputs};
#[doc(hidden)]
pub use json_file::parse_json;
pub use key_ranges::{KeyRanges, RangePattern};
pub use kv_cache::{KvCache, KvLayout, kv_bytes_per_token};
pub use late_compile::LateCompile;
pub use merge::MergePlan;
pub use one_call::attend;
pub use page_allocator::PageAllocator;
pub use page_copy::copy_pages;
pub use plan::Plan;
pub use plan_cache::{CachedPlan, PlanCache};
pub use runtime::Runtime;
pub use serving::{ModelCache, ModelCacheBuilder, Step};
pub use tensor::{DeviceTensor, Element, Strided, Tensor, TensorMut};
#[doc(hidden)]
pub use text_file::read_text;
pub use warm_up::WarmUp;

/// What a port implements to run attention on a new [`Device`].
pub mod backend {
    #[doc(hidden)]
    pub use heedful_kernels::cpu_ceilings;
    pub use heedful_kernels::{
        AppendArgs, AppendScales, AttendArgs, CheckedBatch, CheckedSequence, Compiled, KernelKey,
        Kernels, MergeArgs, Operand, Operation, Phase, Role, Slot, Span, Tile, Tiles,
    };
    // For the operators besides attention, which a port may leave out.
    pub use heedful_kernels::{
        CheckedStateBatch, CheckedStateSequence, ConvArgs, DeltaArgs, Operator, OperatorKernels,
        OperatorPlan, Operators, Save,
    };
}

/// Runs the examples of the README and the guides.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/sparse.md")]
#[doc = include_str!("../../docs/quantized.md")]
#[cfg_attr(feature = "cuda", doc = include_str!("../../docs/cuda.md"))]
#[cfg_attr(feature = "wgpu", doc = include_str!("../../docs/wgpu.md"))]
#[doc = include_str!("../../docs/linear.md")]
struct Guides;
