// Runs each function of shaders/cuda/ptx.cuh once on a warp, and records every lane's results.

struct Given {
  unsigned short rows[32][8];
  unsigned a[2][32][4], b[2][32][2];  // As f16, and as bf16.
  float values[32][2];
};

struct Found {
  unsigned loaded[4], transposed[4];
  float products[2][4];
  unsigned packed[2];
  float widened, shuffled, power;
};

extern "C" __global__ void probe(const Given* given, Found* lanes, const int absent_row) {
  const int lane = threadIdx.x;
  Found found = {};
  // Rows are stored in reverse, so that a lane's address is not simply its index.
  copy_async(shared_memory() + 16 * (31 - lane), given->rows[lane], lane != absent_row);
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
  lanes[lane] = found;
}
