// Finds the tiles that a mask or a bias hides from all of an item's rows, so that they are skipped.
//
// A block takes an item, a warp 32 of its tiles, and a lane a key. A tile that shows something is
// left after a few rows; a hidden one is read once, for all the heads that share it.

struct Masks {
  const unsigned char* mask;
  const float* bias;
};

static_assert(SHARED_BYTES == TILE_ROWS * sizeof(Masks),
              "the host and the kernel disagree on shared memory");

// Loads that are in flight together.
constexpr int ROWS_AT_ONCE = 8;

DEVICE bool shows_a_key(const Masks* rows, int count, Range keys, int tile) {
  for (int start = 0; start < count; start += ROWS_AT_ONCE) {
    bool shows = false;
    for (int key = tile + lane(); key < tile + TILE_KEYS; key += WARP) {
      if (!keys.holds(key)) continue;
      unrolled<ROWS_AT_ONCE>([&](int i) {
        const Masks row = rows[min(start + i, count - 1)];
        shows |= (!HAS_MASK || row.mask[key] != 0) & (!HAS_BIAS || row.bias[key] != -infinity());
      });
    }
    if (any_lane(shows)) return true;
  }
  return false;
}

DEVICE void survey_item(const StepView& step, const List<Item>& list) {
  if (!Work::exists(list)) return;
  const Work work(list);
  const bool is_shared = heads_share_masks(step.params);
  if (is_shared && work.kv_head > 0) return;

  // One row then stands for a token. The last may be past the end, and so repeat the last row.
  const int stride = is_shared ? GROUP : 1, count = (work.rows + stride - 2) / stride + 1;
  Masks* const rows = reinterpret_cast<Masks*>(shared_memory());
  for (int i = threadIdx.x; i < count; i += THREADS) {
    const Row row = work.row(step, i * stride);
    rows[i] = {row.in(step.mask, step.params.mask), row.in(step.bias, step.params.bias)};
  }
  __syncthreads();

  const int first = tile_of(work, work.keys.start);
  const int tiles = (work.keys.end - first + TILE_KEYS - 1) / TILE_KEYS;
  for (int word = warp(); 32 * word < tiles; word += THREADS / WARP) {
    unsigned bits = 0;
    for (int tile = 32 * word; tile < min(tiles, 32 * word + 32); ++tile) {
      bits |= unsigned{shows_a_key(rows, count, work.keys, first + tile * TILE_KEYS)} << tile % 32;
    }
    if (lane() == 0) survey_word(step, work, word) = bits;
  }
}

STEP_KERNEL(survey_masks, Item, survey_item)
