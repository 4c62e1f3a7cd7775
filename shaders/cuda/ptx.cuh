// All the inline PTX, one instruction to a function. The test emulator defines this file's guard
// and supplies its own version of each function, so the rest of the source runs on a CPU unchanged.
#ifndef HEEDFUL_PTX_CUH
#define HEEDFUL_PTX_CUH

// The block's dynamic shared memory.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

__device__ __forceinline__ unsigned shared_address(const char* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// The value of the lane whose index differs from this one's by the bits of `mask`.
__device__ __forceinline__ float shuffle_xor(float value, int mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

// The value of lane `source` in this lane's run of `width`.
__device__ __forceinline__ unsigned shuffle(unsigned value, int source, int width) {
  return __shfl_sync(0xffffffffu, value, source, width);
}

// Whether any lane of the warp says so.
__device__ __forceinline__ bool any_lane(bool holds) { return __any_sync(0xffffffffu, holds); }

// Hides where a value came from, so that the compiler keeps it rather than work it out again in
// every turn of a loop.
__device__ __forceinline__ unsigned kept(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Zero, which the compiler cannot know, since no grid of ours has a third axis. An array that is
// indexed with it stays out of registers.
__device__ __forceinline__ unsigned hidden_zero() { return blockIdx.z; }

// 2^x to within 2 ulp. Results below 2^-126 are 0.
__device__ __forceinline__ float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float f16_to_f32(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds two values to nearest even, and packs them with `low` at the lower address.
__device__ __forceinline__ unsigned pack_f16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// a b + c on pairs of f16.
__device__ __forceinline__ unsigned fma_f16_pair(unsigned a, unsigned b, unsigned c) {
  unsigned pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// sm_89 has the instruction, but the PTX of CUDA 12.0 allows it only from sm_90.
#if __CUDA_ARCH__ >= (__CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0 ? 900 : 890)
#define WIDENS_E4M3
// Widens bytes 2i and 2i + 1 of `word`.
__device__ __forceinline__ unsigned e4m3_to_f16_pair(unsigned word, int i) {
  unsigned short halves[2];
  unsigned pair;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[i]));
  return pair;
}
#endif

// Starts a copy of 4, 8 or 16 aligned bytes to shared memory. Unless `wanted`, it reads nothing
// and writes zeros.
template <int BYTES>
__device__ __forceinline__ void copy_async(char* shared, const void* global, bool wanted) {
  const unsigned to = shared_address(shared), is_wanted = wanted;
  if constexpr (BYTES == 16) {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
        :
        : "r"(to), "l"(global), "r"(is_wanted));
  } else {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p;}"
        :
        : "r"(to), "l"(global), "r"(is_wanted), "n"(BYTES));
  }
}

// Waits for this thread's copies. Other threads see them only after a barrier.
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" : : : "memory");
}

// Loads four 8x8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of matrix i.
// Lane 4g + t gets elements 2t and 2t + 1 of row g of each.
__device__ __forceinline__ void load_matrices(unsigned (&m)[4], const char* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, but lane 4g + t gets element g of rows 2t and 2t + 1.
__device__ __forceinline__ void load_matrices_transposed(unsigned (&m)[4], const char* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// C[16x8] += A[16x16] B[16x8] on tensor cores. Lane 4g + t holds these pairs:
//   a[i]:             row g + 8 (i % 2), columns 2t + 8 (i / 2) and the next
//   b0, b1:           column g, rows 2t and the next; rows 2t + 8 and the next
//   c[2i], c[2i + 1]: row g + 8i, columns 2t and the next
__device__ __forceinline__ void mma_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0,
                                        unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0,
                                         unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
