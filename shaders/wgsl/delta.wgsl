// The gated delta rule, a token at a time, so its bits are the same however a prompt is cut.
//
// A state's columns are independent. A workgroup keeps a panel of them in registers through all of
// a sequence's tokens: a thread has four columns of every LANES-th quad of rows, which is at most
// 64 numbers. With S the decayed state, one pass over it gives both products:
//
//     u = beta (v - S^T k);    out = S^T q + (q . k) u;    S += k u^T
//
// So a token takes one barrier, at which the lanes of a column add up their parts. CHUNK tokens at
// a time are widened into workgroup memory. Q and K stay as given, and their norms go into factors.
//
// Every barrier is under conditions that the whole workgroup shares.

const Q = 0u;
const K = 1u;
const V = 2u;
const GATES = 3u;
const BETAS = 4u;

@group(0) @binding(7) var<storage, read_write> states: array<f32>;

// A panel's quads of columns, and a thread's quads of rows.
const PANEL_QUADS = THREADS / LANES;
const PANELS = (V_DIM + 4u * PANEL_QUADS - 1u) / (4u * PANEL_QUADS);
const OWN_QUADS = (K_DIM + 4u * LANES - 1u) / (4u * LANES);
const K_QUADS = OWN_QUADS * LANES;

// LANES threads stage a token. The chunk has 10 KiB, so that all fits WebGPU's default of 16.
const CHUNK = min(PANEL_QUADS, 640u / (select(2u, 3u, GATES_CHANNELS) * K_QUADS));

// What multiplies a token's products.
struct Factors {
    query: f32,
    key: f32,
    query_on_key: f32,
    decay: f32,
    beta: f32,
}

var<workgroup> queries: array<vec4f, CHUNK * K_QUADS>;
var<workgroup> keys: array<vec4f, CHUNK * K_QUADS>;
var<workgroup> decays: array<vec4f, select(1u, CHUNK * K_QUADS, GATES_CHANNELS)>;
var<workgroup> values: array<vec4f, CHUNK * PANEL_QUADS>;
var<workgroup> factors: array<Factors, CHUNK>;
// Each thread's part of the two products. Even and odd tokens have a half each, so that a thread
// can write the next while others still read the last.
var<workgroup> on_key: array<vec4f, 2u * THREADS>;
var<workgroup> on_query: array<vec4f, 2u * THREADS>;

// For each quad of rows, a vector a row.
var<private> state: array<mat4x4f, OWN_QUADS>;

// A thread's place in the step.
struct Task {
    item: Item,
    head: u32,
    // The panel's first quad of columns, and this thread's among the panel's.
    first_quad: u32,
    quad: u32,
    lane: u32,
}

fn first_column(task: Task) -> u32 {
    return 4u * (task.first_quad + task.quad);
}

// The words of this thread's columns in a row of a state. Past its edge, the last stand in.
fn state_words(task: Task, placement: vec4u, slot: u32, row: u32) -> vec4u {
    let steps = select(vec2(placement.w, 4u), vec2(4u, placement.w), IS_VALUE_MAJOR);
    let columns = min(first_column(task) + LANES_OF_QUAD, vec4(V_DIM - 1u));
    let start = address_of(placement, vec3(slot, task.head, 0u)) + min(row, K_DIM - 1u) * steps.x;
    return (start + columns * steps.y) / 4u;
}

fn load_row(task: Task, row: u32) -> vec4f {
    let at = state_words(task, params.start, task.item.slot, row);
    let found = vec4(states[at.x], states[at.y], states[at.z], states[at.w]);
    return select(vec4(0.0), found, row < K_DIM);
}

fn load_state(task: Task) {
    for (var i = 0u; i < OWN_QUADS; i++) {
        let row = 4u * (i * LANES + task.lane);
        state[i] = mat4x4(
            load_row(task, row), load_row(task, row + 1u),
            load_row(task, row + 2u), load_row(task, row + 3u),
        );
    }
}

