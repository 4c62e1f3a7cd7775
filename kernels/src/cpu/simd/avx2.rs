//! AVX2 with FMA and F16C: 16 registers of 8 lanes.

use std::arch::x86_64::*;

use heedful_hal::cpu::SimdLevel;

use super::{Simd, VectorBytes, lanewise, vector_of};

#[derive(Clone, Copy)]
pub struct Avx2(());

vector_of!(__m256);

impl Simd for Avx2 {
    type Vector = Vector;
    const LANES: usize = 8;
    // Twelve accumulators, two vectors of the panel and a broadcast leave one register spare.
    const PANEL_VECTORS: usize = 2;
    const BROADCASTS: usize = 6;
    // Twelve would spill: a step also holds an operand for each row, and one that it has widened.
    const DECODE_ACCUMULATORS: usize = 8;

    fn detect() -> Option<Self> {
        SimdLevel::Avx2.is_available().then_some(Self(()))
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        Vector(unsafe { _mm256_set1_ps(value) })
    }

    lanewise! {
        add(a, b) => _mm256_add_ps(a, b);
        sub(a, b) => _mm256_sub_ps(a, b);
        mul(a, b) => _mm256_mul_ps(a, b);
        div(a, b) => _mm256_div_ps(a, b);
        mul_add(a, b, c) => _mm256_fmadd_ps(a, b, c);
        max(a, b) => _mm256_max_ps(a, b);
        select_less(a, b, then, otherwise) =>
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        shift_into_exponent(a) =>
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)));
    }

    #[inline(always)]
    fn interleave(self, Vector(a): Vector, Vector(b): Vector) -> [Vector; 2] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            [
                Vector(_mm256_permute2f128_ps::<0x20>(low, high)),
                Vector(_mm256_permute2f128_ps::<0x31>(low, high)),
            ]
        }
    }

    #[inline(always)]
    fn sum4(self, [Vector(a), Vector(b), Vector(c), Vector(d)]: [Vector; 4]) -> [f32; 4] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let abcd =
                _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            bytemuck::cast(_mm_add_ps(
                _mm256_castps256_ps128(abcd),
                _mm256_extractf128_ps::<1>(abcd),
            ))
        }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 16 bytes.
        Vector(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u8) -> Vector {
        // One byte shuffle of a broadcast, where a zero extension and a shift would be two steps.
        const HIGH_HALVES: [[i8; 4]; 8] = {
            let (mut lanes, mut lane) = ([[-1; 4]; 8], 0);
            while lane < 8 {
                (lanes[lane][2], lanes[lane][3]) = (2 * lane as i8, 2 * lane as i8 + 1);
                lane += 1;
            }
            lanes
        };
        // SAFETY: `self` proves the instructions, and the caller the 16 bytes.
        unsafe {
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
            Vector(_mm256_castsi256_ps(_mm256_shuffle_epi8(twice, bytemuck::cast(HIGH_HALVES))))
        }
    }

    #[inline(always)]
    unsafe fn load_e4m3(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 8 bytes.
        unsafe {
            let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
            let next = _mm_add_epi16(shifted, _mm_set1_epi16(0x80));
            let top_bit = _mm_and_si128(next, _mm_set1_epi16(0x4000));
            Vector(_mm256_cvtph_ps(_mm_xor_si128(shifted, top_bit)))
        }
    }

    #[inline(always)]
    unsafe fn load_e4m3_pair(self, [a, b]: [*const u8; 2]) -> [Vector; 2] {
        // SAFETY: `self` proves the instructions, and the caller the 8 bytes at each address.
        unsafe {
            let bytes = _mm_unpacklo_epi64(_mm_loadu_si64(a), _mm_loadu_si64(b));
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(bytes));
            let next = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
            let halves =
                _mm256_xor_si256(shifted, _mm256_and_si256(next, _mm256_set1_epi16(0x4000)));
            let (low, high) =
                (_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            [Vector(_mm256_cvtph_ps(low)), Vector(_mm256_cvtph_ps(high))]
        }
    }

    #[inline(always)]
    unsafe fn load_e5m2(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 8 bytes.
        Vector(unsafe {
            _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadu_si64(from)))
        })
    }

    #[inline(always)]
    fn to_f16(self, Vector(a): Vector) -> VectorBytes {
        // SAFETY: `self` proves that the CPU has the instructions.
        bytemuck::cast(unsafe { [_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a); 4] })
    }
}
