// Checks lengths and slots that are on the GPU. A thread takes one entry.

// `fault` has its low VALUE_BITS free for the bad value, which saturates.
__device__ void raise_flag(long long* flag, long long fault, long long value) {
  const long long most = (1LL << (VALUE_BITS - 1)) - 1;
  const long long kept = value > most ? most : value < -most ? -most : value;
  *flag = fault | (kept & (2 * most + 1));
}

__device__ long long own_entry() {
  return static_cast<long long>(blockIdx.x) * THREADS + threadIdx.x;
}

struct Limits {
  long long count, low, high, fault;
};

extern "C" __global__ void flag_outside(const long long* __restrict__ values,
                                        long long* flag, const Limits limits) {
  const long long entry = own_entry();
  if (entry >= limits.count) return;
  const long long value = values[entry];
  if (value < limits.low || value > limits.high) raise_flag(flag, limits.fault, value);
}

struct Slot {
  int page, offset;
};

struct Mapping {
  long long tokens, capacity;
  // The 32-bit words of an entry: one or two.
  long long words;
  long long pages, page_size, padding_page;
  long long beyond, repeated;
};

// It is negative if the token is to be skipped.
__device__ long long slot_of(const int* entries, const Mapping& mapping, long long token) {
  if (token >= mapping.tokens) return -1;
  const int* entry = entries + token * mapping.words;
  const long long slot = mapping.words == 1 ? *entry : *reinterpret_cast<const long long*>(entry);
  return slot / mapping.page_size == mapping.padding_page ? -1 : slot;
}

// Of the tokens that name a slot, one is left as its holder. Other slots' holders are never read.
extern "C" __global__ void claim_slots(const int* __restrict__ entries, int* holders,
                                       const Mapping mapping) {
  const long long token = own_entry(), slot = slot_of(entries, mapping, token);
  if (slot >= 0 && slot / mapping.page_size < mapping.pages) holders[slot] = token;
}

extern "C" __global__ void place_slots(const int* __restrict__ entries,
                                       const int* __restrict__ holders, Slot* __restrict__ slots,
                                       long long* flag, const Mapping mapping) {
  const long long token = own_entry(), slot = slot_of(entries, mapping, token);
  if (token >= mapping.capacity) return;
  slots[token] = {-1, 0};
  if (slot < 0) return;
  const long long page = slot / mapping.page_size;
  if (page >= mapping.pages) {
    raise_flag(flag, mapping.beyond, slot);
  } else if (holders[slot] != token) {
    raise_flag(flag, mapping.repeated, slot);
  } else {
    slots[token] = {static_cast<int>(page), static_cast<int>(slot % mapping.page_size)};
  }
}
