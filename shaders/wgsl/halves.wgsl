// Makes tiles of f16 out of Q, K and V, for the cooperative matrices of `matrix.wgsl`.
//
// A type that f16 does not hold is scaled: each query, key and value by a power of two of its own,
// which puts its largest element just under 2^15. A bf16 is then exact down to 2^-31 of that one.
// V can bear to be rounded to f16's 11 bits, as its weights are. K cannot, since that would move
// sharp scores beyond the tolerance, so a longer one is multiplied in two parts.

const SCALES_Q = Q_TYPE.id != F16.id;
const SPLITS_K = K_FORMAT != ELEMENTS || K_TYPE.id == F32.id;
const SCALES_K = SPLITS_K || K_TYPE.id == BF16.id;
const SCALES_V = V_FORMAT != ELEMENTS || V_TYPE.id == F32.id || V_TYPE.id == BF16.id;

// A thread stages neighbouring octs of one key, so it finds just one address for a tile.
const SHARERS = THREADS / KEYS;
const K_SHARE = (K_STEPS * SIDE / 8u + SHARERS - 1u) / SHARERS;
const V_SHARE = (V_STEPS * SIDE / 8u + SHARERS - 1u) / SHARERS;
alias Share = array<mat2x4f, max(K_SHARE, V_SHARE)>;

// The bits of the largest magnitude in each query, and in each thread's share.
var<workgroup> query_sizes: array<atomic<u32>, select(1u, ROWS, SCALES_Q)>;
var<workgroup> share_sizes: array<u32, select(1u, THREADS, SCALES_K || SCALES_V)>;
// The exponent of each key of the tile, and then of each value.
var<workgroup> exponents: array<i32, select(1u, 2u * KEYS, SCALES_K || SCALES_V)>;

fn size_of(oct: mat2x4f) -> u32 {
    let four = max(bitcast<vec4u>(oct[0]) & vec4(~SIGN), bitcast<vec4u>(oct[1]) & vec4(~SIGN));
    return max(max(four.x, four.y), max(four.z, four.w));
}

// What has this size is held in units of 2 to this power. That and its inverse are normal.
fn exponent_for(size: u32) -> i32 {
    return clamp(i32(size >> 23u), 15, 254) - 127 - 14;
}

fn unit_of(exponent: i32) -> f32 {
    return power_of_two(u32(127 + exponent));
}

fn query_exponent(row: u32) -> i32 {
    if SCALES_Q {
        return exponent_for(atomicLoad(&query_sizes[row]));
    }
    return 0;
}

fn key_exponent(tensor: u32, key: u32) -> i32 {
    if select(SCALES_K, SCALES_V, tensor == V) {
        return exponents[select(0u, KEYS, tensor == V) + key];
    }
    return 0;
}

// Gives the units of this thread's four rows. A barrier must follow, before the queries are read.
fn stage_queries(task: Task, thread: u32) -> vec4f {
    if SCALES_Q {
        for (var row = thread; row < ROWS; row += THREADS) {
            atomicStore(&query_sizes[row], 0u);
        }
        workgroupBarrier(); // The sizes are clear.
        for (var i = thread; i < ROWS * K_OCTS; i += THREADS) {
            atomicMax(&query_sizes[i % ROWS], size_of(load_query(task, i % ROWS, i / ROWS)));
        }
        workgroupBarrier(); // They are whole.
    }
    for (var i = thread; i < ROWS * K_STEPS * SIDE / 8u; i += THREADS) {
        var loaded: mat2x4f;
        if i / ROWS < K_OCTS {
            loaded = load_query(task, i % ROWS, i / ROWS) * unit_of(-query_exponent(i % ROWS));
        }
        for (var j = 0u; j < 4u; j++) {
            let at = i % SIDE * K_PITCH + i / ROWS * 8u + j;
            queries[i % ROWS / SIDE][at] = f16(loaded[0][j]);
            queries[i % ROWS / SIDE][at + 4u] = f16(loaded[1][j]);
        }
    }
    let row = thread / LANES * 4u;
    return vec4(
        unit_of(query_exponent(row)), unit_of(query_exponent(row + 1u)),
        unit_of(query_exponent(row + 2u)), unit_of(query_exponent(row + 3u)),
    );
}

