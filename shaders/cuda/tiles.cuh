// Tiles of Q, K and V in shared memory, and the copies that fill them.
//
// A tile has zeros past the head's size and in rows that have no key, so that whatever lies beside
// a sequence is never read. Copies are asynchronous where the tensor's alignment allows; the slower
// path leaves the same bytes, so a layout never changes a result.

constexpr int WARPS = THREADS / WARP;
constexpr int CHUNK_BYTES = 16, LINE_BYTES = 128;
constexpr unsigned FINITE_ONLY = 0;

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
  static constexpr int CHUNKS = (PADDED_BYTES + CHUNK_BYTES - 1) / CHUNK_BYTES;
  static constexpr int ROW_BYTES = (IS_SWIZZLED ? CHUNKS : CHUNKS | 1) * CHUNK_BYTES;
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
  // one. With an alignment of FINITE_ONLY, zeros replace infinities and NaNs.
  template <class Format>
  DEVICE void fill(const char* own, bool exists, unsigned alignment) const {
    const auto bits = reinterpret_cast<unsigned long long>(own);
    const unsigned low = bits, high = bits >> 32;
    const Address address{low, exists ? high : NOWHERE};
    if (BYTES % WIDTH == 0 && alignment >= WIDTH) return copy_rows(address);
    copy_units<Format>(address, alignment == FINITE_ONLY);
  }

 private:
  static constexpr int WARP_ROWS = ROWS / WARPS, OWNERS = WARP / WARP_ROWS;
  // Runs of eight lanes copy a cache line at a time from the rows that they own. Rows that are
  // short or loosely aligned take four unless they are swizzled, which halves the shuffles.
  static constexpr int WIDTH = BYTES % 16 == 0 ? 16 : BYTES % 8 == 0 ? 8 : 4;
  static constexpr int WANTED = IS_SWIZZLED || (WIDTH == 16 && PADDED_BYTES > LINE_BYTES) ? 8 : 4;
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

  template <class Format>
  DEVICE static void copy_units(Address own, bool finite_only) {
    using Unit = typename Format::Unit;
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      const Address row = own.of_pass(pass);
      const Unit* const from = reinterpret_cast<const Unit*>(row.pointer());
#pragma unroll 1
      for (unsigned i = threadIdx.x % LANES; i < PADDED_BYTES / sizeof(Unit); i += LANES) {
        const bool exists = row.high != NOWHERE && i < BYTES / sizeof(Unit);
        const Unit unit = exists ? from[i] : Unit{};
        const unsigned to = threadIdx.x / LANES * PASSES + pass;
        at<Unit>(to, i) = finite_only ? Format::if_finite(unit, i) : unit;
      }
    }
  }
};

// After this every thread's copies have landed, and none still reads the tile to be filled next.
DEVICE void await_tile() {
  wait_for_copies();
  __syncthreads();
}
