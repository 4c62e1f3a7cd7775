//! The parameter blocks of the kernels, laid out as their C++ structs are.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};
use heedful_hal::{DeviceError, View, ViewMut, cuda::CudaMemory};

use super::stored::Stored;
use crate::{AppendArgs, AppendScales, AttendArgs, DType, MergeArgs, Operand, Spec};

/// The size of the widest load.
const CHUNK_BYTES: u64 = 16;

pub type Input<'a> = Operand<View<'a, CudaMemory>>;

pub fn read_only<'a>(output: &'a Operand<ViewMut<'_, CudaMemory>>) -> Input<'a> {
    Operand { view: output.view.as_view(), shape: output.shape, strides: output.strides }
}

#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    strides: [u64; 3],
    alignment: u64,
}

impl Layout {
    pub fn of(name: &str, dtype: DType, operand: Input<'_>) -> Result<Self, DeviceError> {
        let address = aligned_address(name, dtype.name(), dtype.size(), operand.view)?;
        let strides =
            operand.strides.map(|stride| (stride as u64).wrapping_mul(dtype.size() as u64));
        let bits = strides.iter().fold(address | CHUNK_BYTES, |bits, stride| bits | stride);
        Ok(Self { strides, alignment: 1 << bits.trailing_zeros() })
    }

    fn of_stored(name: &str, stored: Stored, operand: Input<'_>) -> Result<Self, DeviceError> {
        let layout = Self::of(name, stored.dtype, operand)?;
        aligned_address(name, "its format", stored.alignment(), operand.view).map(|_| layout)
    }

    pub fn if_given(
        name: &str,
        dtype: DType,
        operand: Option<Input<'_>>,
    ) -> Result<Self, DeviceError> {
        operand.map_or(Ok(Self::default()), |operand| Self::of(name, dtype, operand))
    }
}

/// A tensor's offset has been checked, but borrowed memory may start anywhere.
fn aligned_address(
    name: &str,
    kind: &str,
    size: usize,
    view: View<'_, CudaMemory>,
) -> Result<u64, DeviceError> {
    let address = view.memory().address() + view.byte_range().start as u64;
    if address.is_multiple_of(size as u64) || view.byte_len() == 0 {
        return Ok(address);
    }
    let message = format!("{name} is at {address:#x}, but {kind} needs a multiple of {size}");
    Err(DeviceError::Invalid(message))
}

/// Whether the scale can be folded into the exponential, since nothing is done to a score first.
pub fn scales_late(spec: &Spec) -> bool {
    !(spec.softcap || spec.alibi || spec.bias)
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AttendParams {
    q: Layout,
    k: Layout,
    v: Layout,
    k_scales: Layout,
    v_scales: Layout,
    out: Layout,
    lse: Layout,
    mask: Layout,
    bias: Layout,
    key_indices: Layout,
    factor: f32,
    to_natural: f32,
    to_log2: f32,
    from_log2: f32,
    v_scale: f32,
    softcap: f32,
    has_lse: u32,
    list_entries: u32,
}

impl AttendParams {
    pub fn new(spec: &Spec, args: &AttendArgs<'_, CudaMemory>) -> Result<Self, DeviceError> {
        for (name, view) in [("sinks", args.sinks), ("alibi_slopes", args.alibi_slopes)] {
            view.map(|view| aligned_address(name, "f32", size_of::<f32>(), view)).transpose()?;
        }
        // A unit must be positive, for the largest product to be the largest score.
        let (factor, to_natural) = match args.scale {
            scale if scales_late(spec) && scale != 0.0 => (scale.signum(), scale.abs()),
            scale => (scale, 1.0),
        };
        let ([k, v], to_log2) = (Stored::both(spec), (to_natural * LOG2_E).min(f32::MAX));
        Ok(Self {
            q: Layout::of("q", spec.dtype, args.q)?,
            k: Layout::of_stored("k", k, args.k)?,
            v: Layout::of_stored("v", v, args.v)?,
            k_scales: Layout::if_given("k_scales", DType::F32, args.k_scales)?,
            v_scales: Layout::if_given("v_scales", DType::F32, args.v_scales)?,
            out: Layout::of("out", spec.dtype, read_only(&args.out))?,
            lse: Layout::if_given("lse", DType::F32, args.lse.as_ref().map(read_only))?,
            mask: Layout::if_given("mask", DType::Bool, args.mask)?,
            bias: Layout::if_given("bias", DType::F32, args.bias)?,
            key_indices: Layout::if_given("key_indices", DType::I32, args.key_indices)?,
            factor,
            to_natural,
            to_log2,
            from_log2: to_log2.recip().min(f32::MAX),
            v_scale: args.v_scale,
            softcap: args.softcap.unwrap_or(1.0),
            has_lse: args.lse.is_some().into(),
            list_entries: args.key_indices.map_or(0, |lists| lists.shape[3] as u32),
        })
    }
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AppendParams {
    new: Layout,
    cache: Layout,
    scales: Layout,
    tokens_per_row: u32,
    scale: f32,
    computes_scales: u32,
    heads_of_a_scale: u32,
}

impl AppendParams {
    /// `spec` describes the tensor as K.
    pub fn new(spec: &Spec, args: &AppendArgs<'_, CudaMemory>) -> Result<Self, DeviceError> {
        let (given, computed) = match &args.scales {
            Some(AppendScales::Given(scales)) => (Some(*scales), None),
            Some(AppendScales::Computed(scales)) => (None, Some(read_only(scales))),
            None => (None, None),
        };
        Ok(Self {
            new: Layout::of("the new tokens' tensor", spec.dtype, args.new)?,
            cache: Layout::of_stored("the cache", Stored::both(spec)[0], read_only(&args.cache))?,
            scales: Layout::if_given("the cache's scales", DType::F32, given.or(computed))?,
            tokens_per_row: args.new.shape[1].max(1) as u32,
            scale: args.scale,
            computes_scales: computed.is_some().into(),
            heads_of_a_scale: computed.map_or(1, |scales| spec.kv_heads / scales.shape[2]) as u32,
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
    has_lse: u32,
}

impl MergeParams {
    pub fn new(spec: &Spec, args: &MergeArgs<'_, CudaMemory>) -> Result<Self, DeviceError> {
        Ok(Self {
            outs: Layout::of("outs", spec.dtype, args.outs)?,
            lses: Layout::of("lses", DType::F32, args.lses)?,
            out: Layout::of("out", spec.dtype, read_only(&args.out))?,
            lse: Layout::if_given("lse", DType::F32, args.lse.as_ref().map(read_only))?,
            states: args.outs.shape[0] as u32,
            has_lse: args.lse.is_some().into(),
        })
    }
}

/// What is bound in place of a tensor that is absent.
pub fn no_memory() -> CudaMemory {
    // SAFETY: an empty range is valid anywhere.
    unsafe { CudaMemory::from_raw(0, 0) }
}
