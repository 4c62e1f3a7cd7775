// What the prefill and decode kernels share: their arguments, their rows and the score of a key.
//
// A workgroup takes one item of the work list and one KV head, and leaves a state for each row.

struct Params {
    q: vec4u,
    k: vec4u,
    v: vec4u,
    mask: vec4u,
    bias: vec4u,
    // Words from the page tables to the launch's first item.
    items_at: u32,
    groups: u32,
    first_kv_head: u32,
    kv_heads: u32,
    // Not zero if pages were copied to a stage, where they lie in order.
    k_is_staged: u32,
    v_is_staged: u32,
    slopes_at: u32,
    scale: f32,
    softcap: f32,
    inverse_softcap: f32,
}

@group(0) @binding(4) var<storage, read> mask: array<u32>;
@group(0) @binding(5) var<storage, read> bias: array<u32>;
@group(0) @binding(6) var<storage, read> slopes: array<f32>;
@group(0) @binding(7) var<storage, read_write> states: array<vec4u>;

// Page tables and items follow the room for as many tokens as one launch takes.
const TABLES_AT = TOKEN_CAPACITY * TOKEN_WORDS;

const K_OCTS = (K_DIM + 7u) / 8u;
const K_QUADS = 2u * K_OCTS;
const ROW_QUADS = (ROWS + 3u) / 4u;

// Each row's highest rank so far, and whether its query has a NaN.
var<workgroup> tops: array<atomic<u32>, 4u * ROW_QUADS>;
var<workgroup> nan_queries: array<atomic<u32>, 4u * ROW_QUADS>;

struct Task {
    item: Item,
    kv_head: u32,
}

fn task_of(group: u32) -> Task {
    let item = item_at(TABLES_AT + params.items_at + group / params.kv_heads * ITEM_WORDS);
    return Task(item, params.first_kv_head + group % params.kv_heads);
}

// A barrier must follow, before any query is loaded.
fn clear_rows(thread: u32) {
    if thread < 4u * ROW_QUADS {
        atomicStore(&tops[thread], HIDDEN);
        atomicStore(&nan_queries[thread], 0u);
    }
}

struct Row {
    token: u32,
    // Its row, token and head in Q, the mask and the bias.
    index: vec3u,
}

// Rows past the item's last repeat it, so that every address is valid. They are never stored.
fn row_of(task: Task, row: u32) -> Row {
    let item = task.item;
    let member = item.first_member + min(row, item.rows - 1u);
    let head = task.kv_head * GROUP + member % GROUP;
    let token = member / GROUP;
    return Row(item.first_token + token, vec3(item.query_row, item.query_index + token, head));
}

fn load_query(task: Task, row: u32, oct: u32) -> mat2x4f {
    let loaded = load_oct(Q, Q_TYPE, K_DIM, address_of(params.q, row_of(task, row).index), oct);
    if has_nan(Q_TYPE, loaded) {
        atomicStore(&nan_queries[row], 1u);
    }
    return oct_values(Q_TYPE, loaded);
}

// Keys past the item's last repeat it, so memory that no query sees is never read.
fn key_address(task: Task, placement: vec4u, is_staged: u32, wanted: u32) -> u32 {
    let item = task.item;
    let key = min(wanted, item.key_end - 1u);
    if !PAGED {
        return address_of(placement, vec3(item.key_row, item.key_index + key, task.kv_head));
    }
    let column = key / PAGE_SIZE;
    let page = select(work[TABLES_AT + item.key_index + column], column, is_staged != 0u);
    return address_of(placement, vec3(page, key % PAGE_SIZE, task.kv_head));
}

fn k_address(task: Task, key: u32) -> u32 {
    return key_address(task, params.k, params.k_is_staged, key);
}

fn load_key(address: u32, oct: u32) -> mat2x4f {
    return oct_values(K_TYPE, load_oct(K, K_TYPE, K_DIM, address, oct));
}

