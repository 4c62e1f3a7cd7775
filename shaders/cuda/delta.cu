// The gated delta rule, a token at a time, so its bits are the same however a prompt is cut.
//
// A state's columns are independent. A block keeps a panel of them in registers through all of a
// sequence's tokens: a thread has two columns of every LANES-th quad of rows, which is at most 32
// numbers. With S the decayed state, one pass over it gives both products, so the shuffles that add
// up a column's lanes overlap:
//
//     u = beta (v - S^T k);    out = S^T q + (q . k) u;    S += k u^T
//
// CHUNK tokens at a time are widened into shared memory, LANES threads to a token. Q and K stay as
// given, and their norms go into factors.

constexpr int CHUNK = THREADS / LANES;
constexpr int OWN_COLUMNS = 2, PANEL = CHUNK * OWN_COLUMNS, PANELS = (V_DIM + PANEL - 1) / PANEL;
constexpr int OWN_QUADS = (K_DIM + 4 * LANES - 1) / (4 * LANES);

using Quad = Vector<float, 4>;

// What multiplies a token's products.
struct alignas(16) Factors {
  float query, key, query_on_key, decay, beta;
};

struct Token {
  // The query, the key, and the decays if each channel has its own.
  Quad rows[GATES_CHANNELS ? 3 : 2][OWN_QUADS][LANES];
  float values[PANEL];
  Factors factors;
};
static_assert(CHUNK * sizeof(Token) == SHARED_BYTES);
enum { QUERY, KEY, DECAY };

// exp of a gate. Near 0 a series is closer than expf, whose error would grow with every token that
// the state remembers.
DEVICE float decay_of(float g) {
  const float tail = fmaf(g, fmaf(g, 1.0f / 120, 1.0f / 24), 1.0f / 6);
  return fabsf(g) < 0.125f ? fmaf(g, fmaf(g, fmaf(g, tail, 0.5f), 1.0f), 1.0f) : expf(g);
}

struct Inputs {
  const T *q, *k, *v;
  const float *gates, *betas;
};

// A thread's part of a panel.
struct Panel {
  const Params& params;
  const Item item;
  const int head, first_column;
  float state[OWN_QUADS][4][OWN_COLUMNS] = {};

  DEVICE static int own_lane() { return threadIdx.x % LANES; }
  // Which of the panel's pairs of columns it has, and which of a chunk's tokens it stages.
  DEVICE static int place() { return threadIdx.x / LANES; }
  DEVICE static int row(int quad, int i) { return 4 * (quad * LANES + own_lane()) + i; }
  DEVICE int column(int c) const { return first_column + OWN_COLUMNS * place() + c; }

  // Calls `visit` with each of its numbers that the state has, and that number's place in a slot.
  template <class Pool, class Visit>
  DEVICE void for_each_in(Pool* pool, const Layout& layout, int slot, Visit visit) {
    unrolled<OWN_QUADS * 4 * OWN_COLUMNS>([&](int n) {
      const int quad = n / (4 * OWN_COLUMNS), i = n / OWN_COLUMNS % 4, c = n % OWN_COLUMNS;
      const int outer = IS_VALUE_MAJOR ? column(c) : row(quad, i);
      const int inner = IS_VALUE_MAJOR ? row(quad, i) : column(c);
      if (row(quad, i) < K_DIM && column(c) < V_DIM) {
        visit(state[quad][i][c], layout.at(pool, slot, head, outer)[inner]);
      }
    });
  }

  template <class Element>
  DEVICE const Element* head_of(const Element* tensor, int input, int token, int index) const {
    return params.inputs[input].at(tensor, item.row, item.first_token + token, index);
  }

  // Every thread calls this, with a token that exists, for the sake of the shuffles.
  DEVICE void stage(const Inputs& inputs, int token, Token& staged) const {
    const int key_head = TILES_HEADS ? head % K_HEADS : head / (V_HEADS / K_HEADS);
    const T *q = head_of(inputs.q, 0, token, key_head), *k = head_of(inputs.k, 1, token, key_head);
    const T* v = head_of(inputs.v, 2, token, head);
    const float* gates = head_of(inputs.gates, 3, token, head);
    float qq = 0.0f, kk = 0.0f, qk = 0.0f;
    unrolled<OWN_QUADS>([&](int quad) {
      Quad query, key, decay;
      unrolled<4>([&](int i) {
        const bool exists = row(quad, i) < K_DIM;
        const float a = query.at[i] = exists ? q[row(quad, i)].widen() : 0.0f;
        const float b = key.at[i] = exists ? k[row(quad, i)].widen() : 0.0f;
        decay.at[i] = GATES_CHANNELS && exists ? decay_of(gates[row(quad, i)]) : 1.0f;
        qq = fmaf(a, a, qq), kk = fmaf(b, b, kk), qk = fmaf(a, b, qk);
      });
      staged.rows[QUERY][quad][own_lane()] = query;
      staged.rows[KEY][quad][own_lane()] = key;
      if constexpr (GATES_CHANNELS) staged.rows[DECAY][quad][own_lane()] = decay;
    });
    unrolled<PANEL / LANES>([&](int i) {
      const int own = i * LANES + own_lane();
      staged.values[own] = v[min(first_column + own, V_DIM - 1)].widen();
    });
    const auto norm = [](float part) {
      return NORMALIZES ? 1.0f / sqrtf(sum_over_lanes<1, LANES>(part) + NORM_EPSILON) : 1.0f;
    };
    const Factors factors{params.scale * norm(qq), norm(kk), sum_over_lanes<1, LANES>(qk),
                          GATES_HEADS ? decay_of(*gates) : 1.0f,
                          CORRECTS ? *head_of(inputs.betas, 4, token, head) : 1.0f};
    if (own_lane() == 0) staged.factors = factors;
  }

