// Attention for one token's group of heads over one split of the keys, KEYS at a time.
//
// Decode is bound by memory, so K and V go straight from vector loads to registers, once for the
// whole group, and only the queries and the weights are in workgroup memory. Four neighbouring
// threads read four keys side by side, 32 elements at a time, and each then ranks one of them.
// For V, the threads form SLICES that each read whole rows, and are added up at the end.
//
// Every barrier is under conditions that depend on the item alone, which the workgroup shares.

const THREADS = KEYS;
const SLICES = THREADS / V_OCTS;

var<workgroup> queries: array<vec4f, ROWS * K_QUADS>;
// For each key, the weights of all the rows.
var<workgroup> weights: array<vec4f, KEYS * ROW_QUADS>;
// One row's state from each slice, or else a quad from each thread.
var<workgroup> exchange: array<vec4f, max(SLICES * STATE_QUADS, THREADS)>;

// This thread's oct of each row's weighted values, and each row's sum, over its slice of the keys.
var<private> values: array<mat2x4f, ROWS>;
var<private> sums: array<vec4f, ROW_QUADS>;

// The sum over four neighbouring threads, in the order in which two shuffles take it.
fn sum_through_memory(thread: u32, part: vec4f) -> vec4f {
    exchange[thread] = part;
    workgroupBarrier(); // Every part is there.
    let at = thread & ~3u;
    let sum = (exchange[at] + exchange[at + 1u]) + (exchange[at + 2u] + exchange[at + 3u]);
    workgroupBarrier(); // Every part has been read.
    return sum;
}

fn stage_queries(task: Task, thread: u32) {
    for (var i = thread; i < ROWS * K_OCTS; i += THREADS) {
        let loaded = load_query(task, i / K_OCTS, i % K_OCTS);
        queries[2u * i] = loaded[0];
        queries[2u * i + 1u] = loaded[1];
    }
}

// Every row's dot product with key `first_key + thread`.
fn dot_keys(task: Task, invocation: Invocation, first_key: u32) -> array<vec4f, ROW_QUADS> {
    let thread = thread_of(invocation);
    let key = first_key + (thread & ~3u);
    let addresses = vec4(
        k_address(task, key), k_address(task, key + 1u),
        k_address(task, key + 2u), k_address(task, key + 3u),
    );
    var parts: array<vec4f, ROWS>;
    for (var oct = thread % 4u; oct < K_OCTS; oct += 4u) {
        let a = load_key(addresses.x, oct);
        let b = load_key(addresses.y, oct);
        let c = load_key(addresses.z, oct);
        let d = load_key(addresses.w, oct);
        let low = transpose(mat4x4(a[0], b[0], c[0], d[0]));
        let high = transpose(mat4x4(a[1], b[1], c[1], d[1]));
        for (var row = 0u; row < ROWS; row++) {
            let at = row * K_QUADS + 2u * oct;
            parts[row] = multiply_add(low, queries[at], parts[row]);
            parts[row] = multiply_add(high, queries[at + 1u], parts[row]);
        }
    }
    var dots: array<vec4f, ROW_QUADS>;
    for (var row = 0u; row < ROWS; row++) {
        dots[row / 4u][row % 4u] = sum_over_neighbours(invocation, parts[row])[thread % 4u];
    }
    return dots;
}

fn add_values(task: Task, thread: u32, first_key: u32) {
    let keys = select(0u, min(KEYS, task.item.key_end - first_key), thread < SLICES * V_OCTS);
    for (var key = thread / V_OCTS; key < keys; key += SLICES) {
        let value = load_value(task, first_key + key, thread % V_OCTS);
        var weight: array<vec4f, ROW_QUADS>;
        for (var quad = 0u; quad < ROW_QUADS; quad++) {
            weight[quad] = weights[key * ROW_QUADS + quad];
            sums[quad] += weight[quad];
        }
        for (var row = 0u; row < ROWS; row++) {
            let factor = vec4(weight[row / 4u][row % 4u]);
            values[row][0] = fma(factor, value[0], values[row][0]);
            values[row][1] = fma(factor, value[1], values[row][1]);
        }
    }
}

// Adds up the slices of one row, and stores its state.
fn store_state(task: Task, thread: u32, row: u32, value: mat2x4f, sum: f32) {
    if thread < SLICES * V_OCTS {
        let slice = thread / V_OCTS * STATE_QUADS;
        exchange[slice + thread % V_OCTS * 2u] = value[0];
        exchange[slice + thread % V_OCTS * 2u + 1u] = value[1];
        if thread % V_OCTS == 0u {
            exchange[slice + V_QUADS] = vec4(sum);
        }
    }
    workgroupBarrier(); // Every slice is there.

    // The item is one token's, so each of its rows has a state.
    let state = state_of(task, row);
    for (var quad = thread; quad < STATE_QUADS; quad += THREADS) {
        var total = vec4(0.0);
        for (var slice = 0u; slice < SLICES; slice++) {
            total += exchange[slice * STATE_QUADS + quad];
        }
        let summary = state_summary(row, total.x);
        states[state + quad] = select(bitcast<vec4u>(total), summary, quad == V_QUADS);
    }
    workgroupBarrier(); // Every slice has been read.
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, invocation: Invocation) {
    if unfold(group) >= params.groups {
        return;
    }
    let task = task_of(unfold(group));
    let thread = thread_of(invocation);
    clear_rows(thread);
    workgroupBarrier(); // The rows are clear.
    stage_queries(task, thread);
    var rows: array<RowQuad, ROW_QUADS>;
    for (var quad = 0u; quad < ROW_QUADS; quad++) {
        rows[quad] = row_quad_of(task, quad);
    }
    workgroupBarrier(); // The queries are whole.

    var top: array<vec4u, ROW_QUADS>;
    for (var first_key = task.item.key_start; first_key < task.item.key_end; first_key += KEYS) {
        var dots = dot_keys(task, invocation, first_key);
        var ranks: array<vec4u, ROW_QUADS>;
        for (var quad = 0u; quad < ROW_QUADS; quad++) {
            ranks[quad] = rank_key(task, rows[quad], first_key + thread, dots[quad]);
            raise_tops(quad, contenders(ranks[quad]), top[quad]);
        }
        workgroupBarrier(); // The tops include these keys, and the last weights have been read.

        var decay: array<vec4f, ROW_QUADS>;
        for (var quad = 0u; quad < ROW_QUADS; quad++) {
            let new_top = read_tops(quad);
            weights[thread * ROW_QUADS + quad] = weight_of(ranks[quad], new_top);
            decay[quad] = weight_of(top[quad], new_top);
            top[quad] = new_top;
            sums[quad] *= decay[quad];
        }
        for (var row = 0u; row < ROWS; row++) {
            values[row] *= decay[row / 4u][row % 4u];
        }
        workgroupBarrier(); // The weights are whole, and the tops have been read.
        add_values(task, thread, first_key);
    }
    for (var row = 0u; row < ROWS; row++) {
        store_state(task, thread, row, values[row], sums[row / 4u][row % 4u]);
    }
}
