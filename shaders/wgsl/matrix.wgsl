// Prefill on cooperative matrices: a tile of ROWS query rows, which walks its keys KEYS at a time.
//
// A matrix has SIDE rows and columns of f16, and sums in f32. Each of BANDS subgroups keeps the
// weighted values of SIDE rows in such matrices. Their elements cannot be indexed, so
// scores and weights pass through workgroup memory, where a thread takes 4 rows of every
// LANES-th key, as in `prefill.wgsl`. There are threads enough for the largest subgroups; with
// smaller ones, those past the last band have no matrices.
//
// Rescaling the values takes that way too, and is dear. So a row's top is set well above its
// highest score, and moves only when a score passes it.
//
// Every barrier is under conditions that the whole workgroup shares.

const BANDS = ROWS / SIDE;
const THREADS = BANDS * SUBGROUP_THREADS;
const LANES = THREADS / ROW_QUADS;
const OWN_KEYS = KEYS / LANES;

// Matrices along the keys of a tile, and along a head of K and of V.
const KEY_STEPS = KEYS / SIDE;
const K_STEPS = (K_DIM + SIDE - 1u) / SIDE;
const V_STEPS = (V_DIM + SIDE - 1u) / SIDE;

// Rows start at multiples of 16 bytes, as matrices must, and in different banks.
const K_PITCH = K_STEPS * SIDE + 8u;
const KEY_PITCH = KEYS + 8u;
const SCORE_PITCH = KEYS + 4u;

// A top is 8 bits above the score that set it, and weighs 2^15. So the weights of an f16 reach
// from there to 31 bits below that score.
const MARGIN = 5.5;
const AT_TOP = 32768.0;

// These come first in a program, where drivers are sure to align them.
var<workgroup> queries: array<array<f16, SIDE * K_PITCH>, BANDS>;
// In turn: a tile of K, and a tile of V with a row for each column.
var<workgroup> kv_tile: array<f16, max(KEYS * K_PITCH, V_STEPS * SIDE * KEY_PITCH)>;
// In turn: a tile's dot products, and KEYS columns of the weighted values.
var<workgroup> products: array<f32, ROWS * SCORE_PITCH>;
var<workgroup> weights: array<array<f16, SIDE * KEY_PITCH>, BANDS>;
// The first key of the last tile that moved the top of a row which had one.
var<workgroup> moved_in: atomic<u32>;

var<private> values: array<SumMatrix, V_STEPS>;

// A thread stages neighbouring octs of one key, so it finds just one address for a tile.
const SHARERS = THREADS / KEYS;
const K_SHARE = (K_STEPS * SIDE / 8u + SHARERS - 1u) / SHARERS;
const V_SHARE = (V_STEPS * SIDE / 8u + SHARERS - 1u) / SHARERS;

fn put_oct(at: u32, pitch: u32, oct: mat2x4f) {
    for (var i = 0u; i < 4u; i++) {
        kv_tile[at + i * pitch] = f16(oct[0][i]);
        kv_tile[at + (i + 4u) * pitch] = f16(oct[1][i]);
    }
}

fn stage_queries(task: Task, thread: u32) {
    for (var i = thread; i < ROWS * K_STEPS * SIDE / 8u; i += THREADS) {
        var loaded: mat2x4f;
        if i / ROWS < K_OCTS {
            loaded = load_query(task, i % ROWS, i / ROWS);
        }
        for (var j = 0u; j < 4u; j++) {
            let at = i % SIDE * K_PITCH + i / ROWS * 8u + j;
            queries[i % ROWS / SIDE][at] = f16(loaded[0][j]);
            queries[i % ROWS / SIDE][at + 4u] = f16(loaded[1][j]);
        }
    }
}

fn stage_as(task: Task, tensor: u32, thread: u32, first_key: u32, aligned: bool) {
    let share = select(K_SHARE, V_SHARE, tensor == V);
    let octs = select(K_OCTS, V_OCTS, tensor == V);
    let padded = select(K_STEPS, V_STEPS, tensor == V) * SIDE / 8u;
    let key = thread % KEYS;
    let head = head_at(task, tensor, first_key + key);
    var loaded: array<mat2x4f, max(K_SHARE, V_SHARE)>;
    for (var i = 0u; i < share; i++) {
        let oct = thread / KEYS * share + i;
        let exists = head.is_seen && (octs == share * SHARERS || oct < octs);
        loaded[i] = load_as(tensor, KeyHead(head.addresses, exists), min(oct, octs - 1u), aligned);
    }
    if tensor == V && is_second_pass {
        for (var i = 0u; i < share; i++) {
            loaded[i] = for_this_pass(loaded[i]);
        }
    }
    for (var i = 0u; i < share; i++) {
        let oct = thread / KEYS * share + i;
        if padded == share * SHARERS || oct < padded {
            if tensor == V {
                put_oct(8u * oct * KEY_PITCH + key, KEY_PITCH, loaded[i]);
            } else {
                put_oct(key * K_PITCH + 8u * oct, 1u, loaded[i]);
            }
        }
    }
}

