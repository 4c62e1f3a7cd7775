// Flash attention on tensor cores, for f16 and bf16.
//
// Each warp owns 16 or 32 rows, and keeps their scores, softmax and output in registers; a score
// fragment is rounded in place to become the left operand of P V. Prefill runs four warps, whose
// 32 rows each halve the reads of K and V from shared memory. Decode runs one warp on a split of
// the keys: most of its 16 rows are idle, which is free while it waits for memory.

static_assert(SHARED_BYTES == TILES_BYTES, "the host and the kernel disagree on shared memory");

constexpr int WARP_ROWS = TILE_ROWS / (THREADS / WARP);
// Fragments are 16 rows by 8 columns. A lane holds two neighbouring columns of two rows of each.
constexpr int ROW_FRAGMENTS = WARP_ROWS / 16;
constexpr int KEY_FRAGMENTS = TILE_KEYS / 8;
constexpr int VALUE_FRAGMENTS = VTile::PADDED_DIM / 8;

// Weights are taken relative to a score this far below the maximum. That lifts the small ones out
// of f16's subnormals, where many of them together would lose their share.
constexpr float HEADROOM = IS_SAME<Q, F16> ? 7.0f : 0.0f;

using Scores = float[ROW_FRAGMENTS][KEY_FRAGMENTS][4];

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int first_row_of_warp() { return threadIdx.x / WARP * WARP_ROWS; }
DEVICE int row_of_lane(int fragment, int half) {
  return first_row_of_warp() + 16 * fragment + 8 * half + lane() / 4;
}
DEVICE int column_of_lane(int fragment) { return 8 * fragment + 2 * (lane() % 4); }

DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  IS_SAME<Q, F16> ? mma_f16(c, a, b0, b1) : mma_bf16(c, a, b0, b1);
}