fn save_row(task: Task, slot: u32, row: u32, four: vec4f) {
    let at = state_words(task, params.saved, slot, row);
    for (var i = 0u; i < 4u; i++) {
        if row < K_DIM && first_column(task) + select(i, 0u, V_DIM % 4u == 0u) < V_DIM {
            states[at[i]] = four[i];
        }
    }
}

fn save_state(task: Task, slot: u32) {
    for (var i = 0u; i < OWN_QUADS; i++) {
        let rows = state[i];
        for (var j = 0u; j < 4u; j++) {
            save_row(task, slot, 4u * (i * LANES + task.lane) + j, rows[j]);
        }
    }
}

// The f32 bits of a quad of a head of `dim` elements, with zeros past its end.
fn load_quad(input: u32, dtype: DType, index: vec3u, quad: u32, dim: u32) -> vec4u {
    let columns = 4u * quad + LANES_OF_QUAD;
    let head = address_of(params.inputs[input], index);
    let elements = load_elements(input, head + min(columns, vec4(dim - 1u)) * dtype.bytes);
    return select(vec4(0u), widen(dtype, elements), columns < vec4(dim));
}

// exp of gates that may be -inf. Near 0 a series is closer than WGSL's own, whose error would grow
// with every token that the state remembers.
fn decay_of(bits: vec4u) -> vec4f {
    let g = tamed(bits);
    let tail = 1.0 / 6.0 + g * (1.0 / 24.0 + g * (1.0 / 120.0));
    let decay = select(exp(g), 1.0 + g * (1.0 + g * (0.5 + g * tail)), abs(g) < vec4(0.125));
    return bitcast<vec4f>(select(bitcast<vec4u>(decay), bits, is_nan(bits)));
}

fn token_index(task: Task, token: u32, head: u32) -> vec3u {
    return vec3(task.item.row, task.item.first_token + token, head);
}

// Stages this lane's share of a token at `place` in the chunk. Gives its part of q.q, k.k and q.k.
fn stage_token(task: Task, token: u32, place: u32) -> vec4f {
    let index = token_index(task, token, task.head);
    let key_head = select(task.head / (V_HEADS / K_HEADS), task.head % K_HEADS, TILES_HEADS);
    var dots = vec4(0.0);
    for (var i = 0u; i < OWN_QUADS; i++) {
        let quad = i * LANES + task.lane;
        let q = bitcast<vec4f>(load_quad(Q, TYPE, vec3(index.xy, key_head), quad, K_DIM));
        let k = bitcast<vec4f>(load_quad(K, TYPE, vec3(index.xy, key_head), quad, K_DIM));
        queries[place * K_QUADS + quad] = q;
        keys[place * K_QUADS + quad] = k;
        dots += vec4(dot(q, q), dot(k, k), dot(q, k), 0.0);
        if GATES_CHANNELS {
            decays[place * K_QUADS + quad] = decay_of(load_quad(GATES, F32, index, quad, K_DIM));
        }
    }
    if task.lane < PANEL_QUADS {
        let bits = load_quad(V, TYPE, index, task.first_quad + task.lane, V_DIM);
        values[place * PANEL_QUADS + task.lane] = bitcast<vec4f>(bits);
    }
    return dots;
}

fn factors_of(task: Task, token: u32, dots: vec4f) -> Factors {
    let index = token_index(task, token, task.head);
    let norms = select(vec2(1.0), inverseSqrt(dots.xy + NORM_EPSILON), NORMALIZES);
    var found = Factors(params.scale * norms.x, norms.y, dots.z, 1.0, 1.0);
    if GATES_HEADS {
        found.decay = decay_of(load_quad(GATES, F32, index, 0u, 1u)).x;
    }
    if CORRECTS {
        found.beta = bitcast<f32>(load_quad(BETAS, F32, index, 0u, 1u).x);
    }
    return found;
}

// Where a lane's part lies, in the half of the token at `place`.
fn part_at(task: Task, place: u32, lane: u32) -> u32 {
    return place % 2u * THREADS + lane * PANEL_QUADS + task.quad;
}

