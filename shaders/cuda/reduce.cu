// Joins the splits of a sequence's keys, always in the same order.
//
// A work item is one row here, and its keys are the range of its splits' states. The lanes of one
// warp first share out the splits, to find the maximum and the sum, and then the columns.

constexpr int LANE_COLUMNS = (V_DIM + WARP - 1) / WARP;

DEVICE void join(const Step& step, const Work& work, int kv_head) {
  const int lane = threadIdx.x;
  const auto state = [&](int split) { return partial_state(step, split, kv_head, work.partial); };

  float max = -infinity();
  for (int split = work.first_key + lane; split < work.end_key; split += WARP) {
    max = fmaxf(max, state(split)[V_DIM]);
  }
  max = max_over_lanes<1, WARP>(max);
  const auto share = [&](int split) { return weight(state(split)[V_DIM] - finite_or_zero(max)); };

  float sum = 0.0f;
  for (int split = work.first_key + lane; split < work.end_key; split += WARP) {
    sum = fmaf(share(split), state(split)[V_DIM + 1], sum);
  }
  sum = sum_over_lanes<1, WARP>(sum);

  float values[LANE_COLUMNS] = {};
#pragma unroll 8
  for (int split = work.first_key; split < work.end_key; ++split) {
    const float factor = share(split);
#pragma unroll
    for (int c = 0; c < LANE_COLUMNS; ++c) {
      values[c] = fmaf(factor, state(split)[min(WARP * c + lane, V_DIM - 1)], values[c]);
    }
  }

  const Ending ending(step, work, Row(work, kv_head, 0), max, sum, lane == 0);
#pragma unroll
  for (int c = 0; c < LANE_COLUMNS; ++c) {
    const int column = WARP * c + lane;
    if (column < V_DIM) ending.out[column] = Q::round(ending.value(values[c]));
  }
}

STEP_KERNEL(reduce, join)