fn share_len(tensor: u32) -> u32 {
    return select(K_SHARE, V_SHARE, tensor == V);
}

fn load_share(task: Task, tensor: u32, thread: u32, first_key: u32, aligned: bool) -> Share {
    let octs = select(K_OCTS, V_OCTS, tensor == V);
    let head = head_at(task, tensor, first_key + thread % KEYS);
    var share: Share;
    for (var i = 0u; i < share_len(tensor); i++) {
        let oct = thread / KEYS * share_len(tensor) + i;
        let exists = head.is_seen && (octs == share_len(tensor) * SHARERS || oct < octs);
        share[i] = load_as(tensor, KeyHead(head.addresses, exists), min(oct, octs - 1u), aligned);
    }
    if tensor == V && is_second_pass {
        for (var i = 0u; i < V_SHARE; i++) {
            share[i] = for_this_pass(share[i]);
        }
    }
    return share;
}

fn put_share(tensor: u32, thread: u32, given: Share) {
    var share = given;
    let padded = select(K_STEPS, V_STEPS, tensor == V) * SIDE / 8u;
    let pitch = select(1u, KEY_PITCH, tensor == V);
    for (var i = 0u; i < share_len(tensor); i++) {
        let oct = thread / KEYS * share_len(tensor) + i;
        let at = thread % KEYS * select(K_PITCH, 1u, tensor == V) + 8u * oct * pitch;
        if padded == share_len(tensor) * SHARERS || oct < padded {
            for (var j = 0u; j < 4u; j++) {
                kv_tile[at + j * pitch] = f16(share[i][0][j]);
                kv_tile[at + (j + 4u) * pitch] = f16(share[i][1][j]);
            }
        }
    }
}

// All threads call this together. A barrier must follow, before the exponents are read.
fn scaled(tensor: u32, thread: u32, given: Share) -> Share {
    var share = given;
    var size = 0u;
    for (var i = 0u; i < share_len(tensor); i++) {
        size = max(size, size_of(share[i]));
    }
    share_sizes[thread] = size;
    workgroupBarrier(); // Every share has its size.
    for (var i = 0u; i < SHARERS; i++) {
        size = max(size, share_sizes[i * KEYS + thread % KEYS]);
    }
    if thread < KEYS {
        exponents[select(0u, KEYS, tensor == V) + thread] = exponent_for(size);
    }
    for (var i = 0u; i < share_len(tensor); i++) {
        share[i] *= unit_of(-exponent_for(size));
    }
    return share;
}

// The first 11 bits of each, or else the rest.
fn part_of(four: vec4f, is_rest: bool) -> vec4f {
    let bits = bitcast<vec4u>(four);
    let first = bitcast<vec4f>(bits & vec4(0xffffe000u));
    return select(first, select(vec4(0.0), four - first, is_finite(bits)), is_rest);
}

fn part_of_keys(given: Share, is_rest: bool) -> Share {
    var share = given;
    for (var i = 0u; i < K_SHARE; i++) {
        share[i] = mat2x4(part_of(share[i][0], is_rest), part_of(share[i][1], is_rest));
    }
    return share;
}

// Fills the tile with K, or its first part, or with V. It gives the rest of this thread's share of
// K. All threads call this together.
fn stage(task: Task, tensor: u32, thread: u32, first_key: u32) -> Share {
    var share: Share;
    if !select(SCALES_K, SCALES_V, tensor == V) {
        // Where a store shares a branch with its load, compilers see that an f16 stays as it is.
        if is_aligned(tensor) {
            put_share(tensor, thread, load_share(task, tensor, thread, first_key, true));
        } else {
            put_share(tensor, thread, load_share(task, tensor, thread, first_key, false));
        }
        return share;
    }
    if is_aligned(tensor) {
        share = load_share(task, tensor, thread, first_key, true);
    } else {
        share = load_share(task, tensor, thread, first_key, false);
    }
    share = scaled(tensor, thread, share);
    if tensor == K && SPLITS_K {
        put_share(K, thread, part_of_keys(share, false));
        return part_of_keys(share, true);
    }
    put_share(tensor, thread, share);
    return Share();
}
