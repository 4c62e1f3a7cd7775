//! AVX-512: 32 registers of 16 lanes.

use heedful_hal::cpu::SimdLevel;

use super::{Simd, VectorBytes, avx512_instructions::*, enter, lanewise, vector_of};

#[derive(Clone, Copy)]
pub struct Avx512(());

vector_of!(__m512);

/// Folds the lanes of each of four vectors, given the operation on each width of register.
macro_rules! fold4 {
    ($vectors:ident, $of_16:ident, $of_8:ident, $of_4:ident) => {{
        let [Vector(a), Vector(b), Vector(c), Vector(d)] = $vectors;
        // SAFETY: only methods of the token use this, and it proves that the CPU has the instructions.
        unsafe {
            let ab = $of_16(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = $of_16(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let abcd =
                $of_16(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let half =
                $of_8(_mm512_castps512_ps256(abcd), _mm512_extractf32x8_ps::<1>(abcd));
            bytemuck::cast($of_4(
                _mm256_castps256_ps128(half),
                _mm256_extractf128_ps::<1>(half),
            ))
        }
    }};
}

impl Simd for Avx512 {
    type Vector = Vector;
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const MASKS_LANES: bool = true;

    fn detect() -> Option<Self> {
        SimdLevel::Avx512.is_available().then_some(Self(()))
    }

    enter!("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c");

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        Vector(unsafe { _mm512_set1_ps(value) })
    }

    lanewise! {
        add(a, b) => _mm512_add_ps(a, b);
        sub(a, b) => _mm512_sub_ps(a, b);
        mul(a, b) => _mm512_mul_ps(a, b);
        div(a, b) => _mm512_div_ps(a, b);
        mul_add(a, b, c) => _mm512_fmadd_ps(a, b, c);
        max(a, b) => _mm512_max_ps(a, b);
        select_less(a, b, then, otherwise) =>
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then);
        zero_where_less(a, b, otherwise) =>
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(a, b), otherwise);
        shift_into_exponent(a) =>
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)));
    }

    #[inline(always)]
    fn transpose_quads(
        self,
        [Vector(a), Vector(b), Vector(c), Vector(d)]: [Vector; 4],
    ) -> [Vector; 4] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let (ab_low, ab_high) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            [
                Vector(_mm512_shuffle_ps::<0x44>(ab_low, cd_low)),
                Vector(_mm512_shuffle_ps::<0xee>(ab_low, cd_low)),
                Vector(_mm512_shuffle_ps::<0x44>(ab_high, cd_high)),
                Vector(_mm512_shuffle_ps::<0xee>(ab_high, cd_high)),
            ]
        }
    }

    #[inline(always)]
    fn differing_lanes(self, Vector(a): Vector, Vector(b): Vector) -> u32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(a, b) }.into()
    }

    #[inline(always)]
    fn select_lanes(self, bits: u32, Vector(then): Vector, Vector(otherwise): Vector) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        Vector(unsafe { _mm512_mask_blend_ps(bits as u16, otherwise, then) })
    }

    #[inline(always)]
    fn nonzero_bytes(self, bytes: &[u8; 64]) -> u64 {
        let Vector(bytes) = bytemuck::cast(*bytes);
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_test_epi8_mask(_mm512_castps_si512(bytes), _mm512_castps_si512(bytes)) }
    }

    #[inline(always)]
    unsafe fn load_quads(self, from: *const f32, stride: usize) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the four addresses.
        unsafe {
            let one = _mm512_castps128_ps512(_mm_loadu_ps(from));
            let two = _mm512_insertf32x4::<1>(one, _mm_loadu_ps(from.add(stride)));
            let three = _mm512_insertf32x4::<2>(two, _mm_loadu_ps(from.add(2 * stride)));
            Vector(_mm512_insertf32x4::<3>(three, _mm_loadu_ps(from.add(3 * stride))))
        }
    }

    #[inline(always)]
    fn sum4(self, vectors: [Vector; 4]) -> [f32; 4] {
        fold4!(vectors, _mm512_add_ps, _mm256_add_ps, _mm_add_ps)
    }

    #[inline(always)]
    fn max4(self, vectors: [Vector; 4]) -> [f32; 4] {
        fold4!(vectors, _mm512_max_ps, _mm256_max_ps, _mm_max_ps)
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 32 bytes.
        Vector(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 32 bytes.
        unsafe {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            Vector(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide)))
        }
    }

    #[inline(always)]
    unsafe fn load_e4m3(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 16 bytes.
        unsafe {
            let shifted =
                _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            let next = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
            let top_bit = _mm256_and_si256(next, _mm256_set1_epi16(0x4000));
            Vector(_mm512_cvtph_ps(_mm256_xor_si256(shifted, top_bit)))
        }
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 16 bytes.
        Vector(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) })
    }

    /// One register holds all 16 values that the block can have, and a permute looks them up.
    #[inline(always)]
    unsafe fn load_q4_pair(self, quants: *const u8, _: usize, d: Vector) -> [Vector; 2] {
        let levels: [f32; 16] = std::array::from_fn(|q| q as f32 - 8.0);
        let Vector(values) = self.mul(d, bytemuck::cast(levels));
        // SAFETY: `self` proves the instructions, and the caller the 16 bytes.
        unsafe {
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(quants.cast()));
            [
                Vector(_mm512_permutexvar_ps(bytes, values)),
                Vector(_mm512_permutexvar_ps(_mm512_srli_epi32::<4>(bytes), values)),
            ]
        }
    }

    #[inline(always)]
    fn splat_f16(self, bits: u16) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        Vector(unsafe { _mm512_cvtph_ps(_mm256_set1_epi16(bits.cast_signed())) })
    }

    #[inline(always)]
    unsafe fn load_e5m2(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 16 bytes.
        unsafe {
            let wide = _mm256_cvtepu8_epi16(_mm_loadu_si128(from.cast()));
            Vector(_mm512_cvtph_ps(_mm256_slli_epi16::<8>(wide)))
        }
    }

    #[inline(always)]
    fn to_f16(self, Vector(a): Vector) -> VectorBytes {
        // SAFETY: `self` proves that the CPU has the instructions.
        bytemuck::cast(unsafe { [_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a); 2] })
    }

    #[inline(always)]
    fn pad_with_zeros(self, bytes: &[u8]) -> VectorBytes {
        let wanted = u64::MAX.unbounded_shr(64 - bytes.len().min(64) as u32);
        let start = bytes.as_ptr();
        // SAFETY: `self` proves the instructions, and each load, or its mask, is within `bytes`.
        bytemuck::cast(Vector(unsafe {
            // A masked load waits for the cache line past the end too, which nobody prefetched.
            _mm512_castsi512_ps(match bytes.len() {
                0 => _mm512_setzero_si512(),
                16 => _mm512_zextsi128_si512(_mm_loadu_si128(start.cast())),
                32 => _mm512_zextsi256_si512(_mm256_loadu_si256(start.cast())),
                _ => _mm512_maskz_loadu_epi8(wanted, start.cast()),
            })
        }))
    }
}
