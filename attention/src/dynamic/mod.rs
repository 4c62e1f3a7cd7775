//! A runtime whose device is chosen at run time.
//!
//! [`AnyDevice`] holds any other device and is a [`Backend`](crate::Backend) itself, so
//! `Runtime<AnyDevice>`, its plans and its caches are the usual types, and generic code is compiled
//! once for all devices. It costs one indirect call for each layer, and changes no bit.
//!
//! ```
//! use heedful::{
//!     Attention, Batch, Cpu, DType, DeviceTensor, Inputs, Mask, Runtime, Spec,
//!     dynamic::DeviceName,
//! };
//!
//! let name: DeviceName = "cpu".parse()?; // or "wgpu", or "cuda:1"
//! let runtime = Runtime::new(name.open(Cpu::builder())?);
//! let attention = Attention::new(&runtime, Spec::new(1, 1, 2, DType::F32))?;
//! let mut plan = attention.plan(&Batch::packed([1]), Mask::causal())?;
//!
//! let device = runtime.device();
//! let x = DeviceTensor::from_f32(device, DType::F32, &[1, 1, 2], &[3.0, 4.0])?;
//! let mut out = DeviceTensor::zeros(device, DType::F32, &[1, 1, 2])?;
//! plan.run(Inputs::new(x.view(), x.view(), x.view()), out.view_mut())?;
//! assert_eq!(out.to_f32(device)?, [3.0, 4.0]);
//! # Ok::<(), heedful::Error>(())
//! ```
//!
//! Tensors that the caller owns are wrapped in an [`AnyMemory`], with no copy.

mod device;
mod erased;
mod memory;
mod name;

pub use device::AnyDevice;
pub use erased::{AnyPlan, AnyProgram, AnySource};
pub use heedful_kernels::Wraps;
pub use memory::AnyMemory;
pub use name::{DeviceName, Family};
