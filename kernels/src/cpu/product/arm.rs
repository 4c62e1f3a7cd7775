//! bf16 products on Arm. Their intrinsics are not stable, so each instruction is written out.

use std::arch::{aarch64::*, asm};

use bytemuck::cast;
use heedful_hal::cpu::{Products, SimdLevel};

use super::{Formats, Product, Single};
use crate::cpu::simd::{
    enter,
    neon::{Neon, Vector},
};

impl Formats for Neon {
    type Bf16 = NeonBf16;
    type Int16 = Single<Self>;
}

#[derive(Clone, Copy)]
pub struct NeonBf16(());

impl Product<Neon> for NeonBf16 {
    const DEPTH: usize = 2;

    fn detect(_: Neon) -> Option<Self> {
        Products::Bf16.is_available(SimdLevel::Neon).then_some(Self(()))
    }

    enter!("neon,bf16");

    #[inline(always)]
    fn pack(self, [low, high]: [Vector; 2]) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        cast(unsafe { vzip1q_u16(narrow(cast(low)), narrow(cast(high))) })
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, sums: Vector) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        cast(unsafe { dot(cast(a), cast(b), cast(sums)) })
    }
}

/// The four values as bf16, in the first four lanes.
#[inline]
#[target_feature(enable = "neon,bf16")]
fn narrow(values: float32x4_t) -> uint16x8_t {
    let halves;
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("bfcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) values, options(pure, nomem, nostack));
    }
    halves
}

#[inline]
#[target_feature(enable = "neon,bf16")]
fn dot(a: uint16x8_t, b: uint16x8_t, mut sums: float32x4_t) -> float32x4_t {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("bfdot {:v}.4s, {:v}.8h, {:v}.8h", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}
