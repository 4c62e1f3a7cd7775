// Element types, stored as bits since NVRTC has no headers, and the layout of a tensor of them.

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }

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

struct F8E4M3 {
  unsigned char bits;

  // In an f16's place the same fields mean a 256th as much, subnormals included.
  DEVICE float widen() const {
    const unsigned magnitude = bits & 0x7f;
    return 256.0f * f16_to_f32(magnitude == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | magnitude << 7);
  }
  DEVICE static F8E4M3 round(float x) { return {round_to_8_bits<3, 7>(x, 448.0f)}; }
};

struct F8E5M2 {
  unsigned char bits;

  DEVICE float widen() const { return f16_to_f32(bits << 8); }
  DEVICE static F8E5M2 round(float x) { return {round_to_8_bits<2, 15>(x, 57344.0f)}; }
};

template <class A, class B>
constexpr bool IS_SAME = false;
template <class A>
constexpr bool IS_SAME<A, A> = true;

// Elements that one instruction moves.
template <class T, int N>
struct alignas(N * sizeof(T)) Vector {
  T at[N];
};

// Rounds two values at once, which the 16-bit types do in one instruction.
template <class T>
DEVICE unsigned pack(float low, float high) {
  static_assert(IS_SAME<T, F16> || IS_SAME<T, BF16>);
  return IS_SAME<T, F16> ? pack_f16(low, high) : pack_bf16(low, high);
}

// Where the rows of a [rows, tokens, heads, dim] tensor lie, in elements.
struct Layout {
  long long strides[3];
  // Whether every row starts at a multiple of 16 bytes.
  long long is_aligned;

  DEVICE long long offset(int row, int token, int head) const {
    return row * strides[0] + token * strides[1] + head * strides[2];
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

// What a maximum is subtracted as: with no finite score, -inf - -inf would give NaN.
DEVICE float finite_or_zero(float max) { return max == -infinity() ? 0.0f : max; }
