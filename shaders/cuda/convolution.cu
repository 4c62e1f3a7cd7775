// The causal convolution. A thread takes a channel through a TILE of a sequence's tokens, with its
// weights and its last inputs in registers.
//
// Only a sequence's first tile reaches back to its state. So that tile also makes all the saves,
// and no state is written that another thread has yet to read.

constexpr int HISTORY = WIDTH - 1, STRIPS = (CHANNELS + THREADS - 1) / THREADS;
// Tokens whose loads are in flight together.
constexpr int BURST = 8;
static_assert(TILE >= HISTORY && TILE % BURST == 0);

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    causal_conv(const Table* __restrict__ table, const T* initial, const T* __restrict__ x,
                const T* __restrict__ weight, const T* __restrict__ bias, T* __restrict__ out,
                T* states, const Params params) {
  const int index = blockIdx.x / STRIPS, channel = blockIdx.x % STRIPS * THREADS + threadIdx.x;
  if (index >= table->count || channel >= CHANNELS) return;
  const Item item = table->item(index);
  const auto input = [&](int token) {
    return *params.inputs[0].at(x, item.row, item.first_token + token, channel);
  };
  // The element at a place in the state and the tokens, as one run.
  const auto element_at = [&](int place) {
    if (place >= HISTORY) return input(place - HISTORY);
    const T* const pool = params.has_initial ? initial : states;
    return item.slot < 0 ? T{} : *params.start.at(pool, item.slot, place, channel);
  };

  float weights[WIDTH], window[HISTORY + BURST];
  unrolled<WIDTH>([&](int i) { weights[i] = params.inputs[1].at(weight, 0, i, channel)->widen(); });
  unrolled<HISTORY>([&](int i) { window[i] = element_at(item.start + i).widen(); });
  const float offset = HAS_BIAS ? params.inputs[2].at(bias, 0, 0, channel)->widen() : 0.0f;
  const int end = min(item.start + TILE, item.tokens);
  for (int first = item.start; first < end; first += BURST) {
    unrolled<BURST>([&](int i) { window[HISTORY + i] = input(min(first + i, end - 1)).widen(); });
    unrolled<BURST>([&](int i) {
      if (first + i >= end) return;
      float y = offset;
      unrolled<WIDTH>([&](int tap) { y = fmaf(window[i + tap], weights[tap], y); });
      *params.out.at(out, item.row, item.first_token + first + i, channel) =
          T::round(HAS_SILU ? y / (1.0f + expf(-y)) : y);
    });
    unrolled<HISTORY>([&](int i) { window[i] = window[BURST + i]; });
  }

  // One save may replace the state that the others read, so it comes last. It moves each input to
  // an earlier place, which it has read by then.
  for (int turn = 0; item.start == 0 && turn < 2 * item.saves; ++turn) {
    const Save save = table->save(item, turn % item.saves);
    if ((save.slot == item.slot) != (turn >= item.saves)) continue;
    for (int place = 0; place < HISTORY; ++place) {
      *params.states.at(states, save.slot, place, channel) = element_at(save.after + place);
    }
  }
}
