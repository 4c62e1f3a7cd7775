// The loop over an item's keys, which both attention kernels share.
//
// As in FlashAttention 2, V is copied while Q K is computed, and the next K during P V, so shared
// memory holds just one tile of each. A `Kernel` supplies the two products and a lane's `states`.

// An invariant row's spans must be its splits, which fall at absolute positions. Any other's count
// from key 0, so that a bucket with no more keys than a span needs no joins.
DEVICE int end_of_span(const Work& work, int key) {
  const int origin = IS_INVARIANT ? work.origin : 0;
  return ((key + origin) / SPAN_KEYS + 1) * SPAN_KEYS - origin;
}

// A long sum loses its small terms, and tensor cores cut where others round. So with JOINS_SPANS
// the sums restart every SPAN_KEYS keys, while the totals wait in local memory.
template <class Kernel>
DEVICE bool sum_keys(Kernel& kernel, const StepView& step, const Work& work) {
  const Params& params = step.params;
  Cursor cursor(step, work);
  if (cursor.is_done()) return false;
  const Keys keys(step.k, params.k, step.k_scales, params.k_scales, work.kv_head);
  Values values(step.v, params.v, step.v_scales, params.v_scales, work.kv_head);
  const int own_key = kept(own_row<TILE_KEYS>());
  Place place = cursor.place(own_key);
  const char* const query = work.row(step, own_row<TILE_ROWS>()).in(step.q, params.q);
  QTile{}.fill<QFormat>(query, true, params.q.alignment);
  keys.start(place);
  kernel.prepare_queries();

  const bool has_rows = WARPS == 1 || kept(Kernel::first_row_of_warp() < work.rows);
  const auto sum_span = [&] {
    // Through a shuffle, or the assembler would work it out again for every tile.
    const int end = JOINS_SPANS ? shuffle(min(cursor.end, end_of_span(work, cursor.first)), 0, WARP)
                                : cursor.end;
#pragma unroll 1
    do {
      const int first = cursor.first;
      const bool is_whole = cursor.is_whole();
      await_tile();
      values.start(place);
      if (HAS_LISTS && threadIdx.x % (THREADS / TILE_KEYS) == 0) listed_key(own_key) = place.key;
      // The compiler may then load the next page's number during the arithmetic.
      cursor.advance();
      place = kept(cursor.place(own_key));
      keys.widen();
      float scores[Kernel::ROWS][Kernel::KEYS];
      if (has_rows) kernel.multiply_keys(scores);

      await_tile();
      if (!cursor.is_done()) keys.start(place);
      values.widen();
      if (has_rows) {
        to_scores<Kernel>(scores, step, work, first, is_whole);
        to_weights(scores, kernel, params);
        kernel.add_values(scores, values.is_finite_only());
      }
    } while (cursor.first < end);
    kernel.settle();
  };

  using Totals = State<Kernel::COLUMNS, Total>;
  Totals storage[Kernel::ROWS];
  Totals* const totals = storage + hidden_zero();
#pragma unroll 1
  for (bool is_first = true;; kernel.clear()) {
    sum_span();
    if (JOINS_SPANS && !(is_first && cursor.is_done())) {
      unrolled<Kernel::ROWS>([&](int r) {
        is_first ? totals[r].copy(kernel.states[r]) : totals[r].join(params, kernel.states[r]);
      });
      is_first = false;
      if (!cursor.is_done()) continue;
      unrolled<Kernel::ROWS>([&](int r) { kernel.states[r].copy(totals[r]); });
    }
    if (values.is_finite_only()) return true;
    // The vote shows the compiler that a warp stays together, which shortens the main loop.
    if (!any_lane(__syncthreads_or(is_spoiled(kernel)))) return false;
    values.keep_to_finite();
    cursor.rewind();
    place = cursor.place(own_key);
    keys.start(place);
    is_first = true;
  }
}

template <class Kernel>
DEVICE void store_rows(const Kernel& kernel, const StepView& step, const Work& work) {
  unrolled<Kernel::ROWS>([&](int r) {
    if (Kernel::row(r) >= work.rows) return;
    const Row row = work.row(step, Kernel::row(r));
    const auto& state = kernel.states[r];
    const auto column = [](int c) { return Kernel::column(c); };
    if (row.query.splits == 1) return end_row<Kernel::RUN>(step, row, state, column);
    float* const stored = split_state(step, row, work.split);
    unrolled<Kernel::COLUMNS>([&](int c) {
      if (column(c) < V_DIM) stored[column(c)] = state.values[c];
    });
    if (column(0) == 0) stored[V_DIM] = state.base, stored[V_DIM + 1] = state.sum;
  });
}

template <class Kernel>
DEVICE void attend(const StepView& step, const List<Item>& list) {
  if (!Work::exists(list)) return;
  const Work work(list);
  Kernel kernel;
  kernel.clear();
  const bool finite_only = sum_keys(kernel, step, work);
  store_rows(kernel, step, work);
  // The item is read again, so that no register holds it through the loop for this.
  if (finite_only) add_non_finite_values(step, Work(*kept(&list)));
}
