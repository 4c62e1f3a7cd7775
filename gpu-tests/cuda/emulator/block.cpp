// Runs a grid one block at a time, with a fiber for each thread.
//
// It is as unkind as a GPU may be. A warp runs as far as it can before the next one starts, in
// an order that alternates; shared memory starts as NaN; and the target of an asynchronous copy is
// NaN until its thread waits. So a missing barrier or wait gives a wrong result.

#include "block.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "guarded.h"
#include "tensor_core.h"

namespace emulator {
namespace {

constexpr unsigned WARP = 32;
constexpr int POISON = 0xff;  // NaN in every float type.
// Not a power of two, or the tops of all the stacks would share a few cache sets.
constexpr size_t STACK_BYTES = (32 << 10) + 320;

enum class Wait { Start, Exit, Block, Warp, Shuffle, Vote, Load, LoadTransposed, MmaF16, MmaBf16 };

struct Copy {
  char* to;
  const void* from;  // Null for zeros.
  unsigned bytes;
};

struct Thread {
  void* stack;
  Wait wait;
  // The operands of what it waits for.
  void* result;
  const void* operand;
  unsigned words[2];
  std::vector<Copy> copies;
};

struct Block {
  const Kernel& kernel;
  void** arguments;
  Guarded shared, stacks;
  std::vector<Thread> threads;
  Index grid;
  int sm;
  Index index = {};
  Thread* running = nullptr;
  void* scheduler = nullptr;
  const char* fault = nullptr;
  bool any_thread = false;  // At the last barrier.
};

[[gnu::tls_model("initial-exec")]] thread_local Block* block;

// Saves where to resume on this stack, and resumes the other. The compiler saves what is live.
[[gnu::always_inline]] inline void switch_stacks(void** save, void* resume) {
  asm volatile(
      "lea -128(%%rsp), %%rsp; push %%rbp; lea 1f(%%rip), %%rax; push %%rax\n"
      "mov %%rsp, (%0); mov %1, %%rsp; pop %%rax; jmp *%%rax\n"
      "1: pop %%rbp; lea 128(%%rsp), %%rsp"
      : "+D"(save), "+S"(resume)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}

void wait_for(Wait wait, void* result = nullptr, const void* operand = nullptr, unsigned first = 0,
              unsigned second = 0) {
  Thread& thread = *block->running;
  thread.wait = wait, thread.result = result, thread.operand = operand;
  thread.words[0] = first, thread.words[1] = second;
  switch_stacks(&thread.stack, block->scheduler);
}

void start_thread() {
  block->kernel.call(block->arguments);
  if (!block->running->copies.empty()) block->fault = "a thread ended with a copy in flight";
  wait_for(Wait::Exit);
}

bool check_shared(const char* shared, unsigned bytes) {
  const size_t offset = shared - block->shared.data;
  if (offset % bytes == 0 && offset < block->shared.size) return true;
  block->fault = "an access to shared memory is misaligned or out of range";
  return false;
}

void exchange(Thread* lanes) {
  for (unsigned lane = 0; lane < WARP; ++lane) {
    std::memcpy(lanes[lane].result, &lanes[lanes[lane].words[1]].words[0], 4);
  }
}

void vote(Thread* lanes) {
  const bool any = std::any_of(lanes, lanes + WARP, [](const Thread& x) { return x.words[0]; });
  for (unsigned lane = 0; lane < WARP; ++lane) *static_cast<bool*>(lanes[lane].result) = any;
}

// ldmatrix.m8n8.x4, with the PTX ISA's groupID as g and threadID_in_group as t.
void load(Thread* lanes, bool transposed) {
  uint16_t matrices[4][8][8];
  for (unsigned lane = 0; lane < WARP; ++lane) {
    if (!check_shared(static_cast<const char*>(lanes[lane].operand), 16)) return;
    std::memcpy(matrices[lane / 8][lane % 8], lanes[lane].operand, 16);
  }
  for (unsigned lane = 0; lane < WARP; ++lane) {
    const unsigned g = lane / 4, t = lane % 4;
    for (unsigned i = 0; i < 4; ++i) {
      const auto& m = matrices[i];
      static_cast<unsigned*>(lanes[lane].result)[i] =
          transposed ? m[2 * t][g] | m[2 * t + 1][g] << 16 : m[g][2 * t] | m[g][2 * t + 1] << 16;
    }
  }
}

// mma.m16n8k16, named likewise.
template <bool IS_BF16>
void multiply(Thread* lanes) {
  Matrices m;
  for (unsigned lane = 0; lane < WARP; ++lane) {
    const unsigned g = lane / 4, t = lane % 4;
    const auto* a = static_cast<const unsigned*>(lanes[lane].operand);
    const auto* c = static_cast<const float*>(lanes[lane].result);
    for (unsigned i = 0; i < 4; ++i) {
      std::memcpy(&m.a[g + 8 * (i % 2)][2 * t + 8 * (i / 2)], &a[i], 4);
      m.b[2 * t + i % 2 + 8 * (i / 2)][g] = lanes[lane].words[i / 2] >> 16 * (i % 2);
      m.c[g + 8 * (i / 2)][2 * t + i % 2] = c[i];
    }
  }
  multiply_and_add<IS_BF16>(m, block->sm);
  for (unsigned lane = 0; lane < WARP; ++lane) {
    for (unsigned i = 0; i < 4; ++i) {
      static_cast<float*>(lanes[lane].result)[i] =
          m.c[lane / 4 + 8 * (i / 2)][lane % 4 * 2 + i % 2];
    }
  }
}

// Runs a warp until it ends or reaches a block's barrier.
void run_warp(Thread* lanes, bool backwards) {
  while (!block->fault) {
    for (unsigned i = 0; i < WARP; ++i) {
      block->running = &lanes[backwards ? WARP - 1 - i : i];
      switch_stacks(&block->scheduler, block->running->stack);
    }
    const Wait wait = lanes[0].wait;
    if (std::any_of(lanes, lanes + WARP, [&](const Thread& lane) { return lane.wait != wait; })) {
      block->fault = "the lanes of a warp diverge where they must act together";
      return;
    }
    switch (wait) {
      case Wait::Warp: break;
      case Wait::Shuffle: exchange(lanes); break;
      case Wait::Vote: vote(lanes); break;
      case Wait::Load: load(lanes, false); break;
      case Wait::LoadTransposed: load(lanes, true); break;
      case Wait::MmaF16: multiply<false>(lanes); break;
      case Wait::MmaBf16: multiply<true>(lanes); break;
      default: return;
    }
  }
}

void run_block(bool backwards) {
  std::vector<Thread>& threads = block->threads;
  std::memset(block->shared.data, POISON, block->shared.size);
  for (size_t i = 0; i < threads.size(); ++i) {
    // Once the address is popped, the stack is aligned as it is after a call.
    void** top = reinterpret_cast<void**>(block->stacks.data + (i + 1) * STACK_BYTES) - 2;
    *top = reinterpret_cast<void*>(start_thread);
    threads[i].stack = top, threads[i].wait = Wait::Start;
  }
  while (!block->fault && threads[0].wait != Wait::Exit) {
    for (size_t i = 0; i < threads.size(); i += WARP) {
      run_warp(&threads[backwards ? threads.size() - WARP - i : i], backwards);
    }
    block->any_thread = false;
    for (const Thread& thread : threads) {
      block->any_thread |= thread.words[0] != 0;
      if (!block->fault && thread.wait != threads[0].wait) block->fault = "a warp skips a barrier";
    }
  }
}

}  // namespace

Index thread_index() { return {static_cast<unsigned>(block->running - &block->threads[0]), 0, 0}; }
Index block_index() { return block->index; }
Counts& counts() {
  [[gnu::tls_model("initial-exec")]] static thread_local Counts counts;
  return counts;
}

Index grid_size() { return block->grid; }
char* shared_memory() { return block->shared.data; }
void sync_warp() { wait_for(Wait::Warp); }

bool sync_block(bool holds) {
  wait_for(Wait::Block, nullptr, nullptr, holds);
  return block->any_thread;
}

unsigned shuffle(unsigned value, unsigned source_lane) {
  wait_for(Wait::Shuffle, &value, nullptr, value, source_lane);
  return value;
}

bool any_lane(bool holds) {
  wait_for(Wait::Vote, &holds, nullptr, holds);
  return holds;
}

void load_matrices(unsigned* m, const char* row, bool transposed) {
  wait_for(transposed ? Wait::LoadTransposed : Wait::Load, m, row);
}

void mma(float* c, const unsigned* a, unsigned b0, unsigned b1, bool is_bf16) {
  wait_for(is_bf16 ? Wait::MmaBf16 : Wait::MmaF16, c, a, b0, b1);
}

void start_copy(char* shared, const void* global, unsigned bytes, bool wanted) {
  if (reinterpret_cast<uintptr_t>(global) % bytes != 0) block->fault = "a copy is misaligned";
  if (!check_shared(shared, bytes)) return;
  std::memset(shared, POISON, bytes);
  counts().copied_bytes += wanted ? bytes : 0;
  block->running->copies.push_back({shared, wanted ? global : nullptr, bytes});
}

void wait_for_copies() {
  for (const auto [to, from, bytes] : block->running->copies) {
    from ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes);
  }
  block->running->copies.clear();
}

const char* run(const Kernel& kernel, void** arguments, Index grid, unsigned threads,
                unsigned shared_bytes, int sm) {
  if (threads % WARP != 0) return "the emulator runs whole warps only";
  Block state{kernel,
              arguments,
              Guarded(shared_bytes),
              Guarded(threads * STACK_BYTES),
              std::vector<Thread>(threads),
              grid,
              sm};
  block = &state;
  static thread_local bool launch_starts_backwards;
  bool backwards = launch_starts_backwards ^= true;
  for (unsigned z = 0; z < grid.z; ++z) {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x && !state.fault; ++x) {
        state.index = {x, y, z};
        const unsigned long before = counts().copied_bytes;
        run_block(backwards ^= true);
        counts().busy_blocks += counts().copied_bytes != before;
      }
    }
  }
  block = nullptr;
  return state.fault;
}

}  // namespace emulator