// The lanes that share a quad of columns here share the token at that place.
fn stage_chunk(task: Task, start: u32, count: u32) {
    let place = task.quad;
    if place < count {
        on_key[part_at(task, 0u, task.lane)] = stage_token(task, start + place, place);
    }
    workgroupBarrier(); // The tokens and the parts of their dot products are whole.
    if place < count && task.lane == 0u {
        var dots = vec4(0.0);
        for (var lane = 0u; lane < LANES; lane++) {
            dots += on_key[part_at(task, 0u, lane)];
        }
        factors[place] = factors_of(task, start + place, dots);
    }
    workgroupBarrier(); // The factors are whole, and the parts have been read.
}

fn multiply_add(a: mat4x4f, b: vec4f, sum: vec4f) -> vec4f {
    return fma(a[3], b.wwww, fma(a[2], b.zzzz, fma(a[1], b.yyyy, fma(a[0], b.xxxx, sum))));
}

fn decay_and_multiply(task: Task, place: u32) {
    var decay = vec4(factors[place].decay);
    var by_key = vec4(0.0);
    var by_query = vec4(0.0);
    for (var i = 0u; i < OWN_QUADS; i++) {
        let at = place * K_QUADS + i * LANES + task.lane;
        if GATES_CHANNELS {
            decay = decays[at];
        }
        let old = state[i];
        state[i] = mat4x4(old[0] * decay.x, old[1] * decay.y, old[2] * decay.z, old[3] * decay.w);
        by_query = multiply_add(state[i], queries[at], by_query);
        if CORRECTS {
            by_key = multiply_add(state[i], keys[at], by_key);
        }
    }
    on_key[part_at(task, place, task.lane)] = by_key;
    on_query[part_at(task, place, task.lane)] = by_query;
}

// Adds the token to the state. Gives u, times the factor that normalizes the key.
fn update(task: Task, place: u32) -> vec4f {
    var u = values[place * PANEL_QUADS + task.quad];
    if CORRECTS {
        var predicted = vec4(0.0);
        for (var lane = 0u; lane < LANES; lane++) {
            predicted += on_key[part_at(task, place, lane)];
        }
        u = factors[place].beta * fma(vec4(-factors[place].key), predicted, u);
    }
    u *= factors[place].key;
    for (var i = 0u; i < OWN_QUADS; i++) {
        let key = keys[place * K_QUADS + i * LANES + task.lane];
        let old = state[i];
        state[i] = mat4x4(
            fma(key.xxxx, u, old[0]), fma(key.yyyy, u, old[1]),
            fma(key.zzzz, u, old[2]), fma(key.wwww, u, old[3]),
        );
    }
    return u;
}

fn store_token(task: Task, token: u32, place: u32, u: vec4f) {
    var sum = factors[place].query_on_key * u;
    for (var lane = 0u; lane < LANES; lane++) {
        sum += on_query[part_at(task, place, lane)];
    }
    let column = first_column(task);
    let head = address_of(params.output, token_index(task, token, task.head));
    let addresses = head + (column + LANES_OF_QUAD) * TYPE.bytes;
    store_outputs(addresses, min(V_DIM - column, 4u), factors[place].query * sum);
}

fn run_chunk(task: Task, start: u32, count: u32) {
    stage_chunk(task, start, count);
    for (var place = 0u; place < count; place++) {
        decay_and_multiply(task, place);
        workgroupBarrier(); // This token's parts are whole, and the last one's have been read.
        let u = update(task, place);
        if task.lane == 0u && first_column(task) < V_DIM {
            store_token(task, start + place, place, u);
        }
    }
    workgroupBarrier(); // The chunk has been read.
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = unfold(group);
    if index >= params.groups {
        return;
    }
    let item = item_at(index / (V_HEADS * PANELS));
    let head = index / PANELS % V_HEADS;
    let task = Task(item, head, index % PANELS * PANEL_QUADS, thread / LANES, thread % LANES);
    if item.slot != NO_SLOT {
        load_state(task);
    }
    var saved = 0u;
    var done = 0u;
    while done < item.tokens || saved < item.saves {
        let save = save_of(item, saved);
        let end = min(min(done + CHUNK, item.tokens), save.after);
        run_chunk(task, done, end - done);
        done = end;
        if save.after == done {
            save_state(task, save.slot);
            saved++;
        }
    }
}
