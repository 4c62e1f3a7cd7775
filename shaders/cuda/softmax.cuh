// From a tile's products to its weights: masks, biases and the online softmax.
//
// A `Kernel` says which of a tile's scores a lane holds: ROWS rows, `row(r)`, by KEYS keys,
// `key(i)`. Each row is spread over ROW_LANES neighbouring lanes.

// Bit i says whether a query's key ranges hold key `first + i`.
DEVICE unsigned long long keys_in_ranges(const StepView& step, const Query& query, int first) {
  const auto below = [&](int key) {
    return key - first >= 64 ? ~0ull : (1ull << max(key - first, 0)) - 1;
  };
  unsigned long long bits = 0;
  for (int i = first_range_past(step, query, first); i < query.seen.end; ++i) {
    const Range range = step.ranges[i];
    if (range.start >= first + TILE_KEYS) break;
    bits |= below(range.end) - below(range.start);
  }
  return bits;
}

// A hidden key gets -inf, whatever its product was.
template <class Kernel>
DEVICE void adjust_row(float (&scores)[Kernel::KEYS], const StepView& step, const Row& row,
                       int first) {
  const Params& params = step.params;
  const unsigned long long in_ranges = HAS_SEGMENTS ? keys_in_ranges(step, row.query, first) : 0;
  const float slope = HAS_ALIBI ? step.slopes[row.head] : 0.0f;
  const unsigned char* const mask = row.in(step.mask, params.mask);
  const float* const bias = row.in(step.bias, params.bias);
  unrolled<Kernel::KEYS>([&](int i) {
    const int key = HAS_LISTS ? listed_key(Kernel::key(i)) : first + Kernel::key(i);
    bool is_visible = HAS_LISTS      ? key >= 0
                      : HAS_SEGMENTS ? in_ranges >> Kernel::key(i) & 1
                                     : row.query.seen.holds(key);
    float score = SCALES_LATE ? scores[i] * params.factor : scores[i];
    const float added = HAS_BIAS && is_visible ? bias[key] : 0.0f;
    if (HAS_MASK) is_visible = (is_visible ? mask[key] : 0) != 0;
    if (HAS_ALIBI)
      score = fmaf(-slope, fabsf(static_cast<float>(row.query.nearest_key - key)), score);
    if (HAS_BIAS) score += added, is_visible &= added != -infinity();
    scores[i] = is_visible ? score : -infinity();
  });
}

// With SCALES_LATE, a score is the product itself, and the scale's size is folded into the
// exponential. Only its sign is left as the factor, which is nearly always 1.
template <class Kernel>
DEVICE void to_scores(float (&scores)[Kernel::ROWS][Kernel::KEYS], const StepView& step,
                      const Work& work, int first, bool is_whole) {
  const Params& params = step.params;
  unrolled<SCALES_LATE ? 0 : Kernel::ROWS * Kernel::KEYS>([&](int i) {
    float& score = scores[i / Kernel::KEYS][i % Kernel::KEYS];
    score *= params.factor;
    if (HAS_SOFTCAP) score = params.softcap * tanhf(score * (1.0f / params.softcap));
  });
  const bool has_terms =
      HAS_ALIBI || HAS_MASK || HAS_BIAS || (SCALES_LATE && params.factor != 1.0f);
  if (is_whole && !has_terms) return;
  unrolled<Kernel::ROWS>(
      [&](int r) { adjust_row<Kernel>(scores[r], step, work.row(step, Kernel::row(r)), first); });
}

// Turns scores into weights, which are 2^HEADROOM at a row's base, and adds them to its sum.
//
// A row keeps its base until a score is SLACK bits above it, so after the first tiles a warp seldom
// has to rescale. Then a weight costs one FMA and one exponential. That FMA would lose the low bits
// of a large base, such as a bias of -3e38, so those beyond FUSED_BITS are subtracted first.
template <class Kernel>
DEVICE void to_weights(float (&scores)[Kernel::ROWS][Kernel::KEYS], Kernel& kernel,
                       const Params& params) {
  constexpr int ROWS = Kernel::ROWS, KEYS = Kernel::KEYS;
  const auto rises = [&](int r, float top) {
    return top - kernel.states[r].base >= Kernel::SLACK * params.from_log2;
  };
  const auto is_large = [&](int r) {
    return fabsf(kernel.states[r].base) >= Kernel::FUSED_BITS * params.from_log2;
  };
  const auto fused = [&](int r) {
    return fmaf(-kernel.states[r].base, params.to_log2, Kernel::HEADROOM);
  };

  float tops[ROWS], addends[ROWS];
  bool is_unusual = false;
  unrolled<ROWS>([&](int r) {
    tops[r] = scores[r][0];
    unrolled<KEYS - 1>([&](int i) { tops[r] = fmaxf(tops[r], scores[r][i + 1]); });
    is_unusual |= rises(r, tops[r]) | is_large(r);
    addends[r] = fused(r);
  });
  if (any_lane(is_unusual)) {
    unrolled<ROWS>([&](int r) {
      auto& state = kernel.states[r];
      const float top = max_over_lanes<1, Kernel::ROW_LANES>(tops[r]);
      const float base = rises(r, top) ? top : state.base;
      const float decay = weight(params, state.base, base);
      state.base = base;
      state.sum *= decay;
      kernel.decay_values(r, decay);
      const float subtracted = is_large(r) ? finite_or_zero(base) : 0.0f;
      unrolled<KEYS>([&](int i) { scores[r][i] -= subtracted; });
      addends[r] = is_large(r) ? Kernel::HEADROOM : fused(r);
    });
  }
  unrolled<ROWS * KEYS>([&](int i) {
    float& score = scores[i / KEYS][i % KEYS];
    score = exp2_approx(fmaf(score, params.to_log2, addends[i / KEYS]));
    kernel.states[i / KEYS].sum += score;
  });
}
