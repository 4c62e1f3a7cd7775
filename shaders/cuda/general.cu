// Flash attention in f32 arithmetic, for any types, head sizes and groups of scales.
//
// Each warp owns up to 8 rows, so that an element read from shared memory serves 8 multiply-adds.
// For scores a lane takes a key; where large heads leave room for fewer than 32 keys, several
// lanes share one. For the output a lane takes every 32nd column, and the weights cross over
// through shared memory.

static_assert(SHARED_BYTES == TILES_END + TILE_ROWS * TILE_KEYS * sizeof(float),
              "the host and the kernel disagree on shared memory");

// An element of K or V, whose scale is applied if it has one. Padding has the last group's.
template <class From, class T>
DEVICE float value_of(T element, int key, int column) {
  if (From::GROUPS == 0) return element.widen();
  return element.widen() * From::scale(min(column / From::GROUP_SIZE, From::GROUPS - 1), key);
}

struct Scalars {
  static constexpr int ROWS = TILE_ROWS / WARPS, KEYS = 1, COLUMNS = (V_DIM + WARP - 1) / WARP;
  static constexpr int ROW_LANES = TILE_KEYS, RUN = 1;
  // The base is the largest score, and is always subtracted first.
  static constexpr float HEADROOM = 0.0f, SLACK = 0.0f, FUSED_BITS = 0.0f;

  using Scores = float[ROWS][KEYS];

  State<COLUMNS> states[ROWS];

  DEVICE static int first_row_of_warp() { return warp() * ROWS; }
  DEVICE static int row(int r) { return first_row_of_warp() + r; }
  DEVICE static int key(int) { return lane() % TILE_KEYS; }
  DEVICE static int column(int c) { return WARP * c + lane(); }

  DEVICE void clear() {
    unrolled<ROWS>([&](int r) { states[r].clear(); });
  }

  DEVICE void decay_values(int r, float decay) {
    unrolled<COLUMNS>([&](int c) { states[r].values[c] *= decay; });
  }

  // Makes each state a whole row's.
  DEVICE void settle() {
    unrolled<ROWS>([&](int r) { states[r].sum = sum_over_lanes<1, ROW_LANES>(states[r].sum); });
  }

  DEVICE static void prepare_queries() {}

  DEVICE static void multiply_keys(Scores& scores) {
    constexpr int FOURS = QTile::PADDED_BYTES / sizeof(Q) / 4;
    float products[ROWS] = {};
#pragma unroll 4
    for (int start = 0; start < FOURS; start += WARP / TILE_KEYS) {
      const int four = start + lane() / TILE_KEYS;
      const auto stored = Keys::Ready::at<Vector<ReadyK, 4>>(key(0), four);
      float k[4];
      unrolled<4>([&](int i) { k[i] = value_of<Keys>(stored.at[i], key(0), 4 * four + i); });
      unrolled<ROWS>([&](int r) { products[r] += dot(QTile::at<Vector<Q, 4>>(row(r), four), k); });
    }
    unrolled<ROWS>([&](int r) { scores[r][0] = sum_over_lanes<TILE_KEYS, WARP>(products[r]); });
  }

  DEVICE void add_values(const Scores& weights, bool finite_only) {
    const auto crossed =
        reinterpret_cast<Vector<F32, 4>(*)[TILE_KEYS / 4]>(shared_memory() + TILES_END);
    unrolled<ROWS>([&](int r) {
      if (lane() < TILE_KEYS) crossed[row(r)][lane() / 4].at[lane() % 4] = {weights[r][0]};
    });
    __syncwarp();
#pragma unroll 2
    for (int first = 0; first < TILE_KEYS; first += 4) {
      unrolled<COLUMNS>([&](int c) {
        // Lanes past the head's end repeat its last column, and store nothing.
        const int own = min(column(c), V_DIM - 1);
        float v[4];
        unrolled<4>([&](int i) {
          v[i] = value_of<Values>(Values::Ready::at<ReadyV>(first + i, own), first + i, own);
          // A finite code and scale may have a product that is not.
          if (V::HAS_SCALE_TENSOR && finite_only && !is_finite(v[i])) v[i] = 0.0f;
        });
        unrolled<ROWS>([&](int r) { states[r].values[c] += dot(crossed[row(r)][first / 4], v); });
      });
    }
  }

 private:
  // Summing four terms first keeps the rounding error of long sums down.
  template <class T>
  DEVICE static float dot(Vector<T, 4> a, const float (&b)[4]) {
    float sum = a.at[0].widen() * b[0];
    unrolled<3>([&](int i) { sum = fmaf(a.at[i + 1].widen(), b[i + 1], sum); });
    return sum;
  }
};

STEP_KERNEL(attend_general, Item, attend<Scalars>)
