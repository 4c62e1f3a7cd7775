// Attention for one token's group of heads over one split of the keys, KEYS at a time. Tokens that
// share a prefix fill the rest of the ROWS, so the same instructions serve them as a token alone.
//
// Decode is bound by memory, so K and V go straight from vector loads to registers, once for the
// whole group, and only the queries and the weights are in workgroup memory. Four neighbouring
// threads read four keys side by side, 32 elements at a time, and each then ranks one of them.
// For V, the threads form SLICES that each read whole rows, and are added up at the end.
//
// Every barrier is under conditions that the whole workgroup shares. The entry point is in
// `subgroups.wgsl` or `baseline.wgsl`.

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

// Loops count to ROWS and ask this, so that they unroll and their arrays stay in registers.
fn has_row(task: Task, row: u32) -> bool {
    return row < GROUP || row < task.item.rows;
}

fn stage_queries(task: Task, thread: u32) {
    for (var i = thread; i < task.item.rows * K_OCTS; i += THREADS) {
        let loaded = load_query(task, i / K_OCTS, i % K_OCTS);
        queries[2u * i] = loaded[0];
        queries[2u * i + 1u] = loaded[1];
    }
}

alias FourHeads = array<KeyHead, 4>;
alias FourOcts = array<mat2x4f, 4>;

fn four_heads(task: Task, tensor: u32, places: vec4u) -> FourHeads {
    return array(
        head_at(task, tensor, places.x), head_at(task, tensor, places.y),
        head_at(task, tensor, places.z), head_at(task, tensor, places.w),
    );
}

fn load_four_as(tensor: u32, heads: FourHeads, oct: u32, aligned: bool) -> FourOcts {
    return array(
        load_as(tensor, heads[0], oct, aligned), load_as(tensor, heads[1], oct, aligned),
        load_as(tensor, heads[2], oct, aligned), load_as(tensor, heads[3], oct, aligned),
    );
}

// The same oct of four keys, whose loads are in flight together.
fn load_four(tensor: u32, heads: FourHeads, oct: u32) -> FourOcts {
    if is_aligned(tensor) {
        return load_four_as(tensor, heads, oct, true);
    }
    return load_four_as(tensor, heads, oct, false);
}

// Every row's dot product with key `first_key + thread`.
fn dot_keys(task: Task, thread: u32, shuffles: bool, first_key: u32) -> array<vec4f, ROW_QUADS> {
    let heads = four_heads(task, K, first_key + (thread & ~3u) + LANES_OF_QUAD);
    var parts: array<vec4f, ROWS>;
    for (var oct = thread % 4u; oct < K_OCTS; oct += 4u) {
        let keys = load_four(K, heads, oct);
        let low = transpose(mat4x4(keys[0][0], keys[1][0], keys[2][0], keys[3][0]));
        let high = transpose(mat4x4(keys[0][1], keys[1][1], keys[2][1], keys[3][1]));
        for (var row = 0u; row < ROWS; row++) {
            if has_row(task, row) {
                let at = row * K_QUADS + 2u * oct;
                parts[row] = multiply_add(low, queries[at], parts[row]);
                parts[row] = multiply_add(high, queries[at + 1u], parts[row]);
            }
        }
    }
    var dots: array<vec4f, ROW_QUADS>;
    for (var row = 0u; row < ROWS; row++) {
        if has_row(task, row) {
            let sum = sum_over_neighbours(thread, shuffles, parts[row])[thread % 4u];
            // Some HLSL compilers cannot store to a lane that is chosen at run time.
            dots[row / 4u] = select(dots[row / 4u], vec4(sum), LANES_OF_QUAD == vec4(row % 4u));
        }
    }
    return dots;
}

fn add_weighted(task: Task, weights_of_key: array<vec4f, ROW_QUADS>, value: mat2x4f) {
    var weight = weights_of_key;
    for (var row = 0u; row < ROWS; row++) {
        if has_row(task, row) {
            let factor = vec4(weight[row / 4u][row % 4u]);
            values[row][0] = fma(factor, value[0], values[row][0]);
            values[row][1] = fma(factor, value[1], values[row][1]);
        }
    }
}

