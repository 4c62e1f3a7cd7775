// Runs each function of shaders/cuda/ptx.cuh once on a warp, and records every lane's results.

struct Given {
  unsigned short rows[32][8];
  unsigned a[2][32][4], b[2][32][2];  // As f16, and as bf16.
  float values[32][2];
  unsigned bytes[32][2];
};

struct Found {
  unsigned loaded[4], transposed[4];
  float products[2][4];
  unsigned packed[2];
  float widened, shuffled, power;
  // Eight bytes as e4m3, as e4m3 without the instruction for it, as e5m2, and as i8.
  unsigned codes[4][4];
  unsigned narrow_copies[4], from_run, votes;
};

extern "C" __global__ void probe(const Given* given, Found* lanes, const int absent_row) {
  const int lane = threadIdx.x;
  Found found = {};
  // Rows are stored in reverse, so that a lane's address is not simply its index.
  copy_async<16>(shared_memory() + 16 * (31 - lane), given->rows[lane], lane != absent_row);
  wait_for_copies();
  __syncthreads();
  load_matrices(found.loaded, shared_memory() + 16 * (31 - lane));
  load_matrices_transposed(found.transposed, shared_memory() + 16 * (31 - lane));

  for (int i = 0; i < 4; ++i) found.products[0][i] = found.products[1][i] = 4 * lane + i;
  mma_f16(found.products[0], given->a[0][lane], given->b[0][lane][0], given->b[0][lane][1]);
  mma_bf16(found.products[1], given->a[1][lane], given->b[1][lane][0], given->b[1][lane][1]);

  const float low = given->values[lane][0], high = given->values[lane][1];
  found.packed[0] = pack_f16(low, high);
  found.packed[1] = pack_bf16(low, high);
  found.widened = f16_to_f32(found.packed[0] & 0xffff);
  found.shuffled = shuffle_xor(low, 5);
  found.power = exp2_approx(high);

  for (int i = 0; i < 4; ++i) {
    const unsigned word = given->bytes[lane][i / 2];
    found.codes[0][i] = F8E4M3::pair(word, i % 2);
    found.codes[1][i] = F8E4M3::pair_by_shifts(word, i % 2);
    found.codes[2][i] = F8E5M2::pair(word, i % 2);
    found.codes[3][i] = I8::pair(word, i % 2);
  }

  __syncthreads();
  char* const own = shared_memory() + 16 * lane;
  copy_async<8>(own, given->bytes[lane], true);
  copy_async<4>(own + 8, &given->bytes[lane][1], true);
  copy_async<4>(own + 12, nullptr, false);
  wait_for_copies();
  for (int i = 0; i < 4; ++i) found.narrow_copies[i] = reinterpret_cast<unsigned*>(own)[i];
  found.from_run = shuffle(lane, 3, 8);
  found.votes = any_lane(lane == 7) + 2 * any_lane(lane == 32);
  lanes[lane] = found;
}
