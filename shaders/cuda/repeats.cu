// Marks the entries of each key list that an earlier entry equals, so that a list is a set.
//
// A block takes a list, and keeps a bit in shared memory for each value in a window. Most lists
// have no repeat, and two passes in any order show that. Only the others are gone through in order.

constexpr unsigned WINDOW_WORDS = SHARED_BYTES / sizeof(unsigned) - THREADS;
constexpr unsigned WINDOW = 32 * WINDOW_WORDS;

DEVICE unsigned* shared_words() { return reinterpret_cast<unsigned*>(shared_memory()); }

// A list's entries, less the first value of a window. Those outside it are WINDOW or more.
struct Window {
  const int* list;
  int entries;
  unsigned first;

  DEVICE unsigned operator[](int index) const { return list[index] - first; }

  template <class Visit>
  DEVICE void for_each(Visit visit) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < entries; i += THREADS) {
      const unsigned value = (*this)[i];
      if (value < WINDOW) visit(shared_words()[value / 32], 1u << value % 32);
    }
  }

  // Only the words that the list will use.
  DEVICE void clear() const {
    for_each([](unsigned& word, unsigned) { word = 0; });
    __syncthreads();
  }

  DEVICE bool has_repeats() const {
    unsigned found = 0;
    clear();
    for_each([&](unsigned& word, unsigned bit) { found |= atomicOr(&word, bit) & bit; });
    return __syncthreads_or(found != 0);
  }

  DEVICE void mark_repeats(unsigned* repeats) const {
    unsigned* const turn = shared_words() + WINDOW_WORDS;
    clear();
    for (int start = 0; start < entries; start += THREADS) {
      const int index = start + threadIdx.x;
      const unsigned value = index < entries ? (*this)[index] : WINDOW;
      turn[threadIdx.x] = value;
      bool is_repeat = value < WINDOW && shared_words()[value / 32] >> value % 32 & 1;
      __syncthreads();
      if (value < WINDOW) {
        for (int i = threadIdx.x; i > 0 && !is_repeat; --i) is_repeat = turn[i - 1] == value;
        atomicOr(&shared_words()[value / 32], 1u << value % 32);
        if (is_repeat) atomicOr(&repeats[index / 32], 1u << index % 32);
      }
      __syncthreads();
    }
  }
};

DEVICE void mark_list(const StepView& step, const List<Item>& list) {
  if (!Work::exists(list)) return;
  const Work work(list);
  const bool is_shared = step.params.key_indices.strides[2] == 0;
  if (work.split > 0 || work.first_head > 0 || (is_shared && work.kv_head > 0)) return;

  const Query query = work.row(step, 0).query;
  const int entries = step.params.list_entries;
  unsigned* const repeats = repeats_of(step, work);
  for (int word = threadIdx.x; 32 * word < entries; word += THREADS) repeats[word] = 0;

  // Only the entries that the token may see matter.
  if (query.seen.start >= query.seen.end) return;
  const int start = HAS_RANGES ? step.ranges[query.seen.start].start : query.seen.start;
  const int end = HAS_RANGES ? step.ranges[query.seen.end - 1].end : query.seen.end;
  for (unsigned first = start / INDEX_BLOCK; first <= (end - 1) / INDEX_BLOCK; first += WINDOW) {
    const Window window{list_of(step, work, query), entries, first};
    if (window.has_repeats()) window.mark_repeats(repeats);
  }
}

STEP_KERNEL(mark_repeats, Item, mark_list)
