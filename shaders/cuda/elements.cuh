// Element types, stored as bits since NVRTC has no headers, and the layout of a tensor of them.

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }
DEVICE bool is_finite(float x) { return fabsf(x) < infinity(); }

struct F32 {
  float value;

  DEVICE float widen() const { return value; }
  DEVICE static F32 round(float x) { return {x}; }
};

struct F16 {
  unsigned short bits;

  DEVICE float widen() const { return f16_to_f32(bits); }
  DEVICE static F16 round(float x) { return {static_cast<unsigned short>(pack_f16(x, 0.0f))}; }
};

struct BF16 {
  unsigned short bits;

  DEVICE float widen() const { return __uint_as_float(static_cast<unsigned>(bits) << 16); }
  DEVICE static BF16 round(float x) { return {static_cast<unsigned short>(pack_bf16(x, 0.0f))}; }
};

// Rounds to an 8-bit float, to nearest even and saturating. Only sm_89 and later can in hardware.
template <int MANTISSA, int BIAS>
DEVICE unsigned char round_to_8_bits(float x, float largest) {
  constexpr int DROPPED = 23 - MANTISSA;
  const float magnitude = fminf(fabsf(x), largest);
  const unsigned bits = __float_as_uint(magnitude);
  // Adding a number whose last place is the smallest subnormal rounds to a count of those.
  const unsigned anchor = (127 + 1 - BIAS + DROPPED) << 23;
  const unsigned subnormal = __float_as_uint(magnitude + __uint_as_float(anchor)) - anchor;
  const unsigned half_to_even = (1u << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1);
  const unsigned normal = (bits + half_to_even - ((127u - BIAS) << 23)) >> DROPPED;
  const unsigned code = bits < (128u - BIAS) << 23 ? subnormal : normal;
  return x != x ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
}

// Every 8-bit value is exact in f16. `pair(word, i)` widens bytes 2i and 2i + 1 of a word at once.
constexpr unsigned BOTH_HALVES = 0x10001;

DEVICE unsigned multiply_pairs(unsigned a, unsigned b) {
  return fma_f16_pair(a, b, /* -0 */ 0x8000 * BOTH_HALVES);
}

// Bytes 2i and 2i + 1 of `word`, each as the high byte of a half.
DEVICE unsigned to_high_bytes(unsigned word, int i) {
  return __byte_perm(word, 0, i == 0 ? 0x1404 : 0x3424);
}

// The same bytes, each as the low byte of a half whose high byte is `high`.
DEVICE unsigned to_low_bytes(unsigned word, int i, unsigned high = 0) {
  return __byte_perm(word, high, i == 0 ? 0x4140 : 0x4342);
}

// In an f16 with these bits, which is 1,024, the last place is worth 1.
constexpr unsigned WHOLE = 0x6400, ONE = 0x3c00, NEGATIVE = 0x8000;

// `pair(word, i, ratio)` also multiplies by a pair of f16 that are at most 2^RATIO_BITS, and gives
// the products in units of RATIO_UNIT.
//
// Unsigned codes are then taken as subnormals. Their offset is a power of two, so its product with
// the ratio is exact, and one instruction both subtracts and multiplies.
DEVICE unsigned offset_times(unsigned offset, unsigned ratio) {
  return multiply_pairs(ratio, (NEGATIVE + offset) * BOTH_HALVES);
}

struct Integer {
  static constexpr int RATIO_BITS = 15;
  static constexpr float RATIO_UNIT = 0x1p24f;
};

struct SmallFloat {
  static constexpr int RATIO_BITS = 0;
  static constexpr float RATIO_UNIT = 1.0f;
};

struct F8E4M3 : SmallFloat {
  unsigned char bits;

  static constexpr float LARGEST = 448.0f;
  DEVICE float widen() const { return f16_to_f32(pair(bits, 0)); }
  DEVICE static F8E4M3 round(float x) { return {{}, round_to_8_bits<3, 7>(x, LARGEST)}; }

  DEVICE static unsigned pair(unsigned word, int i) {
#ifdef WIDENS_E4M3
    return e4m3_to_f16_pair(word, i);
#else
    return pair_by_shifts(word, i);
#endif
  }

  DEVICE static unsigned pair(unsigned word, int i, unsigned ratio) {
    return multiply_pairs(pair(word, i), ratio);
  }

