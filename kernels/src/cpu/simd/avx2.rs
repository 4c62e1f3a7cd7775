//! AVX2 with FMA and F16C: 16 registers of 8 lanes.

use std::arch::x86_64::*;

use heedful_hal::cpu::SimdLevel;

use super::{Simd, VectorBytes, enter, lanewise, vector_of};

#[derive(Clone, Copy)]
pub struct Avx2(());

vector_of!(__m256);

/// Folds the lanes of each of four vectors, given the operation on each width of register.
macro_rules! fold4 {
    ($vectors:ident, $of_8:ident, $of_4:ident) => {{
        let [Vector(a), Vector(b), Vector(c), Vector(d)] = $vectors;
        // SAFETY: only methods of the token use this, and it proves that the CPU has the instructions.
        unsafe {
            let ab = $of_8(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = $of_8(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let abcd =
                $of_8(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            bytemuck::cast($of_4(
                _mm256_castps256_ps128(abcd),
                _mm256_extractf128_ps::<1>(abcd),
            ))
        }
    }};
}

impl Simd for Avx2 {
    type Vector = Vector;
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    fn detect() -> Option<Self> {
        SimdLevel::Avx2.is_available().then_some(Self(()))
    }

    enter!("avx2,fma,f16c");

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
        zero_where_less(a, b, otherwise) =>
            _mm256_and_ps(_mm256_cmp_ps::<_CMP_NLT_UQ>(a, b), otherwise);
        shift_into_exponent(a) =>
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)));
    }

    #[inline(always)]
    fn transpose_quads(
        self,
        [Vector(a), Vector(b), Vector(c), Vector(d)]: [Vector; 4],
    ) -> [Vector; 4] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            [
                Vector(_mm256_shuffle_ps::<0x44>(ab_low, cd_low)),
                Vector(_mm256_shuffle_ps::<0xee>(ab_low, cd_low)),
                Vector(_mm256_shuffle_ps::<0x44>(ab_high, cd_high)),
                Vector(_mm256_shuffle_ps::<0xee>(ab_high, cd_high)),
            ]
        }
    }

    #[inline(always)]
    fn differing_lanes(self, Vector(a): Vector, Vector(b): Vector) -> u32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NEQ_UQ>(a, b)) }.cast_unsigned()
    }

    #[inline(always)]
    fn select_lanes(self, bits: u32, Vector(then): Vector, Vector(otherwise): Vector) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let to_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
            let signs = _mm256_sllv_epi32(_mm256_set1_epi32(bits.cast_signed()), to_sign);
            Vector(_mm256_blendv_ps(otherwise, then, _mm256_castsi256_ps(signs)))
        }
    }

    #[inline(always)]
    fn nonzero_bytes(self, bytes: &[u8; 64]) -> u64 {
        let [Vector(low), Vector(high)] = bytemuck::cast(*bytes);
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(
                _mm256_castps_si256(low),
                _mm256_setzero_si256(),
            ));
            let high = _mm256_movemask_epi8(_mm256_cmpeq_epi8(
                _mm256_castps_si256(high),
                _mm256_setzero_si256(),
            ));
            !bytemuck::cast::<_, u64>([low, high])
        }
    }

    #[inline(always)]
    unsafe fn load_quads(self, from: *const f32, stride: usize) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller both addresses.
        Vector(unsafe { _mm256_loadu2_m128(from.add(stride), from) })
    }

    #[inline(always)]
    fn sum4(self, vectors: [Vector; 4]) -> [f32; 4] {
        fold4!(vectors, _mm256_add_ps, _mm_add_ps)
    }

    #[inline(always)]
    fn max4(self, vectors: [Vector; 4]) -> [f32; 4] {
        fold4!(vectors, _mm256_max_ps, _mm_max_ps)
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
    unsafe fn load_e4m3_pair(self, from: *const u8) -> [Vector; 2] {
        // SAFETY: `self` proves the instructions, and the caller the 16 bytes.
        unsafe {
            let shifted =
                _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            let next = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
            let halves =
                _mm256_xor_si256(shifted, _mm256_and_si256(next, _mm256_set1_epi16(0x4000)));
            let (low, high) =
                (_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            [Vector(_mm256_cvtph_ps(low)), Vector(_mm256_cvtph_ps(high))]
        }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 8 bytes.
        Vector(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))) })
    }

    /// A shuffle puts each byte in bits 8 to 15 of the float 2¹⁵, so nothing is converted. Masking
    /// then leaves 2¹⁵ + q for a low half, or with a bit of the exponent gone 2¹¹ + q for a high one.
    #[inline(always)]
    unsafe fn load_q4_pair(self, quants: *const u8, pair: usize, d: Vector) -> [Vector; 2] {
        const EXPONENT: i32 = 0x4700_0000;
        // Each half of the register keeps the two words that it needs, and the exponent in another.
        const fn places(first: i32) -> [i32; 8] {
            let (mut lanes, mut lane) = ([0; 8], 0);
            while lane < 8 {
                let exponent = if lane < 4 { 7 } else { 3 };
                lanes[lane as usize] = exponent << 24 | 0x0080_0080 | (first + lane) << 8;
                lane += 1;
            }
            lanes
        }
        let (kept, base) = if pair == 0 { (0x4700_0f00, 32_768.0) } else { (0x4500_f000, 2_048.0) };
        let mut values = [self.mul(d, self.splat(-8.0 - base)); 2];
        for (value, places) in values.iter_mut().zip(const { [places(0), places(8)] }) {
            // SAFETY: `self` proves the instructions, and the caller the 16 bytes.
            let q = unsafe {
                let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(quants.cast()));
                let bytes = _mm256_blend_epi32::<0b0101_1010>(twice, _mm256_set1_epi32(EXPONENT));
                let floats = _mm256_shuffle_epi8(bytes, bytemuck::cast(places));
                _mm256_castsi256_ps(_mm256_and_si256(floats, _mm256_set1_epi32(kept)))
            };
            *value = self.mul_add(Vector(q), d, *value);
        }
        values
    }

    #[inline(always)]
    fn splat_f16(self, bits: u16) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        Vector(unsafe { _mm256_cvtph_ps(_mm_set1_epi16(bits.cast_signed())) })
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
