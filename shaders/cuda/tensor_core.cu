// Flash attention on tensor cores, for f16 and bf16.
//
// Each warp owns 16 or 32 rows, and keeps their scores, softmax and output in registers; a score
// fragment is rounded in place to become the left operand of P V. Prefill runs four warps, whose
// 32 rows each halve the reads of K and V from shared memory. Decode runs one warp on a split of
// the keys: most of its 16 rows are idle, which is free while it waits for memory.
//
// Registers hold 256 columns of output. For larger heads COLUMN_WARPS warps share each row: all
// work out the same weights, and each applies them to its own WARP_COLUMNS.

static_assert(SHARED_BYTES == TILES_END, "the host and the kernel disagree on shared memory");

constexpr int WARP_ROWS = TILE_ROWS / (WARPS / COLUMN_WARPS);
constexpr int PADDED_V_DIM = Values::Ready::PADDED_BYTES / 2;

// Adds a product of 16 by 8 to columns 2n and 2n + 1 of a lane's two rows.
template <class T, int N>
DEVICE void mma(float (&upper)[N], float (&lower)[N], int n, const unsigned (&a)[4], unsigned b0,
                unsigned b1) {
  float c[4] = {upper[2 * n], upper[2 * n + 1], lower[2 * n], lower[2 * n + 1]};
  IS_SAME<T, F16> ? mma_f16(c, a, b0, b1) : mma_bf16(c, a, b0, b1);
  upper[2 * n] = c[0], upper[2 * n + 1] = c[1], lower[2 * n] = c[2], lower[2 * n + 1] = c[3];
}

struct TensorCores {
  // Of each 8 rows by 8 columns, a lane holds two neighbours in one row.
  static constexpr int ROWS = WARP_ROWS / 8, KEYS = TILE_KEYS / 4, COLUMNS = WARP_COLUMNS / 4;
  static constexpr int ROW_LANES = 4, RUN = 2;
  // Weights in f16 reach 2^15, which lifts the small ones out of its subnormals. Those in bf16
  // stay below 1, so that sums overflow no sooner than the values' own.
  static constexpr bool IS_F16 = IS_SAME<ReadyV, F16>;
  static constexpr float HEADROOM = IS_F16 ? 7.0f : -8.0f, AT_BASE = IS_F16 ? 0x1p7f : 0x1p-8f;
  static constexpr float SLACK = 8.0f, FUSED_BITS = 1024.0f;
  // V's scales go into the weights, and may be far outside f16's range. So a row's values are kept
  // relative to its `peak`, a bound on every weight times scale so far, which is given this weight.
  static constexpr bool HAS_PEAKS = V::GROUPS > 0;
  static constexpr float AT_PEAK = 0x1p15f, LEAST_PEAK = 0x1p-90f;
  static constexpr float UNIT = Values::unit() / AT_BASE / (HAS_PEAKS ? AT_PEAK : 1.0f);
  // Narrow codes are cheapest to widen to f16, so queries in bf16 are made f16 to meet them.
  static constexpr bool SCALES_QUERIES = !IS_SAME<Q, ReadyK>;

  using Scores = float[ROWS][KEYS];

  State<COLUMNS> states[ROWS];
  float peaks[ROWS], to_peaks[ROWS], query_scales[ROWS];

  DEVICE static int first_row_of_warp() {
    return WARPS == COLUMN_WARPS ? 0 : warp() / COLUMN_WARPS * WARP_ROWS;
  }
  DEVICE static int first_column_of_warp() { return warp() % COLUMN_WARPS * WARP_COLUMNS; }
  DEVICE static int row(int r) { return first_row_of_warp() + 8 * r + lane() / 4; }
  DEVICE static int key(int i) { return i / 2 * 8 + 2 * (lane() % 4) + i % 2; }
  DEVICE static int column(int c) { return first_column_of_warp() + key(c); }

  DEVICE void clear() {
    unrolled<ROWS>([&](int r) { states[r].clear(), set_peak(r, LEAST_PEAK); });
  }

  DEVICE void decay_values(int r, float decay) {
    if (!HAS_PEAKS) return scale_values(r, decay);
    peaks[r] *= decay;
    peaks[r] < LEAST_PEAK ? move_peak(r, LEAST_PEAK) : set_peak(r, peaks[r]);
  }

  // Makes each state a whole row's, with a weight of 1 at its base.
  DEVICE void settle() {
    unrolled<ROWS>([&](int r) {
      states[r].sum = sum_over_lanes<1, ROW_LANES>(states[r].sum) * (1.0f / AT_BASE);
      scale_values(r, (HAS_PEAKS ? peaks[r] : 1.0f) * UNIT);
    });
  }

  // Scales each row to the top of f16's range, where it is exact down to 2^-31 of its largest.
  DEVICE void prepare_queries() {
    if (!SCALES_QUERIES) return;
    int exponents[ROWS];
    await_tile();
    unrolled<ROWS>([&](int r) {
      float largest = 0.0f;
      for_each_element(r, [&](Q element) { largest = fmaxf(largest, fabsf(element.widen())); });
      exponents[r] = exponent_of(max_over_lanes<1, ROW_LANES>(largest));
      query_scales[r] = power_of_two(exponents[r] - 14);
    });
    __syncthreads();
    if (first_column_of_warp() > 0) return;
    unrolled<ROWS>([&](int r) {
      const float factor = power_of_two(14 - exponents[r]);
      for_each_element(r, [&](Q& x) { x.bits = F16::round(x.widen() * factor).bits; });
    });
  }

