// A row's softmax over some of its keys: how two such states are joined, and how a row ends.
//
// An item that joins its own spans of keys and the reduction that joins splits both do it here, in
// the order of the keys. So where spans and splits are equal, they give the same bits.

constexpr float LOG2_E = 1.44269504088896341f;

// Over thousands of joins, f32 would lose more than the tolerance of f32 inputs allows.
using Total = Either<IS_SAME<Q, F32>, double, float>;

// The weight of a score beside one of `base`.
DEVICE float weight(const Params& params, float score, float base) {
  return exp2_approx((score - finite_or_zero(base)) * params.to_log2);
}

// A lane's columns of one row's weighted sum of values, with the sum of the weights.
template <int COLUMNS, class Sum = float>
struct State {
  // The score that weighs 1. It is near the largest, but need not be it.
  float base;
  Sum sum, values[COLUMNS];

  DEVICE void clear() {
    base = -infinity(), sum = 0;
    unrolled<COLUMNS>([&](int c) { values[c] = 0; });
  }

  template <class Other>
  DEVICE void copy(const State<COLUMNS, Other>& other) {
    base = other.base, sum = other.sum;
    unrolled<COLUMNS>([&](int c) { values[c] = other.values[c]; });
  }

  // The base moves only by whole bits, so that slowly rising scores gather few roundings.
  DEVICE void join(const Params& params, const State<COLUMNS>& later) {
    const float top = later.base - base >= params.from_log2 ? later.base : base;
    const Sum own = weight(params, base, top), other = weight(params, later.base, top);
    base = top;
    sum = fma(sum, own, later.sum * other);
    unrolled<COLUMNS>([&](int c) { values[c] = fma(values[c], own, later.values[c] * other); });
  }
};

// Where a split leaves a row's state: its values, and then its base and sum.
DEVICE float* split_state(const StepView& step, const Row& row, int split) {
  const long long index = row.query.first_state + row.head % GROUP * row.query.splits + split;
  return step.states + (index * KV_HEADS + row.head / GROUP) * (V_DIM + 2);
}

// Writes a row's output, and its `lse` from the lane that has column 0. A lane's columns come in
// runs of RUN neighbours, and `column(c)` places them.
template <int RUN, int COLUMNS, class Column>
DEVICE void end_row(const StepView& step, const Row& row, const State<COLUMNS>& state,
                    Column column) {
  const Params& params = step.params;
  float base = state.base * params.to_natural, sum = state.sum, factor = params.v_scale;
  if (HAS_ALIBI) base -= step.slopes[row.head] * row.query.gap;
  if (HAS_SINKS) {
    const float sink = step.sinks[row.head];
    const float top = finite_or_zero(fmaxf(base, sink));
    const float share = exp2_approx((base - top) * LOG2_E);
    sum = fmaf(sum, share, exp2_approx((sink - top) * LOG2_E));
    factor *= share;
    base = top;
  }
  factor /= sum;
  if (params.has_lse && column(0) == 0) *row.in(step.lse, params.lse) = base + logf(sum);

  Q* const out = row.in(step.out, params.out);
  unrolled<COLUMNS / RUN>([&](int run) {
    if (column(run * RUN) >= V_DIM) return;
    Vector<Q, RUN> rounded;
    unrolled<RUN>([&](int i) {
      // Adding 0 gives a zero one sign, whether or not the state went through a join.
      const float value = fmaf(state.values[run * RUN + i], factor, 0.0f);
      rounded.at[i] = Q::round(state.sum == 0.0f ? 0.0f : value);
    });
    Q* const to = out + column(run * RUN);
    if (RUN == 1 || params.out.alignment >= sizeof(rounded)) {
      *reinterpret_cast<Vector<Q, RUN>*>(to) = rounded;
    } else {
      unrolled<RUN>([&](int i) { to[i] = rounded.at[i]; });
    }
  });
}
