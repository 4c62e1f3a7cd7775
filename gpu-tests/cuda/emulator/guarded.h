// Memory that ends at an unmapped page, so that running off its end is a crash.
#pragma once

#include <sys/mman.h>

#include <cstddef>

class Guarded {
 public:
  static constexpr size_t PAGE = 4096;

  // The start is aligned to 16 bytes, so up to 15 past the end go unnoticed.
  explicit Guarded(size_t bytes) : size(bytes), mapped_((bytes + PAGE - 1) / PAGE * PAGE + PAGE) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    mapping_ = static_cast<char*>(mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, flags, -1, 0));
    if (mapping_ == MAP_FAILED) return;
    mprotect(mapping_ + mapped_ - PAGE, PAGE, PROT_NONE);
    data = mapping_ + mapped_ - PAGE - (bytes + 15) / 16 * 16;
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() {
    if (data) munmap(mapping_, mapped_);
  }

  // Gives the pages back, so that a large buffer costs nothing until it is touched.
  void zero() { madvise(mapping_, mapped_ - PAGE, MADV_DONTNEED); }

  char* data = nullptr;  // Null if there was no room.
  const size_t size;

 private:
  char* mapping_;
  size_t mapped_;
};