  // Takes in a token, and writes its head of the output.
  DEVICE void advance(const Token& token, T* out) {
    const Factors factors = token.factors;
    Quad keys[OWN_QUADS];
    float on_key[OWN_COLUMNS] = {}, on_query[OWN_COLUMNS] = {};
    unrolled<OWN_QUADS>([&](int quad) {
      const Quad query = token.rows[QUERY][quad][own_lane()];
      Quad decay = {{factors.decay, factors.decay, factors.decay, factors.decay}};
      if constexpr (GATES_CHANNELS) decay = token.rows[DECAY][quad][own_lane()];
      keys[quad] = token.rows[KEY][quad][own_lane()];
      unrolled<4 * OWN_COLUMNS>([&](int n) {
        const int i = n / OWN_COLUMNS, c = n % OWN_COLUMNS;
        if (GATES_HEADS || GATES_CHANNELS) state[quad][i][c] *= decay.at[i];
        on_key[c] = fmaf(state[quad][i][c], keys[quad].at[i], on_key[c]);
        on_query[c] = fmaf(state[quad][i][c], query.at[i], on_query[c]);
      });
    });
    float results[OWN_COLUMNS];
    unrolled<OWN_COLUMNS>([&](int c) {
      float u = token.values[OWN_COLUMNS * place() + c];
      if (CORRECTS) u = factors.beta * fmaf(-factors.key, sum_over_lanes<1, LANES>(on_key[c]), u);
      u *= factors.key;
      results[c] = fmaf(factors.query_on_key, u, sum_over_lanes<1, LANES>(on_query[c]));
      unrolled<OWN_QUADS * 4>([&](int n) {
        state[n / 4][n % 4][c] = fmaf(keys[n / 4].at[n % 4], u, state[n / 4][n % 4][c]);
      });
    });
    // The first two lanes write a column each.
    const int c = own_lane();
    if (c < OWN_COLUMNS && column(c) < V_DIM) {
      out[column(c)] = T::round(factors.query * (c == 0 ? results[0] : results[1]));
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_rule(const Table* __restrict__ table, const float* initial, const T* __restrict__ q,
               const T* __restrict__ k, const T* __restrict__ v, const float* __restrict__ gates,
               const float* __restrict__ betas, T* __restrict__ out, float* states,
               const Params params) {
  const int index = blockIdx.x / (V_HEADS * PANELS);
  if (index >= table->count) return;
  const Item item = table->item(index);
  const int head = blockIdx.x / PANELS % V_HEADS, first_column = blockIdx.x % PANELS * PANEL;
  Panel panel{params, item, head, first_column};
  if (item.slot >= 0) {
    panel.for_each_in(params.has_initial ? initial : states, params.start, item.slot,
                      [](float& own, float stored) { own = stored; });
  }

  Token* const chunk = reinterpret_cast<Token*>(shared_memory());
  for (int done = 0, saved = 0; done < item.tokens || saved < item.saves;) {
    const Save save = table->save(item, saved);
    const int count = min(CHUNK, min(item.tokens, save.after) - done);
    // A warp with no token skips the staging.
    if (warp() * (WARP / LANES) < count) {
      const int token = done + min(Panel::place(), count - 1);
      panel.stage({q, k, v, gates, betas}, token, chunk[Panel::place()]);
    }
    __syncthreads();  // The chunk is whole.
    for (int i = 0; i < count; ++i, ++done) {
      panel.advance(chunk[i], params.out.at(out, item.row, item.first_token + done, head));
    }
    __syncthreads();  // It has been read.
    if (save.after == done) {
      panel.for_each_in(states, params.states, save.slot,
                        [](float own, float& stored) { stored = own; });
      ++saved;
    }
  }
}