DEVICE void multiply_keys(Scores& scores, const QTile& q, const KTile& k) {
  const unsigned q_origin = QTile::offset(first_row_of_warp() + lane() % 16, lane() / 16);
  const unsigned k_origin = KTile::offset(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
#pragma unroll
  for (int chunk = 0; chunk < KTile::CHUNKS; chunk += 2) {
    unsigned a[ROW_FRAGMENTS][4];
#pragma unroll
    for (int m = 0; m < ROW_FRAGMENTS; ++m) load_matrices(a[m], q.past(q_origin, 16 * m, chunk));
#pragma unroll
    for (int n = 0; n < KEY_FRAGMENTS; n += 2) {
      unsigned b[4];
      load_matrices(b, k.past(k_origin, 8 * n, chunk));
#pragma unroll
      for (int m = 0; m < ROW_FRAGMENTS; ++m) {
        mma(scores[m][n], a[m], b[0], b[1]);
        mma(scores[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

// Calls `visit(m, half)` for each of a lane's rows. Both are constants once it is unrolled.
template <class Visit>
DEVICE void for_each_row(Visit visit) {
#pragma unroll
  for (int row = 0; row < 2 * ROW_FRAGMENTS; ++row) visit(row / 2, row % 2);
}

// Calls `visit(element, column)` for each element that a lane holds of one row.
template <int FRAGMENTS, class Visit>
DEVICE void for_each_column(float (&fragments)[FRAGMENTS][4], int half, Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * FRAGMENTS; ++i) {
    visit(fragments[i / 2][2 * half + i % 2], column_of_lane(i / 2) + i % 2);
  }
}

DEVICE void to_scores(Scores& scores, const Step& step, const Work& work, int kv_head,
                      int first_key) {
  for_each_row([&](int m, int half) {
    for_each_column(scores[m], half, [&](float& s, int) { s = Scorer::scaled(step.params, s); });
  });
  const bool is_edge =
      first_key < work.first_common_key || first_key + TILE_KEYS > work.end_common_key;
  if (!(is_edge || HAS_ALIBI || HAS_MASK || HAS_BIAS)) return;
  for_each_row([&](int m, int half) {
    const Scorer scorer(step, work, Row(work, kv_head, row_of_lane(m, half)));
    for_each_column(scores[m], half,
                    [&](float& s, int key) { s = scorer.adjusted(s, first_key + key); });
  });
}

// The online softmax of a lane's rows. Each of a row's four lanes has its own part of the sum.
struct Accumulator {
  float values[ROW_FRAGMENTS][VALUE_FRAGMENTS][4] = {};
  float max[ROW_FRAGMENTS][2];
  float sum[ROW_FRAGMENTS][2] = {};

  DEVICE Accumulator() {
    for_each_row([&](int m, int half) { max[m][half] = -infinity(); });
  }

  DEVICE void to_weights(Scores& scores) {
    for_each_row([&](int m, int half) {
      float top = -infinity();
      for_each_column(scores[m], half, [&](float& s, int) { top = fmaxf(top, s); });
      top = fmaxf(max[m][half], max_over_lanes<1, 4>(top) - HEADROOM);
      const float base = finite_or_zero(top);
      const float decay = weight(max[m][half] - base);
      max[m][half] = top;
      sum[m][half] *= decay;
      for_each_column(values[m], half, [&](float& value, int) { value *= decay; });
      for_each_column(scores[m], half, [&](float& s, int) {
        s = weight(s - base);
        sum[m][half] += s;
      });
    });
  }

  DEVICE void add_values(const Scores& weights, const VTile& v) {
    const unsigned origin = VTile::offset(lane() % 16, lane() / 16);
#pragma unroll
    for (int n = 0; n < KEY_FRAGMENTS; n += 2) {
      unsigned a[ROW_FRAGMENTS][4];
      for_each_row([&](int m, int half) {
        a[m][half] = pack<Q>(weights[m][n][2 * half], weights[m][n][2 * half + 1]);
        a[m][half + 2] = pack<Q>(weights[m][n + 1][2 * half], weights[m][n + 1][2 * half + 1]);
      });
#pragma unroll
      for (int d = 0; d < VALUE_FRAGMENTS; d += 2) {
        unsigned b[4];
        load_matrices_transposed(b, v.past(origin, 8 * n, d));
#pragma unroll
        for (int m = 0; m < ROW_FRAGMENTS; ++m) {
          mma(values[m][d], a[m], b[0], b[1]);
          mma(values[m][d + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  DEVICE void store(const Step& step, const Work& work, int kv_head) {
    for_each_row([&](int m, int half) {
      const float total = sum_over_lanes<1, 4>(sum[m][half]);
      const int index = row_of_lane(m, half);
      if (index >= work.rows) return;
      if (CAN_SPLIT && work.partial >= 0) {
        float* state = partial_state(step, work, kv_head, index);
        for_each_column(values[m], half, [&](float& value, int column) {
          if (column < V_DIM) state[column] = value;
        });
        if (lane() % 4 == 0) state[V_DIM] = max[m][half], state[V_DIM + 1] = total;
      } else {
        const Row row(work, kv_head, index);
        const Ending ending(step, work, row, max[m][half], total, lane() % 4 == 0);
        store_row(ending, step.params.out.is_aligned, values[m], half);
      }
    });
  }

  DEVICE static void store_row(const Ending& ending, bool is_aligned,
                               const float (&row)[VALUE_FRAGMENTS][4], int half) {
#pragma unroll
    for (int d = 0; d < V_DIM / 8; ++d) {
      const unsigned pair =
          pack<Q>(ending.value(row[d][2 * half]), ending.value(row[d][2 * half + 1]));
      Q* out = ending.out + column_of_lane(d);
      if (is_aligned) {
        *reinterpret_cast<unsigned*>(out) = pair;
      } else {
        out[0].bits = pair, out[1].bits = pair >> 16;
      }
    }
  }
};

DEVICE void attend(const Step& step, const Work& work, int kv_head) {
  Accumulator accumulator;
  for_each_key_tile(step, work, kv_head, [&](QTile q, KTile k, VTile v, int first_key) {
    if (first_row_of_warp() >= work.rows) return;
    Scores scores = {};
    multiply_keys(scores, q, k);
    to_scores(scores, step, work, kv_head, first_key);
    accumulator.to_weights(scores);
    accumulator.add_values(scores, v);
  });
  accumulator.store(step, work, kv_head);
}

STEP_KERNEL(attend_tensor_core, attend)
