// Turns a slot mapping that is on the GPU into the slots of an append. A thread takes a token.

struct Slot {
  int page, offset;
};

struct Params {
  long long tokens, capacity;
  // The 32-bit words of an entry of the mapping: one or two.
  long long words;
  long long pages, page_size, padding_page;
};

extern "C" __global__ void slots(const int* __restrict__ mapping, Slot* __restrict__ slots,
                                 const Params params) {
  const long long token = static_cast<long long>(blockIdx.x) * THREADS + threadIdx.x;
  if (token >= params.capacity) return;
  long long slot = -1;
  if (token < params.tokens) {
    const int* entry = mapping + token * params.words;
    slot = params.words == 1 ? *entry : *reinterpret_cast<const long long*>(entry);
  }
  const long long page = slot / params.page_size;
  const bool is_kept = slot >= 0 && page < params.pages && page != params.padding_page;
  slots[token] = {is_kept ? static_cast<int>(page) : -1,
                  is_kept ? static_cast<int>(slot % params.page_size) : 0};
}
