// The formats of K and V. `load.wgsl` reads them, and `quantize.wgsl` writes those with scales.

const ELEMENTS = 0u;
const SCALED = 1u;
const Q8_0 = 2u;
const Q4_0 = 3u;

const BLOCK_LEN = 32u;
const Q8_0_BYTES = 2u + BLOCK_LEN;
const Q4_0_BYTES = 2u + BLOCK_LEN / 2u;

// How a head of `dim` values is stored. Each of its `groups`, or blocks, has one scale.
struct Stored {
    dtype: DType,
    format: u32,
    dim: u32,
    groups: u32,
}

const K_STORED = Stored(K_TYPE, K_FORMAT, K_DIM, K_GROUPS);
const V_STORED = Stored(V_TYPE, V_FORMAT, V_DIM, V_GROUPS);
