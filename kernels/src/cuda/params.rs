//! The parameter blocks of the kernels, laid out as their C++ structs are.

use bytemuck::{Pod, Zeroable};
use heedful_hal::{DeviceError, View, ViewMut, cuda::CudaMemory};

use crate::{AppendArgs, AttendArgs, DType, MergeArgs, Operand, Spec};

/// The size of the widest load.
const CHUNK_BYTES: u64 = 16;

#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Layout {
    strides: [u64; 3],
    is_aligned: u64,
}

impl Layout {
    fn of(
        name: &str,
        dtype: DType,
        operand: &Operand<View<'_, CudaMemory>>,
    ) -> Result<Self, DeviceError> {
        let address = aligned_address(name, dtype, operand.view)?;
        let strides = operand.strides.map(|stride| stride as u64);
        let bytes = strides.map(|stride| stride.wrapping_mul(dtype.size() as u64));
        let is_aligned = bytes.iter().chain([&address]).all(|n| n.is_multiple_of(CHUNK_BYTES));
        Ok(Self { strides, is_aligned: is_aligned.into() })
    }

    fn of_output(
        name: &str,
        dtype: DType,
        Operand { view, shape, strides }: &Operand<ViewMut<'_, CudaMemory>>,
    ) -> Result<Self, DeviceError> {
        Self::of(name, dtype, &Operand { view: view.as_view(), shape: *shape, strides: *strides })
    }

    fn of_lse(lse: &Option<Operand<ViewMut<'_, CudaMemory>>>) -> Result<Self, DeviceError> {
        lse.as_ref().map_or(Ok(Self::default()), |lse| Self::of_output("lse", DType::F32, lse))
    }
}

/// A tensor's offset has been checked, but borrowed memory may start anywhere.
fn aligned_address(
    name: &str,
    dtype: DType,
    view: View<'_, CudaMemory>,
) -> Result<u64, DeviceError> {
    let (address, size) = (view.memory().address() + view.byte_range().start as u64, dtype.size());
    if address.is_multiple_of(size as u64) || view.byte_len() == 0 {
        return Ok(address);
    }
    let message = format!("{name} is at {address:#x}, but {dtype} needs a multiple of {size}");
    Err(DeviceError::Invalid(message))
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AttendParams {
    q: Layout,
    k: Layout,
    v: Layout,
    out: Layout,
    lse: Layout,
    mask: Layout,
    bias: Layout,
    scale: f32,
    v_scale: f32,
    softcap: f32,
    has_lse: u32,
}

impl AttendParams {
    pub fn new(spec: &Spec, args: &AttendArgs<'_, CudaMemory>) -> Result<Self, DeviceError> {
        for (name, view) in [("sinks", args.sinks), ("alibi_slopes", args.alibi_slopes)] {
            view.map(|view| aligned_address(name, DType::F32, view)).transpose()?;
        }
        let optional = |name, dtype, operand: &Option<_>| {
            operand.as_ref().map_or(Ok(Layout::default()), |given| Layout::of(name, dtype, given))
        };
        Ok(Self {
            q: Layout::of("q", spec.dtype, &args.q)?,
            k: Layout::of("k", spec.k_dtype, &args.k)?,
            v: Layout::of("v", spec.v_dtype, &args.v)?,
            out: Layout::of_output("out", spec.dtype, &args.out)?,
            lse: Layout::of_lse(&args.lse)?,
            mask: optional("mask", DType::Bool, &args.mask)?,
            bias: optional("bias", DType::F32, &args.bias)?,
            scale: args.scale,
            v_scale: args.v_scale,
            softcap: args.softcap.unwrap_or(1.0),
            has_lse: args.lse.is_some().into(),
        })
    }
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AppendParams {
    new: Layout,
    cache: Layout,
    tokens_per_row: u32,
    scale: f32,
}

impl AppendParams {
    /// `spec` describes the tensor as K.
    pub fn new(spec: &Spec, args: &AppendArgs<'_, CudaMemory>) -> Result<Self, DeviceError> {
        Ok(Self {
            new: Layout::of("the new tokens' tensor", spec.dtype, &args.new)?,
            cache: Layout::of_output("the cache", spec.k_dtype, &args.cache)?,
            tokens_per_row: args.new.shape[1].max(1) as u32,
            scale: args.scale,
        })
    }
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct MergeParams {
    outs: Layout,
    lses: Layout,
    out: Layout,
    lse: Layout,
    states: u32,
    tokens: u32,
    has_lse: u32,
    unused: u32,
}

impl MergeParams {
    pub fn new(spec: &Spec, args: &MergeArgs<'_, CudaMemory>) -> Result<Self, DeviceError> {
        Ok(Self {
            outs: Layout::of("outs", spec.dtype, &args.outs)?,
            lses: Layout::of("lses", DType::F32, &args.lses)?,
            out: Layout::of_output("out", spec.dtype, &args.out)?,
            lse: Layout::of_lse(&args.lse)?,
            states: args.outs.shape[0] as u32,
            tokens: args.outs.shape[1] as u32,
            has_lse: args.lse.is_some().into(),
            unused: 0,
        })
    }
}
