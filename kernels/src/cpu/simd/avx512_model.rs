//! Stands in for `avx512_instructions.rs` under `--cfg heedful_avx512_model`, so that a CPU with
//! only AVX2 can test the kernels for AVX-512 and AMX. It has the same bits, and is very slow.

#![allow(clippy::missing_safety_doc, reason = "each is as its intrinsic says")]

pub use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::cast;
use half::{bf16, f16};

type Floats = [f32; 16];
type Words = [u32; 16];
type Halves = [u16; 32];

/// Each argument is seen as the array after `as`, and the result is made of its lanes.
macro_rules! instructions {
    ($(
        $name:ident $(<$imm:ident: $imm_type:ty>)? ($($arg:ident: $type:ty as $view:ty),*)
            -> $out:ty as $lanes:ty = |$i:pat_param| $lane:expr;
    )+) => {$(
        #[inline(never)]
        pub unsafe fn $name $(<const $imm: $imm_type>)? ($($arg: $type),*) -> $out {
            $(let $arg: $view = cast($arg);)*
            cast::<$lanes, _>(from_fn(|$i| $lane))
        }
    )+};
}

/// Lane by lane on floats, by AVX2's instruction on each half.
macro_rules! by_halves {
    ($($name:ident $(<$imm:ident>)? ($($arg:ident),+) = $half:ident;)+) => {$(
        #[inline]
        #[target_feature(enable = "avx2,fma")]
        pub fn $name $(<const $imm: i32>)? ($($arg: __m512),+) -> __m512 {
            $(let $arg: [__m256; 2] = cast($arg);)+
            cast([$half $(::<$imm>)? ($($arg[0]),+), $half $(::<$imm>)? ($($arg[1]),+)])
        }
    )+};
}

by_halves! {
    _mm512_add_ps(a, b) = _mm256_add_ps;
    _mm512_sub_ps(a, b) = _mm256_sub_ps;
    _mm512_mul_ps(a, b) = _mm256_mul_ps;
    _mm512_div_ps(a, b) = _mm256_div_ps;
    _mm512_max_ps(a, b) = _mm256_max_ps;
    _mm512_fmadd_ps(a, b, c) = _mm256_fmadd_ps;
    _mm512_unpacklo_ps(a, b) = _mm256_unpacklo_ps;
    _mm512_unpackhi_ps(a, b) = _mm256_unpackhi_ps;
    _mm512_shuffle_ps<ORDER>(a, b) = _mm256_shuffle_ps;
}