  // Each group of K has its own product, which its scale multiplies.
  DEVICE void multiply_keys(Scores& scores) const {
    constexpr int GROUPS = K::GROUPS ? K::GROUPS : 1, STEPS = QTile::PADDED_BYTES / 32 / GROUPS;
    unrolled<GROUPS>([&](int group) {
      Scores part = {};
      unrolled<STEPS>([&](int step) {
        const int bytes = 32 * (group * STEPS + step);
        unsigned a[ROWS / 2][4];
        unrolled<ROWS / 2>(
            [&](int m) { load_matrices(a[m], QTile::past(q_origin, 16 * m, bytes)); });
        unrolled<TILE_KEYS / 16>([&](int n) {
          unsigned b[4];
          load_matrices(b, Keys::Ready::past(k_origin, 16 * n, bytes));
          unrolled<ROWS / 2>([&](int m) {
            mma<ReadyK>(part[2 * m], part[2 * m + 1], 2 * n, a[m], b[0], b[1]);
            mma<ReadyK>(part[2 * m], part[2 * m + 1], 2 * n + 1, a[m], b[2], b[3]);
          });
        });
      });
      unrolled<KEYS>([&](int i) {
        const float scale =
            K::GROUPS ? Keys::four_scales(scales_origin, group, i / 4).at[i % 4] : 1.0f;
        unrolled<ROWS>([&](int r) {
          scores[r][i] = group == 0 ? part[r][i] * scale : fmaf(part[r][i], scale, scores[r][i]);
        });
      });
    });
    unrolled<SCALES_QUERIES * ROWS * KEYS>(
        [&](int i) { scores[i / KEYS][i % KEYS] *= query_scales[i / KEYS]; });
  }

  DEVICE void add_values(Scores& weights, bool) {
    if (HAS_PEAKS) follow_peaks(weights);
    unrolled<TILE_KEYS / 16>([&](int n) {
      unsigned a[ROWS / 2][4];
      unrolled<2 * ROWS>([&](int pair) {
        const int r = pair % ROWS, half = pair / ROWS, i = 4 * n + 2 * half;
        a[r / 2][r % 2 + 2 * half] = pack<ReadyV>(weights[r][i], weights[r][i + 1]);
      });
      unrolled<WARP_COLUMNS / 16>([&](int d) {
        const bool is_past = first_column_of_warp() + 16 * d >= PADDED_V_DIM;
        if (COLUMN_WARPS * WARP_COLUMNS > PADDED_V_DIM && is_past) return;
        unsigned b[4];
        load_matrices_transposed(b, Values::Ready::past(v_origin, 16 * n, 32 * d));
        unrolled<ROWS / 2>([&](int m) {
          mma<ReadyV>(states[2 * m].values, states[2 * m + 1].values, 2 * d, a[m], b[0], b[1]);
          mma<ReadyV>(states[2 * m].values, states[2 * m + 1].values, 2 * d + 1, a[m], b[2], b[3]);
        });
      });
    });
  }

 private:
  // The rows whose addresses this lane gives to the first load of each tile's matrices.
  const unsigned q_origin =
      kept(QTile::offset(first_row_of_warp() + lane() % 16, lane() / 16 * 16));
  const unsigned k_origin =
      kept(Keys::Ready::offset(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2 * 16));
  const unsigned v_origin =
      kept(Values::Ready::offset(lane() % 16, 2 * first_column_of_warp() + lane() / 16 * 16));
  const unsigned scales_origin = kept(lane() % 4 * sizeof(Vector<float, 4>));

  // This lane's share of a row of Q.
  template <class Visit>
  DEVICE static void for_each_element(int r, Visit visit) {
#pragma unroll 2
    for (int i = lane() % ROW_LANES; i < HEAD_DIM; i += ROW_LANES) visit(QTile::at<Q>(row(r), i));
  }

  DEVICE void scale_values(int r, float factor) {
    unrolled<COLUMNS>([&](int c) { states[r].values[c] *= factor; });
  }

  // Multiplies the weights by V's scales. A peak moves only when a product passes it, and then far
  // enough that it seldom moves again.
  DEVICE void follow_peaks(Scores& weights) {
    float tops[ROWS];
    bool passes = false;
    unrolled<ROWS>([&](int r) {
      tops[r] = 0.0f;
      unrolled<KEYS>([&](int i) {
        weights[r][i] *= Values::four_scales(scales_origin, 0, i / 4).at[i % 4];
        tops[r] = fmaxf(tops[r], fabsf(weights[r][i]));
      });
      passes |= tops[r] > peaks[r];
    });
    if (any_lane(passes)) {
      unrolled<ROWS>([&](int r) {
        const float top = max_over_lanes<1, ROW_LANES>(tops[r]);
        if (top > peaks[r]) move_peak(r, 4.0f * top);
      });
    }
    unrolled<ROWS * KEYS>([&](int i) { weights[i / KEYS][i % KEYS] *= to_peaks[i / KEYS]; });
  }

  DEVICE void set_peak(int r, float peak) { peaks[r] = peak, to_peaks[r] = AT_PEAK / peak; }

  DEVICE void move_peak(int r, float peak) {
    scale_values(r, peaks[r] / peak);
    set_peak(r, peak);
  }
};

STEP_KERNEL(attend_tensor_core, Item, attend<TensorCores>)
