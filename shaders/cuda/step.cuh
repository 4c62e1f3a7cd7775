// One step as the attention kernels see it: the work list, a layer's tensors, and how a row's
// softmax ends. kernels/src/cuda/{work,params}.rs hold the same structs for the host.
//
// A row is one query head of one token. The rows that read a KV head are numbered token by token
// and then head by head, so a block of consecutive rows reads K and V once for the whole group.

constexpr int GROUP = Q_HEADS / KV_HEADS;

// Scores are kept as powers of two where that saves a multiply and cannot overflow: a bias may be
// the lowest f32, which has no room for a factor of log2(e).
constexpr bool BASE_TWO = sizeof(Q) == 2 && !HAS_SOFTCAP && !HAS_ALIBI && !HAS_BIAS;
constexpr float LOG2_E = 1.44269504088896341f;
constexpr float LN_2 = 0.693147180559945309f;

// The exponential of a difference of scores.
DEVICE float weight(float difference) {
  return exp2_approx(BASE_TWO ? difference : difference * LOG2_E);
}

// What one token sees. Positions are 64-bit, so the host turns them into indices of keys.
struct alignas(16) Query {
  int first_key, end_key;
  // ALiBi's distance to key j is gap + |nearest_key - j|.
  int nearest_key;
  float gap;
};

// Consecutive rows of one sequence, and a range of its keys. Each KV head gives it one block.
struct alignas(16) Work {
  int q_row, first_token;  // The first row's token in Q.
  int first_query;         // That token's Query.
  int first_head;          // The first row's head within its group.
  int rows;
  int first_key, end_key;
  int first_common_key, end_common_key;  // The keys that all the rows see, which need no mask.
  int key_row;
  int key_base;  // Key 0's token in K, or its entry of the page list.
  int partial;   // Where a split leaves its state, or -1 if the keys are not split.
};

// A bucket fixes the capacity, and so the grid. Blocks past the count leave at once.
struct WorkList {
  int count;
  Work items[CAPACITY];
};

struct Params {
  Layout q, k, v, out, lse, mask, bias;
  float scale, v_scale, softcap;
  int has_lse;
};

// Everything that an attention kernel is given. Absent tensors are never read.
struct Step {
  const Query* queries;
  const int* pages;
  const Q* q;
  const K* k;
  const V* v;
  const float* sinks;
  const float* slopes;
  const unsigned char* mask;
  const float* bias;
  Q* out;
  float* lse;
  float* partials;
  const Params& params;
};

// Declares a kernel that takes a step's arguments in the host's order, and calls `body` with them.
#define STEP_KERNEL(name, body)                                                                   \
  extern "C" __global__ void __launch_bounds__(THREADS) name(                                     \
      const WorkList* __restrict__ list, const Query* __restrict__ queries,                       \
      const int* __restrict__ pages, const Q* __restrict__ q, const K* __restrict__ k,            \
      const V* __restrict__ v, const float* __restrict__ sinks, const float* __restrict__ slopes, \
      const unsigned char* __restrict__ mask, const float* __restrict__ bias,                     \
      Q* __restrict__ out, float* __restrict__ lse, float* __restrict__ partials,                 \
      const Params params) {                                                                      \
    const int item = blockIdx.x / KV_HEADS;                                                       \
    if (item >= list->count) return;                                                              \
    const Work work = list->items[item];                                                          \
    const Step step{queries, pages, q, k, v, sinks, slopes, mask, bias, out, lse, partials,       \
                    params};                                                                      \
    body(step, work, blockIdx.x % KV_HEADS);                                                      \
  }

struct Row {
  int token, head, query;

  // Rows past the last repeat it, so that they address real memory. They are never stored.
  DEVICE Row(const Work& work, int kv_head, int index) {
    const unsigned flat = work.first_head + min(index, work.rows - 1);
    token = work.first_token + flat / GROUP;
    head = kv_head * GROUP + flat % GROUP;
    query = work.first_query + flat / GROUP;
  }
};

// Turns one row's dot products into scores. A hidden key gets -inf whatever its product was.
struct Scorer {
  int first_key, end_key, nearest_key;
  float slope;
  const unsigned char* mask;
  const float* bias;

  DEVICE Scorer(const Step& step, const Work& work, const Row& row) {
    const Query query = step.queries[row.query];
    first_key = query.first_key;
    end_key = min(query.end_key, work.end_key);
    nearest_key = query.nearest_key;
    slope = HAS_ALIBI ? step.slopes[row.head] : 0.0f;
    mask = step.mask + step.params.mask.offset(work.q_row, row.token, row.head);
    bias = step.bias + step.params.bias.offset(work.q_row, row.token, row.head);
  }

  // The part that is the same for every row and key.
  DEVICE static float scaled(const Params& params, float product) {
    const float score = product * (BASE_TWO ? params.scale * LOG2_E : params.scale);
    return HAS_SOFTCAP ? params.softcap * tanhf(score * (1.0f / params.softcap)) : score;
  }

  DEVICE float adjusted(float score, int key) const {
    bool is_visible = first_key <= key && key < end_key;
    if (HAS_MASK) is_visible = is_visible && mask[key] != 0;
    if (HAS_ALIBI) score = fmaf(-slope, fabsf(static_cast<float>(nearest_key - key)), score);
    if (HAS_BIAS) {
      const float added = is_visible ? bias[key] : 0.0f;
      is_visible = is_visible && added != -infinity();
      score += added;
    }
    return is_visible ? score : -infinity();
  }
};

// A split's state for one row: its weighted sum of values, then its maximum and sum of weights.
DEVICE float* partial_state(const Step& step, int partial, int kv_head, int row) {
  const long long block = static_cast<long long>(partial) * KV_HEADS + kv_head;
  return step.partials + (block * PARTIAL_ROWS + row) * (V_DIM + 2);
}

// A split's rows are all in one tile or all of one token, so its first head is its first row.
DEVICE float* partial_state(const Step& step, const Work& work, int kv_head, int index) {
  return partial_state(step, work.partial, kv_head, work.first_head + index);
}

// How a row ends, given the score `max` that its weights are relative to, and their `sum`.
struct Ending {
  Q* out;
  float factor;
  bool is_empty;

  DEVICE Ending(const Step& step, const Work& work, const Row& row, float max, float sum,
                bool writes_lse) {
    const Params& params = step.params;
    if (BASE_TWO) max *= LN_2;
    if (HAS_ALIBI) max -= step.slopes[row.head] * step.queries[row.query].gap;
    is_empty = sum == 0.0f;
    factor = params.v_scale;
    if (HAS_SINKS) {
      const float sink = step.sinks[row.head];
      const float top = finite_or_zero(fmaxf(max, sink));
      const float share = exp2_approx((max - top) * LOG2_E);
      sum = fmaf(sum, share, exp2_approx((sink - top) * LOG2_E));
      factor *= share;
      max = top;
    }
    factor /= sum;
    out = step.out + params.out.offset(work.q_row, row.token, row.head);
    if (writes_lse && params.has_lse) {
      step.lse[params.lse.offset(work.q_row, row.token, row.head)] = max + logf(sum);
    }
  }

  DEVICE float value(float weighted_sum) const { return is_empty ? 0.0f : weighted_sum * factor; }
};