  // In an f16's place the same fields mean a 256th as much. Only NaN's carry into the top bit.
  DEVICE static unsigned pair_by_shifts(unsigned word, int i) {
    const unsigned bytes = to_high_bytes(word, i), magnitude = bytes >> 1 & 0x3f80 * BOTH_HALVES;
    const unsigned nan = (magnitude + 0x80 * BOTH_HALVES) & 0x4000 * BOTH_HALVES;
    const unsigned signs = bytes & 0x8000 * BOTH_HALVES;
    return multiply_pairs(signs | magnitude | nan, /* 256 */ 0x5c00 * BOTH_HALVES);
  }
};

struct F8E5M2 : SmallFloat {
  unsigned char bits;

  static constexpr float LARGEST = 57344.0f;
  DEVICE float widen() const { return f16_to_f32(pair(bits, 0)); }
  DEVICE static F8E5M2 round(float x) { return {{}, round_to_8_bits<2, 15>(x, LARGEST)}; }
  DEVICE static unsigned pair(unsigned word, int i) { return to_high_bytes(word, i); }

  DEVICE static unsigned pair(unsigned word, int i, unsigned ratio) {
    return multiply_pairs(pair(word, i), ratio);
  }
};

struct I8 : Integer {
  signed char value;

  static constexpr float LARGEST = 127.0f;
  DEVICE float widen() const { return value; }
  DEVICE static I8 saturate(float whole) {
    const float held = whole != whole ? 0.0f : fminf(fmaxf(whole, -128.0f), LARGEST);
    return {{}, static_cast<signed char>(held)};
  }
  DEVICE static I8 round(float x) { return saturate(rintf(x)); }

  DEVICE static unsigned pair(unsigned word, int i) {
    const unsigned raised = to_low_bytes(word ^ 0x80808080, i, WHOLE >> 8);
    return fma_f16_pair(raised, ONE * BOTH_HALVES, (NEGATIVE + WHOLE + 128) * BOTH_HALVES);
  }

  DEVICE static unsigned pair(unsigned word, int i, unsigned ratio) {
    return fma_f16_pair(to_low_bytes(word ^ 0x80808080, i), ratio, offset_times(128, ratio));
  }
};

template <class A, class B>
constexpr bool IS_SAME = false;
template <class A>
constexpr bool IS_SAME<A, A> = true;

template <bool CONDITION, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool CONDITION, class A, class B>
using Either = typename Choice<CONDITION, A, B>::Type;

// Elements that one instruction moves.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  T at[N];
};

// Rounds two values at once, which the 16-bit types do in one instruction.
template <class T>
DEVICE unsigned pack(float low, float high) {
  static_assert(IS_SAME<T, F16> || IS_SAME<T, BF16>);
  return IS_SAME<T, F16> ? pack_f16(low, high) : pack_bf16(low, high);
}

template <class T>
DEVICE T* kept(T* pointer) {
  const auto bits = reinterpret_cast<unsigned long long>(pointer);
  const unsigned long long high = kept(static_cast<unsigned>(bits >> 32));
  return reinterpret_cast<T*>(high << 32 | kept(static_cast<unsigned>(bits)));
}

// Where the heads of a [rows, tokens, heads, dim] tensor lie, in bytes.
struct Layout {
  unsigned long long strides[3];
  // The largest power of two, up to 16, that divides every head's address.
  unsigned long long alignment;

  template <class T>
  DEVICE T* at(T* tensor, unsigned row, unsigned token, unsigned head) const {
    return (T*)((char*)tensor + head * strides[2] + row * strides[0] + token * strides[1]);
  }
};

// Combines a value over the lanes that differ only in the bits from FIRST up to, but not, END.
template <int FIRST, int END>
DEVICE float max_over_lanes(float value) {
#pragma unroll
  for (int mask = FIRST; mask < END; mask *= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

template <int FIRST, int END>
DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int mask = FIRST; mask < END; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

// 2^exponent, from -126 to 127. 128 gives infinity.
DEVICE float power_of_two(int exponent) { return __uint_as_float(exponent + 127 << 23); }

// The exponent of a magnitude, held where its inverse has room to be scaled.
DEVICE int exponent_of(float x) {
  return max(static_cast<int>(__float_as_uint(x) >> 23) - 127, -110);
}

// What a maximum is subtracted as: with no finite score, -inf - -inf would give NaN.
DEVICE float finite_or_zero(float max) { return max == -infinity() ? 0.0f : max; }

// Calls `visit(i)` for each i below N, which is a constant once the loop is unrolled.
template <int N, class Visit>
DEVICE void unrolled(Visit visit) {
#pragma unroll
  for (int i = 0; i < N; ++i) visit(i);
}
