// Keeps an infinity or a NaN in V from the rows that do not see it.
//
// A hidden key's weight is zero, and zero times either is NaN. Rather than test every value, a
// block tests its sums at the end. If one is spoiled it starts again with zeros in place of such
// values, which gives the other rows their usual bits, and then adds them where they are seen.

// A row whose weights are NaN is so whatever V holds.
template <class Kernel>
DEVICE bool is_spoiled(const Kernel& kernel) {
  bool found = false;
  unrolled<Kernel::ROWS>([&](int r) {
    const auto& state = kernel.states[r];
    float zero = 0.0f;
    unrolled<Kernel::COLUMNS>([&](int c) { zero = fmaf(state.values[c], 0.0f, zero); });
    found |= zero != 0.0f && state.sum == state.sum;
  });
  return found;
}

DEVICE bool sees(const StepView& step, const Row& row, int key) {
  return key >= 0 && sees_by_position(step, row.query, key) &&
         (!HAS_MASK || row.in(step.mask, step.params.mask)[key] != 0) &&
         (!HAS_BIAS || row.in(step.bias, step.params.bias)[key] != -infinity());
}

DEVICE void add_to_result(const StepView& step, const Work& work, int index, int column,
                          float term) {
  const Row row = work.row(step, index);
  if (row.query.splits > 1) {
    split_state(step, row, work.split)[column] += term;
  } else {
    Q& out = row.in(step.out, step.params.out)[column];
    out = Q::round(out.widen() + term * step.params.v_scale);
  }
}

// Adds the values that were left out to the stored results. A bit stands for each key of a tile,
// and a NaN counts as both infinities. The tiles of Q and K are free to hold what threads share.
DEVICE void add_non_finite_values(const StepView& step, const Work& work) {
  using Bits = unsigned long long;
  const Values values(step.v, step.params.v, step.v_scales, step.params.v_scales, work.kv_head);
  const auto place = [](int key) -> Place& { return KLanding::at<Place>(key, 0); };
  const auto seen = [](int row) -> Bits& { return QTile::at<Bits>(row, 0); };
  for (Cursor cursor(step, work); !cursor.is_done(); cursor.advance()) {
    __syncthreads();
    if (threadIdx.x < TILE_KEYS) place(threadIdx.x) = cursor.place(threadIdx.x);
    __syncthreads();
    if (threadIdx.x < work.rows) {
      const Row row = work.row(step, threadIdx.x);
      Bits bits = 0;
#pragma unroll 1
      for (int i = 0; i < TILE_KEYS; ++i) bits |= Bits{sees(step, row, place(i).key)} << i;
      seen(threadIdx.x) = bits;
    }
    __syncthreads();
#pragma unroll 1
    for (int column = threadIdx.x; column < V_DIM; column += THREADS) {
      Bits high = 0, low = 0;
#pragma unroll 1
      for (int i = 0; i < TILE_KEYS; ++i) {
        const float value = place(i).key < 0 ? 0.0f : values.value(place(i), column);
        high |= Bits{!(value < infinity())} << i, low |= Bits{!(value > -infinity())} << i;
      }
#pragma unroll 1
      for (int row = 0; row < work.rows && (high | low); ++row) {
        const float term =
            (seen(row) & high ? infinity() : 0.0f) - (seen(row) & low ? infinity() : 0.0f);
        if (term != 0.0f) add_to_result(step, work, row, column, term);
      }
    }
  }
}
