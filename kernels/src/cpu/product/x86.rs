//! 16-bit products on x86.
//!
//! The integer multiply-adds are written out. Given intrinsics, the compiler regroups the additions,
//! as it may for integers, and the sums then no longer fit in registers.

use std::arch::asm;

use bytemuck::cast;
use heedful_hal::cpu::{Products, SimdLevel};

use super::{Formats, Product, Single};
use crate::cpu::simd::{
    Simd,
    avx2::{self, Avx2},
    avx512::{Avx512, Vector},
    avx512_instructions::*,
    enter,
};

impl Formats for Avx512 {
    type Bf16 = Avx512Bf16;
    type Int16 = Avx512Vnni;
}

impl Formats for Avx2 {
    type Bf16 = Single<Self>;
    type Int16 = Avx2Int16;
}

#[derive(Clone, Copy)]
pub struct Avx512Bf16(());

impl Product<Avx512> for Avx512Bf16 {
    const DEPTH: usize = 2;

    fn detect(_: Avx512) -> Option<Self> {
        Products::Bf16.is_available(SimdLevel::Avx512).then_some(Self(()))
    }

    enter!("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx2,fma,f16c");

    #[inline(always)]
    fn pack(self, [low, high]: [Vector; 2]) -> Vector {
        let interleaved: [u16; 32] = std::array::from_fn(|i| (i / 2 + i % 2 * 16) as u16);
        // SAFETY: `self` proves that the CPU has the instructions.
        cast(unsafe {
            let halves = _mm512_cvtne2ps_pbh(cast(high), cast(low));
            _mm512_permutexvar_epi16(cast(interleaved), cast(halves))
        })
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, sums: Vector) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        cast(unsafe { _mm512_dpbf16_ps(cast(sums), cast(a), cast(b)) })
    }
}

#[derive(Clone, Copy)]
pub struct Avx512Vnni(());

impl Product<Avx512> for Avx512Vnni {
    const DEPTH: usize = 2;
    const IS_INTEGER: bool = true;

    fn detect(_: Avx512) -> Option<Self> {
        Products::Int16.is_available(SimdLevel::Avx512).then_some(Self(()))
    }

    enter!("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx2,fma,f16c");

    #[inline(always)]
    fn pack(self, [low, high]: [Vector; 2]) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        cast(unsafe {
            let (low, high) = (_mm512_cvtps_epi32(cast(low)), _mm512_cvtps_epi32(cast(high)));
            _mm512_mask_blend_epi16(0xaaaa_aaaa, low, _mm512_slli_epi32::<16>(high))
        })
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, sums: Vector) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        cast(unsafe { dot_512(cast(a), cast(b), cast(sums)) })
    }

    #[inline(always)]
    fn to_f32(self, sums: Vector) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        cast(unsafe { _mm512_cvtepi32_ps(cast(sums)) })
    }
}

#[derive(Clone, Copy)]
pub struct Avx2Int16(Avx2);

impl Product<Avx2> for Avx2Int16 {
    const DEPTH: usize = 2;
    const IS_INTEGER: bool = true;

    fn detect(simd: Avx2) -> Option<Self> {
        Some(Self(simd))
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.enter(work)
    }

    #[inline(always)]
    fn pack(self, [low, high]: [avx2::Vector; 2]) -> avx2::Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        cast(unsafe {
            let (low, high) = (_mm256_cvtps_epi32(cast(low)), _mm256_cvtps_epi32(cast(high)));
            _mm256_blend_epi16::<0xaa>(low, _mm256_slli_epi32::<16>(high))
        })
    }

    #[inline(always)]
    fn mul_add(self, a: avx2::Vector, b: avx2::Vector, sums: avx2::Vector) -> avx2::Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        cast(unsafe { dot_256(cast(a), cast(b), cast(sums)) })
    }

    #[inline(always)]
    fn to_f32(self, sums: avx2::Vector) -> avx2::Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        cast(unsafe { _mm256_cvtepi32_ps(cast(sums)) })
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn dot_256(a: __m256i, b: __m256i, mut sums: __m256i) -> __m256i {
    // SAFETY: the instructions are enabled, and touch only these registers.
    unsafe {
        asm!(
            "vpmaddwd {products}, {a}, {b}",
            "vpaddd {sums}, {sums}, {products}",
            sums = inout(ymm_reg) sums,
            products = out(ymm_reg) _,
            a = in(ymm_reg) a,
            b = in(ymm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
