//! Which arithmetic serves a spec's prefill on a device.

use heedful_hal::{
    DeviceError,
    cpu::{CpuLimits, CpuSource, Products},
};

#[cfg(target_arch = "x86_64")]
use super::amx;
use super::{
    blocking::{LONG_CONTEXT, Shape},
    prefill,
    product::{Product, with_product},
    simd::{Simd, lacks, with_simd},
};
use crate::{DType, KernelKey, KvFormat, Spec};

/// The format in which prefill multiplies `spec`.
pub fn products(limits: &CpuLimits, spec: &Spec) -> Products {
    let stored = [(spec.k_dtype, spec.k_format), (spec.v_dtype, spec.v_format)];
    let is_exact_in_bf16 = |(dtype, format)| {
        format == KvFormat::Elements && matches!(dtype, DType::BF16 | DType::F8E4M3 | DType::F8E5M2)
    };
    let is_narrow = stored.iter().all(|(dtype, _)| dtype.size() <= 2);
    let suits = match limits.products {
        _ if spec.invariant => false,
        Products::Bf16 => spec.dtype == DType::BF16 && stored.into_iter().all(is_exact_in_bf16),
        Products::Int16 => is_narrow,
        #[cfg(target_arch = "x86_64")]
        Products::Amx => is_narrow && amx::check::agrees_with_f32(),
        _ => false,
    };
    if suits { limits.products } else { Products::F32 }
}

pub fn shape(limits: &CpuLimits, spec: &Spec) -> Result<Shape, DeviceError> {
    let depth = match products(limits, spec) {
        #[cfg(target_arch = "x86_64")]
        Products::Amx => return Ok(amx::kernel::shape(spec)),
        Products::F32 => 1,
        _ => 2,
    };
    with_simd!(limits.simd, S => Shape::of_vectors(S::PANEL_ROWS, depth))
        .ok_or_else(|| lacks(limits.simd))
}

pub fn prefill_source(limits: &CpuLimits, key: &KernelKey) -> Option<CpuSource> {
    match products(limits, &key.spec) {
        #[cfg(target_arch = "x86_64")]
        Products::Amx => amx::kernel::source(key),
        products => with_simd!(limits.simd, S => with_product!(S, products, P => {
            P::detect(S::detect()?).map(|_| prefill::source::<S, P>(key))
        }))??,
    }
}

/// How many times the rate of f32 a sequence with this many rows could reach.
pub fn over_f32(limits: &CpuLimits, spec: &Spec, rows: usize) -> f64 {
    let is_prefill = shape(limits, spec).is_ok_and(|shape| !shape.decodes(rows, LONG_CONTEXT - 1));
    match products(limits, spec) {
        _ if !is_prefill => 1.0,
        #[cfg(target_arch = "x86_64")]
        Products::Amx => amx::scheme::Scheme::of(spec).over_f32(),
        Products::F32 => 1.0,
        _ => 2.0,
    }
}