instructions! {
    _mm512_set1_ps(a: f32 as f32) -> __m512 as Floats = |_| a;
    _mm512_set1_epi32(a: i32 as u32) -> __m512i as Words = |_| a;
    _mm512_setzero_si512() -> __m512i as Words = |_| 0;
    _mm512_castsi512_ps(a: __m512i as Words) -> __m512 as Words = |i| a[i];
    _mm512_castps_si512(a: __m512 as Words) -> __m512i as Words = |i| a[i];
    _mm512_castps512_ps256(a: __m512 as Words) -> __m256 as [u32; 8] = |i| a[i];
    _mm512_castps128_ps512(a: __m128 as [u32; 4]) -> __m512 as Words = |i| padded(&a, i);
    _mm512_zextsi128_si512(a: __m128i as [u32; 4]) -> __m512i as Words = |i| padded(&a, i);
    _mm512_zextsi256_si512(a: __m256i as [u32; 8]) -> __m512i as Words = |i| padded(&a, i);
    _mm512_extractf32x8_ps<HALF: usize>(a: __m512 as Words) -> __m256 as [u32; 8] = |i| a[8 * HALF + i];
    _mm512_insertf32x4<QUAD: usize>(a: __m512 as Words, b: __m128 as [u32; 4]) -> __m512 as Words =
        |i| if i / 4 == QUAD { b[i % 4] } else { a[i] };

    _mm512_and_si512(a: __m512i as Words, b: __m512i as Words) -> __m512i as Words = |i| a[i] & b[i];
    _mm512_add_epi32(a: __m512i as Words, b: __m512i as Words) -> __m512i as Words = |i| a[i].wrapping_add(b[i]);
    _mm512_slli_epi32<BITS: u32>(a: __m512i as Words) -> __m512i as Words = |i| a[i] << BITS;
    _mm512_srli_epi32<BITS: u32>(a: __m512i as Words) -> __m512i as Words = |i| a[i] >> BITS;
    _mm512_mask_blend_ps(mask: u16 as u16, a: __m512 as Words, b: __m512 as Words) -> __m512 as Words =
        |i| if mask >> i & 1 == 1 { b[i] } else { a[i] };
    _mm512_mask_blend_epi16(mask: u32 as u32, a: __m512i as Halves, b: __m512i as Halves) -> __m512i as Halves =
        |i| if mask >> i & 1 == 1 { b[i] } else { a[i] };
    _mm512_maskz_mov_ps(mask: u16 as u16, a: __m512 as Words) -> __m512 as Words =
        |i| a[i] * u32::from(mask >> i & 1);
    _mm512_permutexvar_ps(places: __m512i as Words, a: __m512 as Words) -> __m512 as Words =
        |i| a[places[i] as usize % 16];
    _mm512_permutexvar_epi16(places: __m512i as Halves, a: __m512i as Halves) -> __m512i as Halves =
        |i| a[usize::from(places[i]) % 32];
    high_halves(a: __m512i as Words, b: __m512i as Words) -> __m512i as Words = |i| a[i] >> 16 | b[i] & !0xffff;

    _mm512_cvtepu8_epi32(a: __m128i as [u8; 16]) -> __m512i as Words = |i| a[i].into();
    _mm512_cvtepi8_epi32(a: __m128i as [i8; 16]) -> __m512i as [i32; 16] = |i| a[i].into();
    _mm512_cvtepu16_epi32(a: __m256i as [u16; 16]) -> __m512i as Words = |i| a[i].into();
    _mm512_cvtepi32_ps(a: __m512i as [i32; 16]) -> __m512 as Floats = |i| a[i] as f32;
    _mm512_cvtps_epi32(a: __m512 as Floats) -> __m512i as [i32; 16] =
        |i| if a[i].abs() < 2_147_483_648.0 { a[i].round_ties_even() as i32 } else { i32::MIN };
    _mm512_cvtph_ps(a: __m256i as [f16; 16]) -> __m512 as Floats = |i| a[i].to_f32();
    _mm512_cvtps_ph<NEAREST: i32>(a: __m512 as Floats) -> __m256i as [f16; 16] = |i| f16::from_f32(a[i]);
    _mm512_cvtne2ps_pbh(high: __m512 as Floats, low: __m512 as Floats) -> __m512bh as [bf16; 32] =
        |i| bf16::from_f32(flushed(if i < 16 { low[i] } else { high[i - 16] }));

    _mm512_dpbf16_ps(sums: __m512 as Floats, a: __m512bh as [bf16; 32], b: __m512bh as [bf16; 32]) -> __m512 as Floats =
        |i| [2 * i + 1, 2 * i].iter().fold(flushed(sums[i]), |sum, &j| {
            flushed(flushed(a[j].into()).mul_add(flushed(b[j].into()), sum))
        });
    dot_512(a: __m512i as [i16; 32], b: __m512i as [i16; 32], sums: __m512i as [i32; 16]) -> __m512i as [i32; 16] =
        |i| (2 * i..2 * i + 2).fold(sums[i], |sum, j| sum.wrapping_add(i32::from(a[j]) * i32::from(b[j])));
    _mm512_reduce_ps<DOWNWARDS: i32>(a: __m512 as Floats) -> __m512 as Floats = |i| fraction(a[i]);
    _mm512_maskz_scalef_ps(mask: u16 as u16, a: __m512 as Floats, b: __m512 as Floats) -> __m512 as Floats =
        |i| if mask >> i & 1 == 1 { (f64::from(a[i]) * f64::from(b[i].floor()).exp2()) as f32 } else { 0.0 };
}

#[target_feature(enable = "avx2")]
pub fn _mm512_cmp_ps_mask<const TEST: i32>(a: __m512, b: __m512) -> u16 {
    let ([a_low, a_high], [b_low, b_high]) = (cast(a), cast(b));
    let bits = |a, b| _mm256_movemask_ps(_mm256_cmp_ps::<TEST>(a, b)) as u16;
    bits(a_low, b_low) | bits(a_high, b_high) << 8
}

pub unsafe fn _mm512_test_epi32_mask(a: __m512i, b: __m512i) -> u16 {
    let [a, b]: [Words; 2] = [a, b].map(cast);
    (0..16).map(|i| u16::from(a[i] & b[i] != 0) << i).sum()
}

pub unsafe fn _mm512_test_epi8_mask(a: __m512i, b: __m512i) -> u64 {
    let [a, b]: [[u8; 64]; 2] = [a, b].map(cast);
    (0..64).map(|i| u64::from(a[i] & b[i] != 0) << i).sum()
}

pub unsafe fn _mm512_maskz_loadu_epi8(mask: u64, from: *const i8) -> __m512i {
    // SAFETY: the caller vouches for the bytes that the mask names.
    cast::<[i8; 64], _>(from_fn(|i| if mask >> i & 1 == 1 { unsafe { *from.add(i) } } else { 0 }))
}

fn padded(words: &[u32], index: usize) -> u32 {
    words.get(index).copied().unwrap_or(0)
}

/// The instructions on bf16 take a subnormal for a zero of its sign.
fn flushed(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}

/// `x - floor(x)`, which is itself rounded down.
fn fraction(x: f32) -> f32 {
    let nearest = if x.is_infinite() { 0.0 } else { x - x.floor() };
    if f64::from(nearest) + f64::from(x.floor()) > f64::from(x) {
        nearest.next_down()
    } else {
        nearest
    }
}
