// Writes new keys or values to their slots of a paged cache. A block takes a token.
//
// The host describes either tensor as K, so that both share a program when they are alike.

struct Slot {
  int page, offset;
};

struct Params {
  Layout fresh, cache;
  int tokens_per_row;
  float scale;
};

// Moves a token N elements at a time.
template <int N>
DEVICE void write_token(const Q* fresh, K* cache, const Params& params) {
  for (int i = threadIdx.x * N; i < KV_HEADS * HEAD_DIM; i += THREADS * N) {
    const int head = i / HEAD_DIM, column = i % HEAD_DIM;
    const Q* from = fresh + params.fresh.offset(0, 0, head) + column;
    const auto given = *reinterpret_cast<const Vector<Q, N>*>(from);
    Vector<K, N> stored;
#pragma unroll
    for (int j = 0; j < N; ++j) stored.at[j] = K::round(given.at[j].widen() / params.scale);
    *reinterpret_cast<Vector<K, N>*>(cache + params.cache.offset(0, 0, head) + column) = stored;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    append(const Slot (*__restrict__ slots)[CAPACITY], const Q* __restrict__ fresh,
           K* __restrict__ cache, const Params params) {
  const int token = blockIdx.x;
  const Slot slot = (*slots)[token];
  if (slot.page < 0) return;
  fresh += params.fresh.offset(token / params.tokens_per_row, token % params.tokens_per_row, 0);
  cache += params.cache.offset(slot.page, slot.offset, 0);

  constexpr int WIDEST = 16 / (sizeof(Q) > sizeof(K) ? sizeof(Q) : sizeof(K));
  if (HEAD_DIM % WIDEST == 0 && params.fresh.is_aligned && params.cache.is_aligned) {
    write_token<WIDEST>(fresh, cache, params);
  } else {
    write_token<1>(fresh, cache, params);
  }
}
