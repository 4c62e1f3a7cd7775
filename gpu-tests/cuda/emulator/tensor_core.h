// A tensor core's arithmetic, which cuts where other units round.
//
// In Khattak and Mikaitis's model (arXiv 2512.07004), an H100 adds 16 products and the accumulator
// at once. Each is aligned to the largest exponent and cut to 25 fractional bits, and the sum is
// cut to f32. An A100 adds 8 products at a time, with 24 bits.
#pragma once

#include <immintrin.h>

#include <cstdint>

// C += A B. A row of B or of C is one vector.
struct Matrices {
  alignas(32) uint16_t a[16][16], b[16][8];
  alignas(32) float c[16][8];
};

using Ints = int __attribute__((vector_size(32)));

template <bool IS_BF16>
__m256 widen(const uint16_t* eight) {
  const __m128i bits = _mm_load_si128(reinterpret_cast<const __m128i*>(eight));
  return IS_BF16 ? __m256(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16))
                 : _mm256_cvtph_ps(bits);
}

// Adds `a[k] * b[k]` for each k below TERMS to `c`.
template <int TERMS, int FRACTION_BITS>
__m256 add_products(__m256 c, const float* a, const __m256* b) {
  constexpr int EXPONENT = 0x7f800000, ONE = 127 << 23, SHIFT = FRACTION_BITS << 23;
  __m256 products[TERMS], rounded = c;
  // The floor keeps both powers of two below within f32.
  Ints top = Ints{} + SHIFT + (1 << 23);
  const auto meet = [&](__m256 term) {
    top = Ints(_mm256_max_epi32(__m256i(top), __m256i(Ints(term) & EXPONENT)));
  };
  meet(c);
  for (int k = 0; k < TERMS; ++k) meet(products[k] = a[k] * b[k]), rounded += products[k];

  const __m256 last_place = __m256(top - SHIFT), inverse = __m256(2 * ONE - (top - SHIFT));
  Ints sum = Ints(_mm256_cvttps_epi32(c * inverse));
  for (const __m256 product : products) sum += Ints(_mm256_cvttps_epi32(product * inverse));
  // Where the conversion rounded away from zero, the number before it is the one that was cut.
  const __m256 nearest = _mm256_cvtepi32_ps(__m256i(sum));
  const Ints grew =
      Ints(_mm256_abs_epi32(_mm256_cvttps_epi32(nearest))) > Ints(_mm256_abs_epi32(__m256i(sum)));
  // An infinity or a NaN decides the result, whatever the rounding.
  return top == EXPONENT ? rounded : __m256(Ints(nearest) + grew) * last_place;
}

template <bool IS_BF16>
void multiply_and_add(Matrices& m, int sm) {
  __m256 b[16];
  for (int k = 0; k < 16; ++k) b[k] = widen<IS_BF16>(m.b[k]);
  for (int row = 0; row < 16; ++row) {
    alignas(32) float a[16];
    for (int k = 0; k < 16; k += 8) _mm256_store_ps(a + k, widen<IS_BF16>(m.a[row] + k));
    const __m256 c = _mm256_load_ps(m.c[row]);
    _mm256_store_ps(m.c[row],
                    sm >= 90 ? add_products<16, 25>(c, a, b)
                             : add_products<8, 24>(add_products<8, 24>(c, a, b), a + 8, b + 8));
  }
}
