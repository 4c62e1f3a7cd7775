// Joins the splits of each listed token's keys. A warp takes a row, and a lane every 32nd column.

constexpr int COLUMNS = (V_DIM + WARP - 1) / WARP;

DEVICE void join_row(const StepView& step, const Row& row) {
  const auto column = [](int c) { return WARP * c + lane(); };
  State<COLUMNS, Total> total;
  total.clear();
  State<COLUMNS> state;
#pragma unroll 4
  for (int split = 0; split < row.query.splits; ++split) {
    const float* stored = split_state(step, row, split);
    unrolled<COLUMNS>([&](int c) { state.values[c] = stored[min(column(c), V_DIM - 1)]; });
    state.base = stored[V_DIM], state.sum = stored[V_DIM + 1];
    total.join(step.params, state);
  }
  state.copy(total);
  end_row<1>(step, row, state, column);
}

// Few of a bucket's tokens are split in most steps, so the grid is small and goes round.
DEVICE void join_rows(const StepView& step, const List<int>& tokens) {
  constexpr int WARPS = THREADS / WARP;
  const long long rows = static_cast<long long>(tokens.size()) * Q_HEADS;
  for (long long row = blockIdx.x * WARPS + warp(); row < rows; row += gridDim.x * WARPS) {
    join_row(step, {step.queries[tokens[row / Q_HEADS]], static_cast<int>(row % Q_HEADS)});
  }
}

STEP_KERNEL(reduce, int, join_rows)
