// K and V on their way from the cache to the arithmetic, and the layout of shared memory.

// Where a tile arrives as it is stored.
template <int START, int ROWS, class Format>
using Landing = Tile<START, ROWS, Format::BYTES, Format::PAD, !Format::IS_NARROW>;

// Where a narrow one is widened. Without a swizzle, each address is a constant past a thread's.
template <int START, class Format>
using Widened = Tile<START, TILE_KEYS, Format::DIM * sizeof(F16), sizeof(Codes), false>;

// The arithmetic reads K or V from `Ready`, and multiplies by GROUPS scales for each key.
//
// A narrow format is widened once for the whole block, to f16. K's is widened to the bare codes,
// since values that were rounded to 16 bits would move sharp scores beyond the tolerance. V can
// bear that rounding, so if it FOLDS, its groups' ratios to one power of two go into the codes.
template <class Format, class Landed, int WIDE_START, int SCALES_START, bool FOLDS>
struct Stream {
  using Ready = Either<Format::IS_NARROW, Widened<WIDE_START, Format>, Landed>;
  static constexpr int GROUPS = FOLDS ? 1 : Format::GROUPS;
  static constexpr int GROUP_SIZE = Format::DIM / (Format::GROUPS ? Format::GROUPS : 1);

  DEVICE static float& scale(unsigned group, unsigned key) {
    return scale_past<float>(scale_offset(key), group, 0);
  }

  // Those of keys 2t, 2t + 1, 2t + 8 and 2t + 9 of the `n`th 16, given an offset of t vectors.
  DEVICE static Vector<float, 4> four_scales(unsigned offset, int group, int n) {
    return scale_past<Vector<float, 4>>(offset, group, 16 * n);
  }

  // What every value must be multiplied by, besides its scale.
  DEVICE static constexpr float unit() {
    if constexpr (FOLDS) return Format::Code::RATIO_UNIT * 2 / (1 << Format::Code::RATIO_BITS);
    return 1.0f;
  }

  DEVICE Stream(const char* tensor, const Layout& layout, const float* scales,
                const Layout& scales_layout, int kv_head)
      : head(kept(layout.at(tensor, 0, 0, kv_head))),
        scales(scales_layout.at(scales, 0, 0, kv_head)),
        layout(layout),
        scales_layout(scales_layout),
        alignment(layout.alignment) {}

  // From now on zeros arrive in place of infinities and NaNs.
  DEVICE void keep_to_finite() { alignment = FINITE_ONLY; }
  DEVICE bool is_finite_only() const { return alignment == FINITE_ONLY; }

  // Starts to copy a tile. `place` is that of this thread's `own_row`.
  DEVICE void start(Place place) const {
    const char* const own = layout.at(head, place.row, place.token, 0);
    landed.template fill<Format>(own, place.key >= 0, alignment);
    if constexpr (Format::HAS_SCALE_TENSOR) {
      constexpr int OWNERS = THREADS / TILE_KEYS;
      const float* const from = scales_layout.at(scales, place.row, place.token, 0);
      for (int group = threadIdx.x % OWNERS; group < Format::GROUPS; group += OWNERS) {
        char* const to = reinterpret_cast<char*>(&scale(FOLDS + group, own_row<TILE_KEYS>()));
        const bool wanted = place.key >= 0 && (!is_finite_only() || is_finite(from[group]));
        copy_async<4>(to, from + group, wanted);
      }
    }
  }

  // One value, straight from the tensor.
  DEVICE float value(Place place, int column) const {
    const float stored = Format::value(layout.at(head, place.row, place.token, 0), column);
    if (!Format::HAS_SCALE_TENSOR) return stored;
    return stored * scales_layout.at(scales, place.row, place.token, 0)[column / GROUP_SIZE];
  }

  // Neighbouring threads take neighbouring keys, which lie in different banks on both sides.
  DEVICE void widen() const {
    if constexpr (Format::IS_NARROW) {
      const int exponent = FOLDS ? largest_exponent() : 0;
      unrolled<(TURNS + BATCH - 1) / BATCH>([&](int batch) {
        Codes codes[BATCH];
        float own_scales[BATCH];
        for_each_run(batch, [&](int i, int past) {
          own_scales[i] = stored_scale((first_run() + past) * CODES / GROUP_SIZE);
          codes[i] = codes_of(first_run() + past, own_scales[i], exponent);
        });
        for_each_run(batch, [&](int i, int past) {
          *reinterpret_cast<Codes*>(Ready::past(origin, 0, past * sizeof(Codes))) = codes[i];
          const unsigned column = (first_run() + past) * CODES;
          if (GROUPS > 0 && !FOLDS && !Format::HAS_SCALE_TENSOR && column % GROUP_SIZE == 0) {
            scale_past<float>(own_scale, column / GROUP_SIZE, 0) = own_scales[i];
          }
        });
      });
      if (FOLDS && first_run() == 0) scale_past<float>(own_scale, 0, 0) = power_of_two(exponent);
      __syncthreads();
    }
  }

