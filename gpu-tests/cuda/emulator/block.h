// What a kernel that g++ compiled asks of the emulated block that runs it. It includes nothing, so
// that kernels compile quickly.
#pragma once

namespace emulator {

struct Index {
  unsigned x, y, z;
};

// Constant for the life of a thread.
[[gnu::const]] Index thread_index();
[[gnu::const]] Index block_index();
[[gnu::const]] char* shared_memory();

// Each of these returns once every lane of the warp, or for the first the block, has called it.
void sync_block();
void sync_warp();
float shuffle_xor(float value, int mask);
void load_matrices(unsigned* m, const char* row, bool transposed);
void mma(float* c, const unsigned* a, unsigned b0, unsigned b1, bool is_bf16);

void copy_async(char* shared, const void* global, bool wanted);
void wait_for_copies();

// A compiled kernel, which its library exports as `emulated_NAME`.
struct Kernel {
  void (*call)(void** arguments);
  // The size of each argument, and then a zero.
  const unsigned* argument_bytes;
};

// Runs a grid. It returns what the kernel did wrong, or null.
const char* run(const Kernel& kernel, void** arguments, Index grid, unsigned threads,
                unsigned shared_bytes);

}  // namespace emulator
