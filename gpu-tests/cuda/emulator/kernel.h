// Lets g++ compile CUDA C++: the built-ins that our kernels use, and all of ptx.cuh.
#define HEEDFUL_PTX_CUH
#if __CUDA_ARCH__ >= 890
#define WIDENS_E4M3
#endif

#include "block.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define threadIdx (emulator::thread_index())
#define blockIdx (emulator::block_index())
#define gridDim (emulator::grid_size())
#define __syncthreads emulator::sync_block
#define __syncthreads_or emulator::sync_block
#define __syncwarp emulator::sync_warp

extern "C" float expf(float), logf(float), tanhf(float), rintf(float), roundf(float);
extern "C" float fabsf(float), sqrtf(float), fmaf(float, float, float);
extern "C" double fma(double, double, double);

inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline int max(int a, int b) { return a > b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

inline unsigned atomicOr(unsigned* word, unsigned bits) { return __sync_fetch_and_or(word, bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long bytes = static_cast<unsigned long>(high) << 32 | low;
  const auto byte = [&](int i) { return (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i; };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

using emulator::any_lane;
using emulator::shared_memory;
using emulator::wait_for_copies;

inline unsigned kept(unsigned value) { return value; }
inline unsigned hidden_zero() { return blockIdx.z; }

inline unsigned shuffle(unsigned value, int source, int width) {
  return emulator::shuffle(value, threadIdx.x % 32 / width * width + source % width);
}

inline float shuffle_xor(float value, int mask) {
  return __uint_as_float(emulator::shuffle(__float_as_uint(value), (threadIdx.x ^ mask) % 32));
}

template <int BYTES>
void copy_async(char* shared, const void* global, bool wanted) {
  emulator::start_copy(shared, global, BYTES, wanted);
}

inline float exp2_approx(float x) { return x < -126.0f ? 0.0f : __builtin_exp2f(x); }

typedef short Halves __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));

inline float f16_to_f32(unsigned short bits) {
  return __builtin_ia32_vcvtph2ps(Halves{static_cast<short>(bits)})[0];
}

inline unsigned pack_f16(float low, float high) {
  const Halves pair = __builtin_ia32_vcvtps2ph(Floats{low, high}, /* nearest even */ 0);
  return (pair[0] & 0xffffu) | (pair[1] & 0xffffu) << 16;
}

inline unsigned pack_bf16(float low, float high) {
  const auto round = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

// It rounds twice, but the kernels use it only where the result is exact.
inline unsigned fma_f16_pair(unsigned a, unsigned b, unsigned c) {
  const auto half = [&](int shift) {
    return fmaf(f16_to_f32(a >> shift), f16_to_f32(b >> shift), f16_to_f32(c >> shift));
  };
  return pack_f16(half(0), half(16));
}

inline unsigned e4m3_to_f16_pair(unsigned word, int i) {
  const auto value = [](unsigned bits) {
    const unsigned exponent = bits >> 3 & 15, fraction = bits & 7;
    const float size = 0x1p-9f * (exponent == 0 ? fraction : (8 + fraction) << (exponent - 1));
    return (bits & 0x7f) == 0x7f ? __builtin_nanf("") : bits & 0x80 ? -size : size;
  };
  return pack_f16(value(word >> 16 * i), value(word >> (16 * i + 8)));
}

inline void load_matrices(unsigned (&m)[4], const char* row) {
  emulator::load_matrices(m, row, false);
}

inline void load_matrices_transposed(unsigned (&m)[4], const char* row) {
  emulator::load_matrices(m, row, true);
}

inline void mma_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  emulator::mma(c, a, b0, b1, false);
}

inline void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  emulator::mma(c, a, b0, b1, true);
}

// Unpacks the driver's array of pointers into a kernel's arguments.
template <auto KERNEL>
struct Entry;

template <class... Arguments, void (*KERNEL)(Arguments...)>
struct Entry<KERNEL> {
  template <class T>
  static T read(const void* bytes) {
    T value;
    __builtin_memcpy(&value, bytes, sizeof(T));
    return value;
  }
  template <unsigned long... I>
  static void call(void** arguments) {
    KERNEL(read<Arguments>(arguments[I])...);
  }
  static constexpr unsigned BYTES[] = {sizeof(Arguments)..., 0};
  static constexpr emulator::Kernel EXPORT{call<__integer_pack(sizeof...(Arguments))...>, BYTES};
};

#define EMULATE(name) extern "C" const emulator::Kernel emulated_##name = Entry<name>::EXPORT;