 private:
  const char* const head;
  const float* const scales;
  const Layout &layout, &scales_layout;
  unsigned alignment;
  const Landed landed{};

  // A thread widens every SHARERS-th run of codes of one key. It loads a batch before it stores
  // any, so that the loads are wide and none is repeated.
  static constexpr int RUNS = (Format::DIM + CODES - 1) / CODES, SHARERS = THREADS / TILE_KEYS;
  static constexpr int TURNS = (RUNS + SHARERS - 1) / SHARERS, BATCH = V_DIM <= 128 ? 8 : 2;
  const unsigned key = kept(threadIdx.x % TILE_KEYS);
  const unsigned origin = kept(Ready::offset(key, first_run() * sizeof(Codes)));
  const unsigned own_scale = kept(scale_offset(key));

  // Of each 16 keys' scales, the four that a lane of tensor cores wants are neighbours.
  DEVICE static unsigned scale_offset(unsigned key) {
    return sizeof(float) * (TILE_KEYS < 16 ? key : (key & ~14u) | (key & 6) << 1 | (key & 8) >> 2);
  }

  template <class T>
  DEVICE static T& scale_past(unsigned offset, int group, int keys) {
    const int bytes = SCALES_START + (group * TILE_KEYS + keys) * sizeof(float);
    return *reinterpret_cast<T*>(shared_memory() + offset + bytes);
  }

  DEVICE static unsigned first_run() { return SHARERS == 1 ? 0 : threadIdx.x / TILE_KEYS; }
  DEVICE const char* landed_head() const { return &Landed::template at<char>(key, 0); }

  template <class Visit>
  DEVICE static void for_each_run(int batch, Visit visit) {
    unrolled<BATCH>([&](int i) {
      const int past = (batch * BATCH + i) * SHARERS;
      if (past + SHARERS <= RUNS || (past < RUNS && first_run() + past < RUNS)) visit(i, past);
    });
  }

  DEVICE float stored_scale(unsigned group) const {
    if constexpr (Format::GROUPS > 0 && !Format::HAS_SCALE_TENSOR) {
      return Format::scale(landed_head(), group);
    }
    return FOLDS ? scale_past<float>(own_scale, 1 + group, 0) : 0.0f;
  }

  DEVICE int largest_exponent() const {
    float largest = 0.0f;
    unrolled<Format::GROUPS>([&](int i) { largest = fmaxf(largest, fabsf(stored_scale(i))); });
    return exponent_of(largest);
  }

  DEVICE Codes codes_of(unsigned run, float group_scale, int exponent) const {
    if constexpr (FOLDS) {
      // In two steps, since it may be subnormal.
      const float inverse = power_of_two(Format::Code::RATIO_BITS + 1 - exponent) * 0.25f;
      const float ratio = group_scale * inverse;
      return Format::codes(landed_head(), run, pack_f16(ratio, ratio));
    }
    return Format::codes(landed_head(), run);
  }
};

// Shared memory holds Q, K and V as stored, one widened tile that they take in turn, their scales,
// the keys that a list names, and then whatever else the kernel needs.
using QFormat = Elements<Q, HEAD_DIM, 0>;
using QTile = Landing<0, TILE_ROWS, QFormat>;
using KLanding = Landing<QTile::END, TILE_KEYS, K>;
using VLanding = Landing<KLanding::END, TILE_KEYS, V>;
constexpr int WIDE_START = VLanding::END;
constexpr int K_WIDE_END = K::IS_NARROW ? Widened<WIDE_START, K>::END : WIDE_START;
constexpr int V_WIDE_END = V::IS_NARROW ? Widened<WIDE_START, V>::END : WIDE_START;
constexpr int K_SCALES_START = K_WIDE_END > V_WIDE_END ? K_WIDE_END : V_WIDE_END;
constexpr int V_SCALES_START = K_SCALES_START + K::GROUPS * TILE_KEYS * sizeof(float);
constexpr int LISTED_START = V_SCALES_START + (FOLDS_V + V::GROUPS) * TILE_KEYS * sizeof(float);
constexpr int TILES_END = LISTED_START + HAS_LISTS * TILE_KEYS * sizeof(int);

using Keys = Stream<K, KLanding, WIDE_START, K_SCALES_START, false>;
using Values = Stream<V, VLanding, WIDE_START, V_SCALES_START, FOLDS_V>;
// The types in which the arithmetic reads them.
using ReadyK = Either<K::IS_NARROW, F16, K::Unit>;
using ReadyV = Either<V::IS_NARROW, F16, V::Unit>;

DEVICE int& listed_key(int index) {
  return reinterpret_cast<int*>(shared_memory() + LISTED_START)[index];
}
