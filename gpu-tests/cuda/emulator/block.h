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
[[gnu::const]] Index grid_size();
[[gnu::const]] char* shared_memory();

// Each of these returns once every lane of the warp, or for the first the block, has called it.
// Those that give a bool say whether it holds for any of them.
bool sync_block(bool holds = false);
void sync_warp();
unsigned shuffle(unsigned value, unsigned source_lane);
bool any_lane(bool holds);
void load_matrices(unsigned* m, const char* row, bool transposed);
void mma(float* c, const unsigned* a, unsigned b0, unsigned b1, bool is_bf16);

void start_copy(char* shared, const void* global, unsigned bytes, bool wanted);
void wait_for_copies();

// What the kernels that this thread ran have copied to shared memory, and in how many blocks.
struct Counts {
  unsigned long copied_bytes, busy_blocks;
};
Counts& counts();

// A compiled kernel, which its library exports as `emulated_NAME`.
struct Kernel {
  void (*call)(void** arguments);
  // The size of each argument, and then a zero.
  const unsigned* argument_bytes;
};

// Runs a grid as architecture `sm` would. It returns what the kernel did wrong, or null.
const char* run(const Kernel& kernel, void** arguments, Index grid, unsigned threads,
                unsigned shared_bytes, int sm);

}  // namespace emulator
