// Which tiles of keys an item visits, and where their keys lie.
//
// Tiles start at multiples of TILE_KEYS in absolute positions, and one that a row does not see
// leaves its state as it was. So a row's bits do not depend on what its tile-mates see.

constexpr bool HAS_LISTS = INDEX_BLOCK > 0;
constexpr bool HAS_SEGMENTS = HAS_RANGES && !HAS_LISTS;
constexpr bool IS_SURVEYED = (HAS_MASK || HAS_BIAS) && !HAS_LISTS;

// The first key of the tile that holds `key`. It may be negative.
DEVICE int tile_of(const Work& work, int key) {
  return key - ((key + work.origin) & (TILE_KEYS - 1));
}

// Whether masks and biases are the same for all heads, so that one survey serves them all.
DEVICE bool heads_share_masks(const Params& params) {
  return params.mask.strides[2] == 0 && params.bias.strides[2] == 0;
}

// The survey has a bit for each of an item's tiles, which is set unless the masks hide all of it.
DEVICE unsigned& survey_word(const StepView& step, const Work& work, unsigned word) {
  const int kv_head = heads_share_masks(step.params) ? 0 : work.kv_head;
  return step.survey[static_cast<long long>(work.first_word + word) * KV_HEADS + kv_head];
}

// The first of a query's key ranges that ends after `key`, or the entry after its last.
DEVICE int first_range_past(const StepView& step, const Query& query, int key) {
  int low = query.seen.start, high = query.seen.end;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    step.ranges[middle].end <= key ? low = middle + 1 : high = middle;
  }
  return low;
}

DEVICE bool sees_by_position(const StepView& step, const Query& query, int key) {
  if (!HAS_RANGES) return query.seen.holds(key);
  const int range = first_range_past(step, query, key);
  return range < query.seen.end && step.ranges[range].holds(key);
}

// With key lists, the survey has a bit for each entry, which is set if an earlier one is the same.
DEVICE unsigned* repeats_of(const StepView& step, const Work& work) {
  const int kv_head = step.params.key_indices.strides[2] == 0 ? 0 : work.kv_head;
  const long long list = static_cast<long long>(work.first_member) * KV_HEADS + kv_head;
  return step.survey + list * ((step.params.list_entries + 31) / 32);
}

DEVICE const int* list_of(const StepView& step, const Work& work, const Query& query) {
  return step.params.key_indices.at(step.key_indices, query.q_row, query.token, work.kv_head);
}

// A key's index, or -1 for none, and its row and token in K and V.
struct Place {
  int key, row, token;
};

DEVICE Place kept(Place place) {
  const auto keep = [](int value) { return static_cast<int>(kept(value)); };
  return {keep(place.key), keep(place.row), keep(place.token)};
}

// Walks over the tiles that hold a key which some row of an item may see.
class Cursor {
 public:
  // The tile's first key or, with key lists, its first place in the list.
  int first;
  const int end;

  DEVICE Cursor(const StepView& step, const Work& work)
      : end(HAS_LISTS ? min(work.keys.end, step.params.list_entries * INDEX_BLOCK) : work.keys.end),
        step(step),
        work(work) {
    if (HAS_LISTS) {
      query = work.row(step, 0).query;
      list = list_of(step, work, query);
      repeats = repeats_of(step, work);
    }
    rewind();
  }

  DEVICE void rewind() {
    first = work.keys.start < end ? tile_of(work, work.keys.start) : end;
    segment = work.common.start;
    skip_hidden();
  }

  DEVICE bool is_done() const { return first >= end; }

  DEVICE void advance() {
    first += TILE_KEYS;
    skip_hidden();
  }

  // Whether every row sees every key of the tile by position.
  DEVICE bool is_whole() const {
    if (HAS_LISTS || (HAS_SEGMENTS && !step.segments[segment].is_whole)) return false;
    const Range common = HAS_SEGMENTS ? step.segments[segment].keys : work.common;
    return common.start <= first && first + TILE_KEYS <= common.end;
  }

  // The tile's key at `index`. One that no row sees may hold NaN or have no page, so it has none.
  DEVICE Place place(int index) const {
    const int key = HAS_LISTS ? listed(first + index) : seen(first + index);
    if constexpr (PAGE_SIZE == 0) {
      return {key, work.key_row, work.key_base + key};
    } else {
      const unsigned known = key;
      // The table is never empty, so the load needs no branch.
      const int page = step.pages[key < 0 ? 0 : work.key_base + known / PAGE_SIZE];
      return {key, page, static_cast<int>(known % PAGE_SIZE)};
    }
  }

 private:
  const StepView& step;
  const Work& work;
  // The first segment that ends after `first`.
  int segment;
  // With key lists, the item's one token and its list.
  Query query;
  const int* list;
  const unsigned* repeats;

  DEVICE void skip_hidden() {
    while ((HAS_SEGMENTS || IS_SURVEYED) && !is_done()) {
      if (HAS_SEGMENTS) {
        // The last segment ends where the item does.
        while (step.segments[segment].keys.end <= first) ++segment;
        first = max(first, tile_of(work, step.segments[segment].keys.start));
      }
      if (!IS_SURVEYED) return;
      const unsigned tile = (first - tile_of(work, work.keys.start)) / TILE_KEYS;
      const unsigned shown = survey_word(step, work, tile / 32) >> tile % 32;
      if (shown & 1) return;
      first += TILE_KEYS * (shown ? __ffs(shown) - 1 : 32 - tile % 32);
    }
  }

  DEVICE int seen(int key) const {
    if (!work.keys.holds(key)) return -1;
    if (!HAS_SEGMENTS) return key;
    int next = segment;
    while (step.segments[next].keys.end <= key) ++next;
    return step.segments[next].keys.start <= key ? key : -1;
  }

  // Nothing has checked a list, so its key counts only if the token sees it by position.
  DEVICE int listed(int place) const {
    constexpr int BLOCK = HAS_LISTS ? INDEX_BLOCK : 1;
    if (place >= end) return -1;
    const unsigned index = static_cast<unsigned>(place) / BLOCK, entry = list[index];
    const bool is_repeat = repeats[index / 32] >> index % 32 & 1;
    const int key = entry * BLOCK + static_cast<unsigned>(place) % BLOCK;
    if (is_repeat | (entry >= 0x7fffffff / BLOCK)) return -1;
    return sees_by_position(step, query, key) ? key : -1;
  }
};
