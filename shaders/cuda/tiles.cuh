// Tiles of Q, K and V in shared memory, and the copies that fill them.
//
// A tile has zeros past the head's size and in rows that have no key, so that whatever lies beside
// a sequence is never read. Copies are asynchronous where the tensor's alignment allows; the slower
// path leaves the same bytes, so a layout never changes a result.

constexpr int WARPS = THREADS / WARP;
constexpr int CHUNK_BYTES = 16, LINE_BYTES = 128;

// The row of a tile whose address this thread works out. Each warp has an equal run of them.
template <int ROWS>
DEVICE int own_row() {
  static_assert(WARPS <= ROWS && ROWS <= THREADS);
  return threadIdx.x / (THREADS / ROWS);
}

// ROWS rows of BYTES bytes each, padded to a multiple of PAD, from START in shared memory.
template <int START, int ROWS, int BYTES, int PAD, bool MAY_SWIZZLE = true>
struct Tile {
  static constexpr int PADDED_BYTES = (BYTES + PAD - 1) / PAD * PAD;
  // The same chunk of eight rows must lie in eight different banks. Rows of whole cache lines are
  // swizzled for that; others take an odd number of chunks.
  static constexpr bool IS_SWIZZLED = MAY_SWIZZLE && PADDED_BYTES % LINE_BYTES == 0;
  static constexpr int ROW_BYTES = IS_SWIZZLED ? PADDED_BYTES : PADDED_BYTES | CHUNK_BYTES;
  static constexpr int END = START + (ROWS * ROW_BYTES + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES;

  DEVICE static unsigned offset(unsigned row, unsigned byte) {
    return row * ROW_BYTES + (IS_SWIZZLED ? byte ^ row % 8 * CHUNK_BYTES : byte);
  }

  // Some rows and bytes past the offset `origin`, whose own row and byte have none of their bits.
  // With constant steps, nearly all of this folds into an instruction's immediate.
  DEVICE static char* past(unsigned origin, int rows, int bytes) {
    const int low = IS_SWIZZLED ? bytes % LINE_BYTES : 0;
    const int flipped = IS_SWIZZLED ? low ^ rows % 8 * CHUNK_BYTES : 0;
    return shared_memory() + (origin ^ flipped) + (START + rows * ROW_BYTES + bytes - low);
  }

  template <class T>
  DEVICE static T& at(unsigned row, unsigned index) {
    return *reinterpret_cast<T*>(shared_memory() + START + offset(row, index * sizeof(T)));
  }

  // Starts to fill the tile. Each thread gives the address of its `own_row`, and whether it has
  // one.
  template <class Unit>
  DEVICE void fill(const char* own, bool exists, unsigned alignment) const {
    const auto bits = reinterpret_cast<unsigned long long>(own);
    const unsigned low = bits, high = bits >> 32;
    const Address address{low, exists ? high : NOWHERE};
    BYTES % WIDTH == 0 && alignment >= WIDTH ? copy_rows(address) : copy_units<Unit>(address);
  }

 private:
  static constexpr int WARP_ROWS = ROWS / WARPS, OWNERS = WARP / WARP_ROWS;
  // Runs of eight lanes copy a cache line at a time from the rows that they own. Short rows that
  // are not swizzled take four, which halves the shuffles.
  static constexpr int WIDTH = BYTES % 16 == 0 ? 16 : BYTES % 8 == 0 ? 8 : 4;
  static constexpr int WANTED = IS_SWIZZLED || PADDED_BYTES > 8 * WIDTH ? 8 : 4;
  static constexpr int LANES = OWNERS > WANTED ? OWNERS : WANTED, PASSES = LANES / OWNERS;

  const unsigned first_byte = kept(threadIdx.x % LANES * WIDTH);
  const unsigned origin = kept(offset(threadIdx.x / LANES * PASSES, first_byte));

  // The high half of the address of a row of zeros, which no real one has.
  static constexpr unsigned NOWHERE = ~0u;

  struct Address {
    unsigned low, high;

    DEVICE const char* pointer() const {
      return reinterpret_cast<const char*>(static_cast<unsigned long long>(high) << 32 | low);
    }

    DEVICE Address of_pass(int pass) const {
      if (PASSES == 1) return *this;
      return {shuffle(low, pass * OWNERS, LANES), shuffle(high, pass * OWNERS, LANES)};
    }
  };

  DEVICE void copy_rows(Address own) const {
    constexpr int STEP = LANES * WIDTH;
    unrolled<PASSES>([&](int pass) {
      const Address row = own.of_pass(pass);
      const char* const from = row.pointer() + first_byte;
      unrolled<(PADDED_BYTES + STEP - 1) / STEP>([&](int i) {
        const auto is_before = [&](int end) {
          return (i + 1) * STEP <= end || first_byte + i * STEP < end;
        };
        if (!is_before(PADDED_BYTES)) return;
        copy_async<WIDTH>(past(origin, pass, i * STEP), from + i * STEP,
                          row.high != NOWHERE && is_before(BYTES));
      });
    });
  }

  template <class Unit>
  DEVICE static void copy_units(Address own) {
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      const Address row = own.of_pass(pass);
      const Unit* const from = reinterpret_cast<const Unit*>(row.pointer());
#pragma unroll 1
      for (unsigned i = threadIdx.x % LANES; i < PADDED_BYTES / sizeof(Unit); i += LANES) {
        const bool exists = row.high != NOWHERE && i < BYTES / sizeof(Unit);
        at<Unit>(threadIdx.x / LANES * PASSES + pass, i) = exists ? from[i] : Unit{};
      }
    }
  }
};

// A tile of elements, whose rows are padded to the 16 that one product of matrices takes.
template <int START, int ROWS, class T, int DIM>
using TileOf = Tile<START, ROWS, DIM * sizeof(T), 16 * sizeof(T)>;