fn stage(task: Task, tensor: u32, thread: u32, first_key: u32) {
    if is_aligned(tensor) {
        stage_as(task, tensor, thread, first_key, true);
    } else {
        stage_as(task, tensor, thread, first_key, false);
    }
}

fn product_at(band: u32, step: u32) -> u32 {
    return band * SIDE * SCORE_PITCH + step * SIDE;
}

fn multiply_keys(band: u32) {
    var dots: array<SumMatrix, KEY_STEPS>;
    for (var step = 0u; step < K_STEPS; step++) {
        let query = coopLoadT<LeftMatrix>(&queries[band][step * SIDE], K_PITCH);
        for (var keys = 0u; keys < KEY_STEPS; keys++) {
            let key = coopLoad<RightMatrix>(&kv_tile[(keys * K_PITCH + step) * SIDE], K_PITCH);
            dots[keys] = coopMultiplyAdd(query, key, dots[keys]);
        }
    }
    for (var keys = 0u; keys < KEY_STEPS; keys++) {
        coopStoreT(dots[keys], &products[product_at(band, keys)], SCORE_PITCH);
    }
}

fn add_values(band: u32) {
    for (var keys = 0u; keys < KEY_STEPS; keys++) {
        let weight = coopLoadT<LeftMatrix>(&weights[band][keys * SIDE], KEY_PITCH);
        for (var step = 0u; step < V_STEPS; step++) {
            let at = (step * KEY_PITCH + keys) * SIDE;
            let value = coopLoad<RightMatrix>(&kv_tile[at], KEY_PITCH);
            values[step] = coopMultiplyAdd(weight, value, values[step]);
        }
    }
}

// These two move the KEYS columns of the values that start at matrix `first`.
fn put_values(band: u32, first: u32) {
    for (var step = 0u; step < KEY_STEPS; step++) {
        let matrix = values[min(first + step, V_STEPS - 1u)];
        coopStoreT(matrix, &products[product_at(band, step)], SCORE_PITCH);
    }
}

fn take_values(band: u32, first: u32) {
    for (var step = 0u; step < KEY_STEPS; step++) {
        let matrix = coopLoadT<SumMatrix>(&products[product_at(band, step)], SCORE_PITCH);
        if first + step < V_STEPS {
            values[first + step] = matrix;
        }
    }
}

// Where a thread's `j`th key lies in its four rows of an array with this pitch.
fn own_places(thread: u32, j: u32, pitch: u32) -> vec4u {
    return (thread / LANES * 4u + LANES_OF_QUAD) * pitch + j * LANES + thread % LANES;
}

fn products_at(at: vec4u) -> vec4f {
    return vec4(products[at.x], products[at.y], products[at.z], products[at.w]);
}

fn put_products(at: vec4u, four: vec4f) {
    for (var i = 0u; i < 4u; i++) {
        products[at[i]] = four[i];
    }
}

fn rescale_values(thread: u32, band: u32, decay: vec4f) {
    for (var first = 0u; first < V_STEPS; first += KEY_STEPS) {
        if band < BANDS {
            put_values(band, first);
        }
        workgroupBarrier(); // The columns are whole.
        for (var j = 0u; j < OWN_KEYS; j++) {
            let at = own_places(thread, j, SCORE_PITCH);
            put_products(at, products_at(at) * decay);
        }
        workgroupBarrier(); // They have been scaled.
        if band < BANDS {
            take_values(band, first);
        }
        workgroupBarrier(); // They have been taken.
    }
}

// Lifts the tops that any of `highest` passes, and notes whether that calls for a rescale.
fn lift_tops(quad: u32, highest: vec4u, top: vec4u, first_key: u32) {
    let passes = highest > top;
    if any(passes) {
        let lifted = rank_of(bitcast<vec4u>(score_of(highest) + MARGIN));
        raise_tops(quad, select(top, max(lifted, highest), passes), top);
        if any(passes & is_score(top)) {
            atomicStore(&moved_in, first_key);
        }
    }
}

