// One step as the attention kernels see it: the plan's tables and a layer's tensors.
// kernels/src/cuda/{records,params}.rs hold the same structs for the host.
//
// A row is one query head of one token. The rows that read a KV head are numbered token by token
// and then head by head, so a block of consecutive rows reads K and V once for the whole group.

constexpr int GROUP = Q_HEADS / KV_HEADS;

struct alignas(8) Range {
  int start, end;

  DEVICE bool holds(int index) const { return start <= index && index < end; }
};

// A new token. Positions are 64-bit, so the host turns them into indices of keys.
struct alignas(16) Query {
  int q_row, token;
  // The keys that it sees by position or, with key ranges, its entries of the table of those.
  Range seen;
  // ALiBi's distance to key j is gap + |nearest_key - j|.
  int nearest_key;
  float gap;
  // With several splits, head h leaves the state of split s at first_state + h * splits + s.
  int first_state, splits;
};

// Keys that some row of an item sees, and whether all of them do.
struct alignas(16) Segment {
  Range keys;
  int is_whole;
};

// A tile of rows and a split of their keys. Each KV head gives it one block.
struct alignas(16) Item {
  int first_member;  // The first row's entry in the table of tokens.
  int first_head;    // The first row's head within its group.
  int rows, split;
  // From the first key that a row sees to the last. With key lists, places in the list.
  Range keys;
  // The keys that all the rows see or, with key ranges, its entries of the table of segments.
  Range common;
  int key_row;
  int key_base;    // Key 0's token in K, or its entry of the page table.
  int origin;      // Added to a key's index, the low bits of its position.
  int first_word;  // Where the survey of its masks starts.
};

// A bucket fixes the grid. Blocks past the count leave at once.
template <class T>
struct List {
  alignas(16) int count;
  alignas(16) char first;

  DEVICE int size() const { return min(count, CAPACITY); }
  DEVICE T operator[](int index) const { return reinterpret_cast<const T*>(&first)[index]; }
};

struct Params {
  Layout q, k, v, k_scales, v_scales, out, lse, mask, bias, key_indices;
  // A score is a product times `factor`, in units of `to_natural` nats or `to_log2` bits.
  float factor, to_natural, to_log2, from_log2;
  float v_scale, softcap;
  int has_lse, list_entries;
};

// A kernel's arguments, in the host's order. Absent tensors are never read.
// clang-format off
#define STEP_ARGUMENTS(each)                                                                 \
  each(const Query*, queries) each(const int*, members) each(const Range*, ranges)           \
  each(const Segment*, segments) each(const int*, pages)                                     \
  each(const char*, q) each(const char*, k) each(const char*, v)                             \
  each(const float*, k_scales) each(const float*, v_scales)                                  \
  each(const float*, sinks) each(const float*, slopes)                                       \
  each(const unsigned char*, mask) each(const float*, bias) each(const int*, key_indices)    \
  each(Q*, out) each(float*, lse) each(float*, states) each(unsigned*, survey)
// clang-format on
#define AS_FIELD(type, name) type name;
#define AS_PARAMETER(type, name) type __restrict__ name,
#define AS_ARGUMENT(type, name) name,

struct StepView {
  STEP_ARGUMENTS(AS_FIELD)
  const Params& params;
};

// Declares a kernel that calls `body` with its step and its list of `T`.
#define STEP_KERNEL(name, T, body)                                                               \
  extern "C" __global__ void __launch_bounds__(THREADS, 1)                                       \
      name(const List<T>* __restrict__ list, STEP_ARGUMENTS(AS_PARAMETER) const Params params) { \
    body(StepView{STEP_ARGUMENTS(AS_ARGUMENT) params}, *list);                                   \
  }

struct Row {
  Query query;
  int head;

  // Where the row's part of a tensor like Q lies.
  template <class T>
  DEVICE T* in(T* tensor, const Layout& layout) const {
    return layout.at(tensor, query.q_row, query.token, head);
  }
};

// What one block works on. Neighbouring blocks take the KV heads of one item.
struct Work : Item {
  int kv_head;

  DEVICE static bool exists(const List<Item>& list) { return blockIdx.x / KV_HEADS < list.size(); }
  DEVICE explicit Work(const List<Item>& list)
      : Item(list[blockIdx.x / KV_HEADS]), kv_head(blockIdx.x % KV_HEADS) {}

  // Rows past the last repeat it, so that they address real memory. They are never stored.
  DEVICE Row row(const StepView& step, int index) const {
    const unsigned flat = first_head + min(index, rows - 1);
    const int head = kv_head * GROUP + flat % GROUP;
    return {step.queries[step.members[first_member + flat / GROUP]], head};
  }
};
