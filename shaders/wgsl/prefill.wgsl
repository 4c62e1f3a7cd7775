// Flash attention for a tile of ROWS query rows, which walks its keys KEYS at a time.
//
// Both products go through workgroup memory. A thread scores 4 rows against 4 keys in registers,
// so 8 reads feed 64 multiply-adds, and then holds those 4 rows of every LANES-th quad of the
// output. Neighbouring threads take neighbouring keys and quads, and rows in workgroup memory have
// an odd pitch, so that reads fall in different banks.
//
// Heads may be too large for workgroup memory. So K comes DEPTH_OCTS of its head at a time, and V
// comes V_KEYS of its keys at a time, in the same memory. Q is loaded once if it is RESIDENT.
//
// Every barrier is under conditions that the whole workgroup shares.

const LANES = KEYS / 4u;
const THREADS = ROW_QUADS * LANES;
const V_COLUMNS = (V_QUADS + LANES - 1u) / LANES;

const Q_PITCH = 2u * select(DEPTH_OCTS, K_OCTS, RESIDENT) + 1u;
const K_PITCH = 2u * DEPTH_OCTS + 1u;
const WEIGHT_PITCH = KEYS + 1u;

var<workgroup> q_tile: array<QueryQuad, ROWS * Q_PITCH>;
var<workgroup> kv_tile: array<KvQuad, max(KEYS * K_PITCH, V_KEYS * V_QUADS)>;
// For each quad of rows and each key, the four rows' weights.
var<workgroup> weights: array<vec4f, ROW_QUADS * WEIGHT_PITCH>;

// The weighted values of this thread's rows: for each of its quads, a column a row.
var<private> values: array<mat4x4f, V_COLUMNS>;

// Where a slice of the head that starts at `first_oct` lies in a row of `q_tile`.
fn q_slice(first_oct: u32) -> u32 {
    return select(0u, 2u * first_oct, RESIDENT);
}

fn stage_queries(task: Task, thread: u32, first_oct: u32) {
    for (var i = thread; i < ROWS * DEPTH_OCTS; i += THREADS) {
        let row = i / DEPTH_OCTS;
        let oct = i % DEPTH_OCTS;
        if first_oct + oct < K_OCTS {
            let loaded = load_query(task, row, first_oct + oct);
            let at = row * Q_PITCH + q_slice(first_oct) + 2u * oct;
            q_tile[at] = QueryQuad(loaded[0]);
            q_tile[at + 1u] = QueryQuad(loaded[1]);
        }
    }
}

fn stage_keys(task: Task, thread: u32, first_key: u32, first_oct: u32) {
    for (var i = thread; i < KEYS * DEPTH_OCTS; i += THREADS) {
        let key = i / DEPTH_OCTS;
        let oct = i % DEPTH_OCTS;
        if first_oct + oct < K_OCTS {
            let loaded = load(K, head_at(task, K, first_key + key), first_oct + oct);
            kv_tile[key * K_PITCH + 2u * oct] = KvQuad(loaded[0]);
            kv_tile[key * K_PITCH + 2u * oct + 1u] = KvQuad(loaded[1]);
        }
    }
}

fn stage_values(task: Task, thread: u32, first_key: u32, keys: u32) {
    for (var i = thread; i < keys * V_OCTS; i += THREADS) {
        let loaded = for_this_pass(load(V, head_at(task, V, first_key + i / V_OCTS), i % V_OCTS));
        kv_tile[2u * i] = KvQuad(loaded[0]);
        kv_tile[2u * i + 1u] = KvQuad(loaded[1]);
    }
}

// The dot products of this thread's rows with its keys, which are LANES apart: a column a key.
fn dot_tile(task: Task, thread: u32, first_key: u32) -> mat4x4f {
    var dots: mat4x4f;
    for (var first_oct = 0u; first_oct < K_OCTS; first_oct += DEPTH_OCTS) {
        if !RESIDENT {
            stage_queries(task, thread, first_oct);
        }
        stage_keys(task, thread, first_key, first_oct);
        workgroupBarrier(); // The slice is whole.

        let q_at = thread / LANES * 4u * Q_PITCH + q_slice(first_oct);
        let k_at = thread % LANES * K_PITCH;
        for (var quad = 0u; quad < 2u * min(DEPTH_OCTS, K_OCTS - first_oct); quad++) {
            let queries = transpose(mat4x4(
                vec4f(q_tile[q_at + quad]),
                vec4f(q_tile[q_at + quad + Q_PITCH]),
                vec4f(q_tile[q_at + quad + 2u * Q_PITCH]),
                vec4f(q_tile[q_at + quad + 3u * Q_PITCH]),
            ));
            for (var j = 0u; j < 4u; j++) {
                let key = vec4f(kv_tile[k_at + j * LANES * K_PITCH + quad]);
                dots[j] = multiply_add(queries, key, dots[j]);
            }
        }
        workgroupBarrier(); // The slice has been read, and may be replaced.
    }
    return dots;
}