// AT_TOP times `weight_of`, in fewer steps: that of a poisoned row may be anything.
fn f16_weight_of(rank: vec4u, top: vec4u) -> vec4f {
    let half_gap = max(0.5 * unranked(rank) - 0.5 * unranked(top), vec4(-43.0));
    let weight = exp2(fma(half_gap, vec4(2.0 / log(2.0)), vec4(log2(AT_TOP))));
    return select(weight, vec4(0.0), rank == vec4(HIDDEN));
}

fn store_columns(task: Task, thread: u32, first: u32) {
    for (var i = thread; i < ROWS * KEYS / 4u; i += THREADS) {
        let row = i / (KEYS / 4u);
        let quad = first * SIDE / 4u + i % (KEYS / 4u);
        let state = state_of(task, row);
        if state != NO_STATE && quad < V_QUADS {
            let at = row * SCORE_PITCH + i % (KEYS / 4u) * 4u + LANES_OF_QUAD;
            store_values(row, state + quad, products_at(at) * (1.0 / AT_TOP));
        }
    }
}

fn store_states(task: Task, thread: u32, band: u32, sums: vec4f) {
    for (var first = 0u; first < V_STEPS; first += KEY_STEPS) {
        if band < BANDS {
            put_values(band, first);
        }
        workgroupBarrier(); // The columns are whole.
        store_columns(task, thread, first);
        workgroupBarrier(); // They have been read.
    }
    put_products(own_places(thread, 0u, SCORE_PITCH), sums);
    workgroupBarrier(); // Every lane's sums are there.
    for (var row = thread; row < ROWS; row += THREADS) {
        var sum = 0.0;
        for (var lane = 0u; lane < LANES; lane++) {
            sum += products[row * SCORE_PITCH + lane];
        }
        let state = state_of(task, row);
        if state != NO_STATE {
            states[state + V_QUADS] = state_summary(row, sum * (1.0 / AT_TOP));
        }
    }
}

fn sum_keys(task: Task, thread: u32, band: u32) {
    let quad = thread / LANES;
    let rows = row_quad_of(task, quad);
    clear_rows(thread);
    clear_marks(thread);
    atomicStore(&moved_in, NO_KEY);
    workgroupBarrier(); // The rows and marks are clear.
    stage_queries(task, thread);

    for (var step = 0u; step < V_STEPS; step++) {
        values[step] = SumMatrix();
    }
    var top = vec4(HIDDEN);
    var sums = vec4(0.0);
    for (var first_key = first_tile(task); has_tile(task, first_key); first_key += KEYS) {
        var sights: array<Sight, OWN_KEYS>;
        for (var j = 0u; j < OWN_KEYS; j++) {
            sights[j] = look_at(task, rows, first_key, j * LANES + thread % LANES);
        }
        if !is_tile_seen(first_key) {
            first_key = last_hidden_tile(task, first_key);
            continue;
        }
        stage(task, K, thread, first_key);
        workgroupBarrier(); // The queries and the keys are whole.
        if band < BANDS {
            multiply_keys(band);
        }
        workgroupBarrier(); // The products are whole, and the keys have been read.

        stage(task, V, thread, first_key);
        var ranks: array<vec4u, OWN_KEYS>;
        var highest = vec4(HIDDEN);
        for (var j = 0u; j < OWN_KEYS; j++) {
            ranks[j] = rank_key(rows, sights[j], products_at(own_places(thread, j, SCORE_PITCH)));
            highest = max(highest, ranks[j]);
        }
        lift_tops(quad, highest, top, first_key);
        // A barrier: the tops include this tile, and the products have been read.
        let has_moved = workgroupUniformLoad(&moved_in) == first_key;

        let new_top = read_tops(quad);
        if has_moved {
            let decay = weight_of(top, new_top);
            sums *= decay;
            rescale_values(thread, band, decay);
        }
        top = new_top;
        for (var j = 0u; j < OWN_KEYS; j++) {
            let weight = f16_weight_of(ranks[j], top);
            let at = own_places(thread % (SIDE / 4u * LANES), j, KEY_PITCH);
            for (var i = 0u; i < 4u; i++) {
                weights[4u * quad / SIDE][at[i]] = f16(weight[i]);
            }
            sums += weight;
        }
        workgroupBarrier(); // The weights and the values are whole.
        if band < BANDS {
            add_values(band);
        }
        workgroupBarrier(); // The weights, values, tops and marks have been read.
    }
    store_states(task, thread, band, sums);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) band: u32,
) {
    if !has_task(group) {
        return;
    }
    let task = task_of(group);
    for (var passes = 0u; needs_pass(passes); passes++) {
        sum_keys(task, thread, band);
    }
    restore_non_finite(task, thread);
}
