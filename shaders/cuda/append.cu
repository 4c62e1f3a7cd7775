// Writes new keys or values to their slots of a paged cache. A block takes a token.
//
// The host describes either tensor as K, so that both share a program when they are alike.

struct Slot {
  int page, offset;
};

struct Params {
  Layout fresh, cache, scales;
  int tokens_per_row;
  float scale;
  int computes_scales;
  // The heads that one scale serves: one, or all of them.
  int heads_of_a_scale;
};

// One token's place in each tensor.
struct Token {
  const Q* fresh;
  char* cache;
  const float* given_scales;
  float* computed_scales;
  const Params& params;

  DEVICE const Q* from(int head) const { return params.fresh.at(fresh, 0, 0, head); }
  DEVICE char* to(int head) const { return params.cache.at(cache, 0, 0, head); }
  DEVICE float value(Q element) const { return element.widen() / params.scale; }
};

// A thread moves N elements at a time.
template <class T, int N>
DEVICE void write_elements(const Token& token) {
  for (int i = threadIdx.x; i < KV_HEADS * HEAD_DIM / N; i += THREADS) {
    const int head = i * N / HEAD_DIM, run = i * N % HEAD_DIM / N;
    const auto given = reinterpret_cast<const Vector<Q, N>*>(token.from(head))[run];
    Vector<T, N> stored;
    unrolled<N>([&](int j) { stored.at[j] = T::round(token.value(given.at[j])); });
    reinterpret_cast<Vector<T, N>*>(token.to(head))[run] = stored;
  }
}

// A warp takes the elements that share a scale.
template <class T, int GROUPS>
DEVICE void write_scaled(const Token& token) {
  constexpr int SIZE = HEAD_DIM / GROUPS;
  const Params& params = token.params;
  const int heads = params.heads_of_a_scale;
  for (int task = warp(); task < KV_HEADS / heads * GROUPS; task += THREADS / WARP) {
    const int first_head = task / GROUPS, group = task % GROUPS;
    const auto head = [&](int i) { return first_head + i / SIZE; };
    const auto column = [&](int i) { return group * SIZE + i % SIZE; };
    const auto value = [&](int i) { return token.value(token.from(head(i))[column(i)]); };
    float scale = 0.0f;
    if (params.computes_scales) {
      bool has_nan = false;
      for (int i = lane(); i < heads * SIZE; i += WARP) {
        scale = fmaxf(scale, fabsf(value(i)));
        has_nan |= value(i) != value(i);
      }
      scale = max_over_lanes<1, WARP>(scale) / T::LARGEST;
      // An integer cannot hold a NaN, so its scale does.
      if (any_lane(has_nan)) scale = not_a_number();
      if (lane() == 0) params.scales.at(token.computed_scales, 0, 0, first_head)[group] = scale;
    } else {
      scale = params.scales.at(token.given_scales, 0, 0, first_head)[group];
    }
    for (int i = lane(); i < heads * SIZE; i += WARP) {
      T* const to = reinterpret_cast<T*>(token.to(head(i)));
      to[column(i)] = scale == 0.0f ? T{} : T::round(value(i) / scale);
    }
  }
}

// A thread takes a block.
template <class Format>
DEVICE void write_blocks(const Token& token) {
  for (int i = threadIdx.x; i < KV_HEADS * Format::GROUPS; i += THREADS) {
    const int head = i / Format::GROUPS, group = i % Format::GROUPS;
    const Q* from = token.from(head) + group * BLOCK_LEN;
    float values[BLOCK_LEN];
    unrolled<BLOCK_LEN>([&](int j) { values[j] = token.value(from[j]); });
    Format::write(token.to(head), group, values);
  }
}

template <class Format>
DEVICE void write(const Token& token) {
  using T = typename Format::Unit;
  if constexpr (Format::HAS_SCALE_TENSOR) {
    write_scaled<T, Format::GROUPS>(token);
  } else if constexpr (Format::GROUPS > 0) {
    write_blocks<Format>(token);
  } else {
    constexpr int WIDEST = 16 / (sizeof(Q) > sizeof(T) ? sizeof(Q) : sizeof(T));
    const bool is_aligned = token.params.fresh.alignment >= WIDEST * sizeof(Q) &&
                            token.params.cache.alignment >= WIDEST * sizeof(T);
    HEAD_DIM % WIDEST == 0 && is_aligned ? write_elements<T, WIDEST>(token)
                                         : write_elements<T, 1>(token);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    append(const Slot* __restrict__ slots, const Q* __restrict__ fresh,
           const float* __restrict__ given_scales, char* __restrict__ cache,
           float* __restrict__ computed_scales, const Params params) {
  const int token = blockIdx.x;
  if (token >= CAPACITY) return;
  const auto [page, offset] = slots[token];
  if (page < 0) return;
  write<K>({params.fresh.at(fresh, token / params.tokens_per_row, token % params.tokens_per_row, 0),
            params.cache.at(cache, page, offset, 0),
            params.scales.at(given_scales, page, offset, 0),
            params.scales.at(computed_scales, page, offset, 0), params});
}