fn rescale_values(factors: vec4f) {
    for (var column = 0u; column < V_COLUMNS; column++) {
        for (var row = 0u; row < 4u; row++) {
            values[column][row] *= factors[row];
        }
    }
}

// Adds a tile's weighted values to `values`, and returns the sums of its weights. Each thread
// reads all the weights of its rows anyway, so the sums need no reduction across threads.
fn add_values(task: Task, thread: u32, first_key: u32) -> vec4f {
    let tile_keys = min(KEYS, task.item.key_end - first_key);
    var earlier = values;
    if SUMS_BY_TILE {
        values = array<mat4x4f, V_COLUMNS>();
    }
    var sums = vec4(0.0);
    for (var done = 0u; done < tile_keys; done += V_KEYS) {
        let keys = min(V_KEYS, tile_keys - done);
        stage_values(task, thread, first_key + done, keys);
        workgroupBarrier(); // The values and the weights are whole.

        for (var key = 0u; key < keys; key++) {
            let weight = weights[thread / LANES * WEIGHT_PITCH + done + key];
            sums += weight;
            for (var column = 0u; column < V_COLUMNS; column++) {
                let quad = min(column * LANES + thread % LANES, V_QUADS - 1u);
                let value = vec4f(kv_tile[key * V_QUADS + quad]);
                for (var row = 0u; row < 4u; row++) {
                    values[column][row] = fma(vec4(weight[row]), value, values[column][row]);
                }
            }
        }
        workgroupBarrier(); // The values, weights, tops and marks have been read.
    }
    if SUMS_BY_TILE {
        for (var column = 0u; column < V_COLUMNS; column++) {
            values[column] += earlier[column];
        }
    }
    return sums;
}

fn store_states(task: Task, thread: u32, sums: vec4f) {
    let lane = thread % LANES;
    for (var i = 0u; i < 4u; i++) {
        let row = thread / LANES * 4u + i;
        let state = state_of(task, row);
        if state != NO_STATE {
            for (var column = 0u; column < V_COLUMNS; column++) {
                let quad = column * LANES + lane;
                if quad < V_QUADS {
                    store_values(row, state + quad, values[column][i]);
                }
            }
            if lane == 0u {
                states[state + V_QUADS] = state_summary(row, sums[i]);
            }
        }
    }
}

fn sum_keys(task: Task, thread: u32) {
    let quad = thread / LANES;
    let rows = row_quad_of(task, quad);
    clear_rows(thread);
    clear_marks(thread);
    workgroupBarrier(); // The rows and marks are clear.
    if RESIDENT {
        for (var first_oct = 0u; first_oct < K_OCTS; first_oct += DEPTH_OCTS) {
            stage_queries(task, thread, first_oct);
        }
        workgroupBarrier(); // The queries are whole.
    }

    values = array<mat4x4f, V_COLUMNS>();
    var top = vec4(HIDDEN);
    var sums = vec4(0.0);
    for (var first_key = first_tile(task); has_tile(task, first_key); first_key += KEYS) {
        var sights: array<Sight, 4>;
        for (var j = 0u; j < 4u; j++) {
            sights[j] = look_at(task, rows, first_key, j * LANES + thread % LANES);
        }
        if !is_tile_seen(first_key) {
            first_key = last_hidden_tile(task, first_key);
            continue;
        }
        var dots = dot_tile(task, thread, first_key);
        var ranks: array<vec4u, 4>;
        for (var j = 0u; j < 4u; j++) {
            ranks[j] = rank_key(rows, sights[j], dots[j]);
        }
        raise_tops(quad, max(max(ranks[0], ranks[1]), max(ranks[2], ranks[3])), top);
        workgroupBarrier(); // The tops include this tile.

        let new_top = read_tops(quad);
        for (var j = 0u; j < 4u; j++) {
            let key = j * LANES + thread % LANES;
            weights[quad * WEIGHT_PITCH + key] = weight_of(ranks[j], new_top);
        }
        let decay = weight_of(top, new_top);
        top = new_top;
        rescale_values(decay);
        sums = fma(sums, decay, add_values(task, thread, first_key));
    }
    store_states(task, thread, sums);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if !has_task(group) {
        return;
    }
    let task = task_of(group);
    for (var passes = 0u; needs_pass(passes); passes++) {
        sum_keys(task, thread);
    }
    restore_non_finite(task, thread);
}