fn load_value(task: Task, key: u32, oct: u32) -> mat2x4f {
    let address = key_address(task, params.v, params.v_is_staged, key);
    return oct_values(V_TYPE, load_oct(V, V_TYPE, V_DIM, address, oct));
}

// sum + a * b, as one chain of multiply-adds.
fn multiply_add(a: mat4x4f, b: vec4f, sum: vec4f) -> vec4f {
    return fma(a[3], b.wwww, fma(a[2], b.zzzz, fma(a[1], b.yyyy, fma(a[0], b.xxxx, sum))));
}

// What scoring needs to know of four consecutive rows, one to a lane.
struct RowQuad {
    key_start: vec4u,
    key_end: vec4u,
    nearest_key: vec4u,
    slope: vec4f,
    mask_address: vec4u,
    bias_address: vec4u,
}

fn row_quad_of(task: Task, quad: u32) -> RowQuad {
    var rows: RowQuad;
    for (var lane = 0u; lane < 4u; lane++) {
        let row = row_of(task, 4u * quad + lane);
        let token = token_at(row.token);
        rows.key_start[lane] = token.key_start;
        rows.key_end[lane] = min(token.key_end, task.item.key_end);
        rows.nearest_key[lane] = token.nearest_key;
        rows.mask_address[lane] = address_of(params.mask, row.index);
        rows.bias_address[lane] = address_of(params.bias, row.index);
        if ALIBI {
            rows.slope[lane] = slopes[params.slopes_at / 4u + row.index.z];
        }
    }
    return rows;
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
fn rank_key(task: Task, rows: RowQuad, key: u32, dots: vec4f) -> vec4u {
    var visible = (vec4(key) >= rows.key_start) & (vec4(key) < rows.key_end);
    var poisoned = is_nan(bitcast<vec4u>(dots));
    var scores = dots * params.scale;
    if SOFTCAP {
        scores = capped(scores);
    }
    if ALIBI {
        let distance = abs(vec4i(rows.nearest_key) - i32(key));
        scores = fma(-rows.slope, vec4f(distance), scores);
    }
    let column = min(key, task.item.key_end - 1u);
    if MASK {
        let addresses = rows.mask_address + column;
        let at = addresses / 4u;
        let bytes = from_words(vec4(mask[at.x], mask[at.y], mask[at.z], mask[at.w]), addresses);
        visible &= (bytes & vec4(0xffu)) != vec4(0u);
    }
    if BIAS {
        let at = rows.bias_address / 4u + column;
        let bits = vec4(bias[at.x], bias[at.y], bias[at.z], bias[at.w]);
        visible &= bits != vec4(NEGATIVE_INFINITY);
        poisoned |= !is_finite(bits);
        scores += bitcast<vec4f>(select(vec4(0u), bits, is_finite(bits)));
    }
    let ranks = select(rank_of(bitcast<vec4u>(scores)), vec4(POISONED), poisoned);
    return select(vec4(HIDDEN), ranks, visible);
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

// Where a row's state goes. It has none if it is padding, or sees no key of this split.
fn state_of(task: Task, row_in_tile: u32) -> u32 {
    let item = task.item;
    let row = row_of(task, row_in_tile);
    let token = token_at(row.token);
    let first_key = max(token.key_start, item.key_start);
    if row_in_tile >= item.rows || first_key >= min(token.key_end, item.key_end) {
        return NO_STATE;
    }
    let earlier_splits = (first_key - token.key_start + item.split_keys - 1u) / item.split_keys;
    return state_index(token.first_slot + earlier_splits, row.index.z);
}

// The last quad of a row's state.
fn state_summary(row: u32, sum: f32) -> vec4u {
    let top = atomicLoad(&tops[row]);
    let poisoned = top != HIDDEN && atomicLoad(&nan_queries[row]) != 0u;
    return vec4(bitcast<u32>(sum), select(top, POISONED, poisoned), 0u, 0u);
}
