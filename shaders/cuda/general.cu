// Flash attention in f32 arithmetic, for any types and head sizes.
//
// Each warp owns up to 8 rows, so that an element read from shared memory serves 8 multiply-adds.
// For scores a lane takes a key; where large heads leave room for fewer than 32 keys, several
// lanes share one. For the output a lane takes every 32nd column, and the weights cross over
// through shared memory.

constexpr int WARP_ROWS = TILE_ROWS / (THREADS / WARP);
constexpr int LANES_PER_KEY = WARP / TILE_KEYS;
constexpr int LANE_COLUMNS = (V_DIM + WARP - 1) / WARP;

using Weights = Vector<float, 4>[WARP_ROWS][TILE_KEYS / 4];
static_assert(SHARED_BYTES == TILES_BYTES + THREADS / WARP * sizeof(Weights),
              "the host and the kernel disagree on shared memory");

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int first_row_of_warp() { return threadIdx.x / WARP * WARP_ROWS; }
DEVICE int key_of_lane() { return lane() % TILE_KEYS; }

DEVICE void multiply_keys(float (&products)[WARP_ROWS], const QTile& q, const KTile& k) {
#pragma unroll 4
  for (int start = 0; start < KTile::PADDED_DIM; start += 4 * LANES_PER_KEY) {
    const int column = start + 4 * (lane() / TILE_KEYS);
    const auto key = k.read<4>(key_of_lane(), column);
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r) {
      const auto query = q.read<4>(first_row_of_warp() + r, column);
      // Summing four terms first keeps the rounding error of long heads down.
      float part = query.at[0].widen() * key.at[0].widen();
#pragma unroll
      for (int i = 1; i < 4; ++i) part = fmaf(query.at[i].widen(), key.at[i].widen(), part);
      products[r] += part;
    }
  }
#pragma unroll
  for (int r = 0; r < WARP_ROWS; ++r) products[r] = sum_over_lanes<TILE_KEYS, WARP>(products[r]);
}

// The online softmax of a warp's rows. Each lane has its own key's part of the sum.
struct Accumulator {
  float values[WARP_ROWS][LANE_COLUMNS] = {};
  float max[WARP_ROWS];
  float sum[WARP_ROWS] = {};

  DEVICE Accumulator() {
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r) max[r] = -infinity();
  }

  DEVICE float to_weight(int r, float score) {
    const float top = fmaxf(max[r], max_over_lanes<1, TILE_KEYS>(score));
    const float base = finite_or_zero(top);
    const float decay = weight(max[r] - base), own = weight(score - base);
    max[r] = top;
    sum[r] = fmaf(sum[r], decay, own);
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c) values[r][c] *= decay;
    return own;
  }

  DEVICE void add_values(const Weights& weights, const VTile& v) {
#pragma unroll 2
    for (int key = 0; key < TILE_KEYS; key += 4) {
#pragma unroll
      for (int c = 0; c < LANE_COLUMNS; ++c) {
        // Lanes past the head's end repeat its last column, and store nothing.
        const int column = min(WARP * c + lane(), V_DIM - 1);
        float value[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) value[i] = v.read<1>(key + i, column).at[0].widen();
#pragma unroll
        for (int r = 0; r < WARP_ROWS; ++r) {
          const Vector<float, 4> four = weights[r][key / 4];
          float part = four.at[0] * value[0];
#pragma unroll
          for (int i = 1; i < 4; ++i) part = fmaf(four.at[i], value[i], part);
          values[r][c] += part;
        }
      }
    }
  }

  template <class Store>
  DEVICE void for_each_column(int r, Store store) const {
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c) {
      if (const int column = WARP * c + lane(); column < V_DIM) store(values[r][c], column);
    }
  }

  DEVICE void store(const Step& step, const Work& work, int kv_head) const {
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r) {
      const int index = first_row_of_warp() + r;
      if (index >= work.rows) break;
      const float total = sum_over_lanes<1, TILE_KEYS>(sum[r]);
      if (CAN_SPLIT && work.partial >= 0) {
        float* state = partial_state(step, work, kv_head, index);
        for_each_column(r, [&](float value, int column) { state[column] = value; });
        if (lane() == 0) state[V_DIM] = max[r], state[V_DIM + 1] = total;
      } else {
        const Ending ending(step, work, Row(work, kv_head, index), max[r], total, lane() == 0);
        for_each_column(r, [&](float value, int column) {
          ending.out[column] = Q::round(ending.value(value));
        });
      }
    }
  }
};

DEVICE void attend(const Step& step, const Work& work, int kv_head) {
  Weights& weights = reinterpret_cast<Weights*>(shared_memory() + TILES_BYTES)[threadIdx.x / WARP];
  Accumulator accumulator;
  for_each_key_tile(step, work, kv_head, [&](QTile q, KTile k, VTile v, int first_key) {
    if (first_row_of_warp() >= work.rows) return;
    float products[WARP_ROWS] = {};
    multiply_keys(products, q, k);
    const int key = key_of_lane();
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r) {
      const Scorer scorer(step, work, Row(work, kv_head, first_row_of_warp() + r));
      const float score = Scorer::scaled(step.params, products[r]);
      const float own = accumulator.to_weight(r, scorer.adjusted(score, first_key + key));
      if (lane() < TILE_KEYS) weights[r][key / 4].at[key % 4] = own;
    }
    __syncwarp();
    accumulator.add_values(weights, v);
  });
  accumulator.store(step, work, kv_head);
}

STEP_KERNEL(attend_general, attend)
