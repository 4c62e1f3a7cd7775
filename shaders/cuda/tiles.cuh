// Tiles of Q, K and V in shared memory, and the loop that keeps the next K and V on their way.
//
// A tile is rows of 16-byte chunks, with zeros past the head's size and past the last row, so that
// whatever lies beside a sequence is never read. Copies are asynchronous where the tensor allows;
// the slower paths leave the same bytes, so a layout never changes a result.

constexpr int CHUNK_BYTES = 16;
// Eight threads copy 128 consecutive bytes of a row, which is one cache line.
constexpr int THREADS_PER_ROW = 8;
constexpr int ROWS_PER_PASS = THREADS / THREADS_PER_ROW;

template <class T, int DIM>
struct Tile {
  static constexpr int PER_CHUNK = CHUNK_BYTES / sizeof(T);
  static constexpr int PADDED_DIM = (DIM + 15) / 16 * 16;
  static constexpr int CHUNKS = PADDED_DIM / PER_CHUNK;
  // The same chunk of eight rows must lie in eight different banks. Rows of whole cache lines are
  // swizzled for that; others take an odd number of chunks.
  static constexpr bool IS_SWIZZLED = CHUNKS % 8 == 0;
  static constexpr int ROW_BYTES = (IS_SWIZZLED ? CHUNKS : CHUNKS | 1) * CHUNK_BYTES;
  using Chunk = Vector<T, PER_CHUNK>;

  char* bytes;

  DEVICE static unsigned offset(unsigned row, unsigned index) {
    return row * ROW_BYTES + (IS_SWIZZLED ? index ^ row % 8 : index) * CHUNK_BYTES;
  }

  DEVICE char* chunk(unsigned row, unsigned index) const { return bytes + offset(row, index); }

  // The chunk some eights of rows and pairs of chunks past `origin`, the offset of a row's first or
  // second chunk. With constant steps, nearly all of this folds into an instruction's immediate.
  DEVICE char* past(unsigned origin, int rows, int chunks) const {
    const int swizzled = IS_SWIZZLED ? chunks % 8 : 0;
    const int added = rows * ROW_BYTES + (chunks - swizzled) * CHUNK_BYTES;
    return bytes + (origin ^ swizzled * CHUNK_BYTES) + added;
  }

  // N consecutive elements, from a multiple of N.
  template <int N>
  DEVICE Vector<T, N> read(unsigned row, unsigned column) const {
    const char* start = chunk(row, column / PER_CHUNK) + column % PER_CHUNK * sizeof(T);
    return *reinterpret_cast<const Vector<T, N>*>(start);
  }

  // Fills ROWS rows, of which `count` are real. `source(row)` is a real row's first element.
  template <int ROWS, class Source>
  DEVICE void fill(int count, bool is_aligned, Source source) const {
    if (DIM % PER_CHUNK == 0 && is_aligned) {
#pragma unroll
      for (int pass = 0; pass < ROWS; pass += ROWS_PER_PASS) {
        const int row = pass + threadIdx.x / THREADS_PER_ROW;
        if (ROWS % ROWS_PER_PASS != 0 && row >= ROWS) break;
        fill_aligned_row(row, source(min(row, count - 1)), row < count);
      }
    } else {
#pragma unroll 1
      for (int row = threadIdx.x / THREADS_PER_ROW; row < ROWS; row += ROWS_PER_PASS) {
        fill_row(row, source(min(row, count - 1)), row < count);
      }
    }
  }

 private:
  template <class Stored>
  DEVICE static T convert(Stored element) {
    if constexpr (IS_SAME<Stored, T>) {
      return element;
    } else {
      return T::round(element.widen());
    }
  }

