// The score of a key, and the running maximum and final state of a row.

// Each row's highest rank so far, and whether its query has a NaN.
var<workgroup> tops: array<atomic<u32>, 4u * ROW_QUADS>;
var<workgroup> nan_queries: array<atomic<u32>, 4u * ROW_QUADS>;

// Thousands of small terms would vanish beside one large one by more than f32's tolerance, so a
// tile's are summed apart. That takes registers, which the coarser types need not spend.
const SUMS_BY_TILE = Q_TYPE.id == F32.id;

// A barrier must follow, before any query is loaded.
fn clear_rows(thread: u32) {
    for (var row = thread; row < 4u * ROW_QUADS; row += THREADS) {
        atomicStore(&tops[row], HIDDEN);
        atomicStore(&nan_queries[row], 0u);
    }
}

fn load_query(task: Task, row: u32, oct: u32) -> mat2x4f {
    let start = Start(row_address(Q, row_of(task, row)), false);
    let loaded = load_oct(Q, Q_TYPE, K_DIM, start, oct);
    if has_nan(Q_TYPE, loaded) {
        atomicStore(&nan_queries[row], 1u);
    }
    return oct_values(Q_TYPE, loaded);
}

// sum + a * b, as one chain of multiply-adds.
fn multiply_add(a: mat4x4f, b: vec4f, sum: vec4f) -> vec4f {
    return fma(a[3], b.wwww, fma(a[2], b.zzzz, fma(a[1], b.yyyy, fma(a[0], b.xxxx, sum))));
}

// softcap * tanh(scores / softcap). WGSL bounds only the absolute error of its own tanh, which a
// large cap would multiply.
fn capped(scores: vec4f) -> vec4f {
    let x = min(abs(scores) * params.inverse_softcap, vec4(20.0));
    let y = x * x;
    let tail = 2.0 / 15.0 + y * (-17.0 / 315.0 + y * (62.0 / 2835.0));
    let series = 1.0 + y * (-1.0 / 3.0 + y * tail);
    let decay = exp(-2.0 * x);
    let far = sign(scores) * params.softcap * ((1.0 - decay) / (1.0 + decay));
    return select(far, scores * series, x < vec4(0.25));
}

// The ranks of one key in four rows, given its dot products with their queries.
fn rank_key(rows: RowQuad, sight: Sight, dots: vec4f) -> vec4u {
    var poisoned = is_nan(bitcast<vec4u>(dots));
    var scores = dots * params.scale;
    if SOFTCAP {
        scores = capped(scores);
    }
    if ALIBI {
        let distance = abs(vec4i(rows.nearest_key) - i32(sight.key));
        scores = fma(-rows.slope, vec4f(distance), scores);
    }
    if BIAS {
        let bits = bias_of(rows, sight.key);
        poisoned |= !is_finite(bits);
        scores += bitcast<vec4f>(select(vec4(0u), bits, is_finite(bits)));
    }
    let ranks = select(rank_of(bitcast<vec4u>(scores)), vec4(POISONED), poisoned);
    return select(vec4(HIDDEN), ranks, sight.visible);
}

// Few keys beat the tops that are already `known`, so the atomics are seldom reached.
fn raise_tops(quad: u32, ranks: vec4u, known: vec4u) {
    for (var lane = 0u; lane < 4u; lane++) {
        if ranks[lane] > known[lane] {
            atomicMax(&tops[4u * quad + lane], ranks[lane]);
        }
    }
}

// A barrier must lie between this and `raise_tops`, in both directions.
fn read_tops(quad: u32) -> vec4u {
    let at = 4u * quad;
    return vec4(
        atomicLoad(&tops[at]), atomicLoad(&tops[at + 1u]),
        atomicLoad(&tops[at + 2u]), atomicLoad(&tops[at + 3u]),
    );
}

const NO_STATE = 0xffffffffu;

// Where a row's state goes. It has none if it is padding, or has no key in this split.
fn state_of(task: Task, row_in_tile: u32) -> u32 {
    let row = row_of(task, row_in_tile);
    let token = token_at(row.token);
    let split = split_of(task.item, task.item.key_start);
    var slot = split;
    if !LISTED {
        slot = slot_of(task.item, token, split);
    }
    let has_state = row_in_tile < task.item.rows && slot < token.slots;
    return select(NO_STATE, state_index(token.first_slot + slot, row.index.z), has_state);
}

// How many earlier splits hold any of the token's keys, or NO_STATE if `split` itself holds none.
fn slot_of(item: Item, token: Token, split: u32) -> u32 {
    var slot = 0u;
    var next_split = 0u;
    for (var index = 0u; index <= token.gaps; index++) {
        let keys = range_of(token, index);
        let first = max(split_of(item, keys.x), next_split);
        next_split = split_of(item, keys.y - 1u) + 1u;
        if split < next_split {
            return select(NO_STATE, slot + split - first, split >= first);
        }
        slot += next_split - first;
    }
    return NO_STATE;
}

// The last quad of a row's state.
fn state_summary(row: u32, sum: f32) -> vec4u {
    let top = atomicLoad(&tops[row]);
    let poisoned = top != HIDDEN && atomicLoad(&nan_queries[row]) != 0u;
    return vec4(bitcast<u32>(sum), select(top, POISONED, poisoned), 0u, 0u);
}