// Where a tile of K or V arrives as it is stored.
template <int START, class Format>
using Landing =
    Tile<START, TILE_KEYS, Format::BYTES,
         Format::IS_NARROW ? CHUNK_BYTES : 16 * sizeof(typename Format::Unit), !Format::IS_NARROW>;

// K or V on its way to the arithmetic, which reads it from `Ready` as elements of type T.
//
// A narrow format is widened once for the whole block, to the bare codes. Its scales are applied in
// f32, since values that were rounded to 16 bits would move sharp scores beyond the tolerance.
template <class Format, class T, class Landed, int WIDE_START, int SCALES_START>
struct Stream {
  using Ready = Either<Format::IS_NARROW, TileOf<WIDE_START, TILE_KEYS, T, Format::DIM>, Landed>;
  static constexpr int GROUPS = Format::GROUPS, GROUP_SIZE = Format::DIM / (GROUPS ? GROUPS : 1);

  DEVICE static float& scale(unsigned group, unsigned key) {
    return reinterpret_cast<float*>(shared_memory() + SCALES_START)[group * TILE_KEYS + key];
  }

  DEVICE Stream(const char* tensor, const Layout& layout, const float* scales,
                const Layout& scales_layout, int kv_head)
      : head(kept(layout.at(tensor, 0, 0, kv_head))),
        scales(scales_layout.at(scales, 0, 0, kv_head)),
        layout(layout),
        scales_layout(scales_layout) {}

  // Starts to copy a tile. `place` is that of this thread's `own_row`.
  DEVICE void start(Place place) const {
    const char* const own = layout.at(head, place.row, place.token, 0);
    landed.template fill<typename Format::Unit>(own, place.key >= 0, layout.alignment);
    if constexpr (Format::HAS_SCALE_TENSOR) {
      constexpr int OWNERS = THREADS / TILE_KEYS;
      const float* const from = scales_layout.at(scales, place.row, place.token, 0);
      for (int group = threadIdx.x % OWNERS; group < GROUPS; group += OWNERS) {
        char* const to = reinterpret_cast<char*>(&scale(group, own_row<TILE_KEYS>()));
        copy_async<4>(to, from + group, place.key >= 0);
      }
    }
  }

  // Neighbouring threads take neighbouring keys, which lie in different banks on both sides.
  DEVICE static void widen() {
    if constexpr (Format::IS_NARROW) {
      constexpr int RUNS = (Format::DIM + CODES - 1) / CODES, SHARERS = THREADS / TILE_KEYS;
      const unsigned key = threadIdx.x % TILE_KEYS;
      const unsigned first_run = SHARERS == 1 ? 0 : threadIdx.x / TILE_KEYS;
      const char* const head = &Landed::template at<char>(key, 0);
      const unsigned origin = Ready::offset(key, first_run * sizeof(Codes));
      unrolled<(RUNS + SHARERS - 1) / SHARERS>([&](int i) {
        const unsigned run = first_run + i * SHARERS;
        if (RUNS % SHARERS != 0 && run >= RUNS) return;
        const Codes codes = Format::codes(head, run);
        unrolled<2>([&](int half) {
          Vector<unsigned, 4> chunk;
          unrolled<4>([&](int j) { chunk.at[j] = from_f16(codes.at[4 * half + j]); });
          const int bytes = i * SHARERS * sizeof(Codes) + half * CHUNK_BYTES;
          *reinterpret_cast<Vector<unsigned, 4>*>(Ready::past(origin, 0, bytes)) = chunk;
        });
        if constexpr (GROUPS > 0 && !Format::HAS_SCALE_TENSOR) {
          const unsigned group = run * CODES / GROUP_SIZE;
          if (run * CODES % GROUP_SIZE == 0) scale(group, key) = Format::scale(head, group);
        }
      });
      __syncthreads();
    }
  }

 private:
  const char* const head;
  const float* const scales;
  const Layout &layout, &scales_layout;
  const Landed landed{};

  DEVICE static unsigned from_f16(unsigned pair) {
    return IS_SAME<T, F16> ? pair : pack_bf16(f16_to_f32(pair), f16_to_f32(pair >> 16));
  }
};

// Shared memory holds Q, K and V as stored, one widened tile that they take in turn, their scales,
// the keys that a list names, and then whatever else the kernel needs.
using QTile = TileOf<0, TILE_ROWS, Q, HEAD_DIM>;
using KLanding = Landing<QTile::END, K>;
using VLanding = Landing<KLanding::END, V>;
constexpr int WIDE_START = VLanding::END;
constexpr int K_WIDE_END =
    K::IS_NARROW ? TileOf<WIDE_START, TILE_KEYS, F16, HEAD_DIM>::END : WIDE_START;
constexpr int V_WIDE_END =
    V::IS_NARROW ? TileOf<WIDE_START, TILE_KEYS, F16, V_DIM>::END : WIDE_START;
constexpr int K_SCALES_START = K_WIDE_END > V_WIDE_END ? K_WIDE_END : V_WIDE_END;
constexpr int V_SCALES_START = K_SCALES_START + K::GROUPS * TILE_KEYS * sizeof(float);
constexpr int LISTED_START = V_SCALES_START + V::GROUPS * TILE_KEYS * sizeof(float);
constexpr int TILES_END = LISTED_START + HAS_LISTS * TILE_KEYS * sizeof(int);

using Keys = Stream<K, ReadyK, KLanding, WIDE_START, K_SCALES_START>;
using Values = Stream<V, ReadyV, VLanding, WIDE_START, V_SCALES_START>;

DEVICE int& listed_key(int index) {
  return reinterpret_cast<int*>(shared_memory() + LISTED_START)[index];
}