fn add_values(task: Task, thread: u32, first_key: u32) {
    var earlier = values;
    if SUMS_BY_TILE {
        values = array<mat2x4f, ROWS>();
    }
    var tile_sums: array<vec4f, ROW_QUADS>;
    let keys = select(0u, min(KEYS, task.item.key_end - first_key), thread < SLICES * V_OCTS);
    for (var first = thread / V_OCTS; first < keys; first += 4u * SLICES) {
        let four = first + SLICES * LANES_OF_QUAD;
        let heads = four_heads(task, V, first_key + select(vec4(first), four, four < vec4(keys)));
        var loaded = load_four(V, heads, thread % V_OCTS);
        for (var i = 0u; i < 4u; i++) {
            let value = for_this_pass(loaded[i]);
            var weight: array<vec4f, ROW_QUADS>;
            for (var quad = 0u; quad < ROW_QUADS; quad++) {
                let at = min(four[i], KEYS - 1u) * ROW_QUADS + quad;
                weight[quad] = select(vec4(0.0), weights[at], four[i] < keys);
                tile_sums[quad] += weight[quad];
            }
            add_weighted(task, weight, value);
        }
    }
    for (var quad = 0u; quad < ROW_QUADS; quad++) {
        sums[quad] += tile_sums[quad];
    }
    if SUMS_BY_TILE {
        for (var row = 0u; row < ROWS; row++) {
            values[row] += earlier[row];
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

    let state = state_of(task, row);
    for (var quad = thread; quad < STATE_QUADS && state != NO_STATE; quad += THREADS) {
        var total = vec4(0.0);
        for (var slice = 0u; slice < SLICES; slice++) {
            total += exchange[slice * STATE_QUADS + quad];
        }
        if quad < V_QUADS {
            store_values(row, state + quad, total);
        } else {
            states[state + quad] = state_summary(row, total.x);
        }
    }
    workgroupBarrier(); // Every slice has been read.
}

fn sum_keys(task: Task, thread: u32, shuffles: bool) {
    clear_rows(thread);
    clear_marks(thread);
    workgroupBarrier(); // The rows and marks are clear.
    stage_queries(task, thread);
    var rows: array<RowQuad, ROW_QUADS>;
    for (var quad = 0u; quad < ROW_QUADS; quad++) {
        rows[quad] = row_quad_of(task, quad);
    }
    workgroupBarrier(); // The queries are whole.

    values = array<mat2x4f, ROWS>();
    sums = array<vec4f, ROW_QUADS>();
    var top: array<vec4u, ROW_QUADS>;
    for (var first_key = first_tile(task); has_tile(task, first_key); first_key += KEYS) {
        var sights: array<Sight, ROW_QUADS>;
        for (var quad = 0u; quad < ROW_QUADS; quad++) {
            if has_row(task, 4u * quad) {
                sights[quad] = look_at(task, rows[quad], first_key, thread);
            }
        }
        if !is_tile_seen(first_key) {
            first_key = last_hidden_tile(task, first_key);
            continue;
        }
        var dots = dot_keys(task, thread, shuffles, first_key);
        var ranks: array<vec4u, ROW_QUADS>;
        for (var quad = 0u; quad < ROW_QUADS; quad++) {
            if has_row(task, 4u * quad) {
                ranks[quad] = rank_key(rows[quad], sights[quad], dots[quad]);
                raise_tops(quad, contenders(ranks[quad]), top[quad]);
            }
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
        if SPARSE {
            workgroupBarrier(); // The marks have been read.
        }
    }
    for (var row = 0u; row < ROWS; row++) {
        if has_row(task, row) {
            store_state(task, thread, row, values[row], sums[row / 4u][row % 4u]);
        }
    }
}

// `shuffles` says whether four neighbouring threads are in one subgroup.
fn decode(group: vec3u, thread: u32, shuffles: bool) {
    if !has_task(group) {
        return;
    }
    let task = task_of(group);
    for (var passes = 0u; needs_pass(passes); passes++) {
        sum_keys(task, thread, shuffles);
    }
    restore_non_finite(task, thread);
}