  template <class Stored>
  DEVICE void fill_aligned_row(int row, const Stored* elements, bool is_real) const {
#pragma unroll
    for (int pass = 0; pass < CHUNKS; pass += THREADS_PER_ROW) {
      const int index = pass + threadIdx.x % THREADS_PER_ROW;
      if (CHUNKS % THREADS_PER_ROW != 0 && index >= CHUNKS) break;
      const bool is_inside = DIM == PADDED_DIM || index * PER_CHUNK < DIM;
      const Stored* from = elements + (is_inside ? index * PER_CHUNK : 0);
      if constexpr (IS_SAME<Stored, T>) {
        copy_async(chunk(row, index), from, is_real && is_inside);
      } else {
        // `from` is always readable, so the loads need no branch and can all be in flight.
        const auto stored = *reinterpret_cast<const Vector<Stored, PER_CHUNK>*>(from);
        Chunk converted;
#pragma unroll
        for (int i = 0; i < PER_CHUNK; ++i) converted.at[i] = convert(stored.at[i]);
        *reinterpret_cast<Chunk*>(chunk(row, index)) = is_real && is_inside ? converted : Chunk{};
      }
    }
  }

  template <class Stored>
  DEVICE void fill_row(int row, const Stored* elements, bool is_real) const {
#pragma unroll 1
    for (int column = threadIdx.x % THREADS_PER_ROW; column < PADDED_DIM;
         column += THREADS_PER_ROW) {
      T* to = reinterpret_cast<T*>(chunk(row, column / PER_CHUNK)) + column % PER_CHUNK;
      *to = is_real && column < DIM ? convert(elements[column]) : T{};
    }
  }
};

using QTile = Tile<Q, HEAD_DIM>;
using KTile = Tile<StagedK, HEAD_DIM>;
using VTile = Tile<StagedV, V_DIM>;

// Shared memory holds Q, two stages of K and V, and then whatever else the kernel needs.
constexpr int Q_BYTES = TILE_ROWS * QTile::ROW_BYTES;
constexpr int K_BYTES = TILE_KEYS * KTile::ROW_BYTES;
constexpr int STAGE_BYTES = K_BYTES + TILE_KEYS * VTile::ROW_BYTES;
constexpr int TILES_BYTES = Q_BYTES + 2 * STAGE_BYTES;

DEVICE long long key_offset(const Step& step, const Work& work, const Layout& layout, int kv_head,
                            unsigned key) {
  if constexpr (PAGE_SIZE == 0) {
    return layout.offset(work.key_row, work.key_base + key, kv_head);
  } else {
    const int page = step.pages[work.key_base + static_cast<int>(key / PAGE_SIZE)];
    return layout.offset(page, key % PAGE_SIZE, kv_head);
  }
}

// Calls `visit(q, k, v, first_key)` for each tile of the work's keys, while the next is copied.
// Tiles start at the work's first key, so keys that none of its rows sees cost nothing.
template <class Visit>
DEVICE void for_each_key_tile(const Step& step, const Work& work, int kv_head, Visit visit) {
  if (work.first_key >= work.end_key) return;
  const Params& params = step.params;
  const QTile q{shared_memory()};
  q.fill<TILE_ROWS>(work.rows, params.q.is_aligned, [&](int index) {
    const Row row(work, kv_head, index);
    return step.q + params.q.offset(work.q_row, row.token, row.head);
  });

  // The first round only copies, and the last only visits.
  int stage = 0;
#pragma unroll 1
  for (int next = work.first_key; next < work.end_key + TILE_KEYS; next += TILE_KEYS) {
    char* const filling = q.bytes + Q_BYTES + stage * STAGE_BYTES;
    stage ^= 1;
    char* const ready = q.bytes + Q_BYTES + stage * STAGE_BYTES;
    if (next > work.first_key) {
      // After this every thread's copies have landed, and none still reads the stage to be filled.
      wait_for_copies();
      __syncthreads();
    }
    if (const int count = work.end_key - next; count > 0) {
      KTile{filling}.fill<TILE_KEYS>(count, params.k.is_aligned, [&](int index) {
        return step.k + key_offset(step, work, params.k, kv_head, next + index);
      });
      VTile{filling + K_BYTES}.fill<TILE_KEYS>(count, params.v.is_aligned, [&](int index) {
        return step.v + key_offset(step, work, params.v, kv_head, next + index);
      });
    }
    if (next > work.first_key) visit(q, KTile{ready}, VTile{ready + K_BYTES}, next - TILE_KEYS);
  }
}
