// Merges the caller's partial results. A block takes a token, and each of its warps a head.

struct Params {
  Layout outs, lses, out, lse;
  int states, has_lse;
};

constexpr int LANE_COLUMNS = (V_DIM + WARP - 1) / WARP;

DEVICE void merge_row(const Q* outs, const float* lses, Q* out, float* lse, const Params& params,
                      int token, int head) {
  // FlashAttention 2 marks an empty state with +inf.
  const auto lse_of = [&](int state) {
    const float given = *params.lses.at(lses, state, token, head);
    return given == infinity() ? -infinity() : given;
  };
  float max = -infinity();
  for (int state = 0; state < params.states; ++state) max = fmaxf(max, lse_of(state));

  float sum = 0.0f, values[LANE_COLUMNS] = {};
  for (int state = 0; state < params.states; ++state) {
    // An empty state's output may hold anything.
    if (lse_of(state) == -infinity()) continue;
    const float share = expf(lse_of(state) - max);
    const Q* row = params.outs.at(outs, state, token, head);
    sum += share;
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c) {
      values[c] = fmaf(share, row[min(WARP * c + lane(), V_DIM - 1)].widen(), values[c]);
    }
  }

  Q* row = params.out.at(out, 0, token, head);
#pragma unroll
  for (int c = 0; c < LANE_COLUMNS; ++c) {
    const int column = WARP * c + lane();
    if (column < V_DIM) row[column] = Q::round(sum == 0.0f ? 0.0f : values[c] / sum);
  }
  if (params.has_lse && lane() == 0) *params.lse.at(lse, 0, token, head) = max + logf(sum);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    merge(const Q* __restrict__ outs, const float* __restrict__ lses, Q* __restrict__ out,
          float* __restrict__ lse, const Params params) {
  const int token = blockIdx.x;
  if (token >= CAPACITY) return;
  for (int head = warp(); head < Q_HEADS; head += THREADS / WARP) {
    merge_row(outs, lses, out, lse, params, token, head);
  }
}
