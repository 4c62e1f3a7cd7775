// Prefill on cooperative matrices: a tile of ROWS query rows, which walks its keys KEYS at a time.
//
// A matrix has SIDE rows and columns of f16, and sums in f32. Each of BANDS subgroups keeps the
// weighted values of SIDE rows in such matrices. Their elements cannot be indexed, so
// scores and weights pass through workgroup memory, where a thread takes 4 rows of every
// LANES-th key, as in `prefill.wgsl`. There are threads enough for the largest subgroups; with
// smaller ones, those past the last band have no matrices.
//
// Rescaling the values takes that way too, and is dear. So a row's top is set well above its
// highest score, and moves only when a score passes it. Where `halves.wgsl` scales V, a value's
// unit goes into its weight. The values then follow a peak instead, which stands in the same way
// above every such weight so far.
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

// In bits below a top: the weight of a hidden key, and the peak of a row that has seen none.
const NO_WEIGHT = -1000.0;
const NO_PEAK = -500.0;

// These come first in a program, where drivers are sure to align them.
var<workgroup> queries: array<array<f16, SIDE * K_PITCH>, BANDS>;
// In turn: a tile of K, and a tile of V with a row for each column.
var<workgroup> kv_tile: array<f16, max(KEYS * K_PITCH, V_STEPS * SIDE * KEY_PITCH)>;
// In turn: a tile's dot products, and KEYS columns of the weighted values.
var<workgroup> products: array<f32, ROWS * SCORE_PITCH>;
var<workgroup> weights: array<array<f16, SIDE * KEY_PITCH>, BANDS>;
// The first key of the last tile that moved a peak, or the top of a row which had one.
var<workgroup> moved_in: atomic<u32>;
// The peaks that this tile calls for, and in the end what each row's values are worth.
var<workgroup> new_peaks: array<atomic<i32>, select(1u, ROWS, SCALES_V)>;
var<workgroup> peak_units: array<f32, select(1u, ROWS, SCALES_V)>;

var<private> values: array<SumMatrix, V_STEPS>;

fn product_at(band: u32, step: u32) -> u32 {
    return band * SIDE * SCORE_PITCH + step * SIDE;
}

// naga allows a matrix under a condition only within a call, since it cannot tell that a whole
// subgroup meets that condition.
fn load_products(band: u32, step: u32) -> SumMatrix {
    return coopLoadT<SumMatrix>(&products[product_at(band, step)], SCORE_PITCH);
}

fn multiply_keys(band: u32, adds: bool) {
    var dots: array<SumMatrix, KEY_STEPS>;
    if adds {
        for (var keys = 0u; keys < KEY_STEPS; keys++) {
            dots[keys] = load_products(band, keys);
        }
    }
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

// Leaves the dot products of a tile, in the units of its queries and keys.
fn dot_tile(task: Task, thread: u32, band: u32, first_key: u32) {
    let rest = stage(task, K, thread, first_key);
    workgroupBarrier(); // The queries and the keys are whole.
    if band < BANDS {
        multiply_keys(band, false);
    }
    workgroupBarrier(); // The products are whole, and the keys have been read.
    if SPLITS_K {
        put_share(K, thread, rest);
        workgroupBarrier(); // The rest of the keys is whole.
        if band < BANDS {
            multiply_keys(band, true);
        }
        workgroupBarrier(); // The products are whole, and the keys have been read.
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
        if first + step < V_STEPS {
            values[first + step] = load_products(band, step);
        }
    }
}

fn own_key(thread: u32, j: u32) -> u32 {
    return j * LANES + thread % LANES;
}

// Where a thread's `j`th key lies in its four rows of an array with this pitch.
fn own_places(thread: u32, j: u32, pitch: u32) -> vec4u {
    return (thread / LANES * 4u + LANES_OF_QUAD) * pitch + own_key(thread, j);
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

// The log2 of `weight_of`, in fewer steps: that of a poisoned row may be anything.
fn bits_below(rank: vec4u, top: vec4u) -> vec4f {
    let half_gap = max(0.5 * unranked(rank) - 0.5 * unranked(top), vec4(-200.0));
    return select(half_gap * (2.0 / log(2.0)), vec4(NO_WEIGHT), rank == vec4(HIDDEN));
}

// A barrier must follow, before any is raised.
fn clear_peaks(thread: u32) {
    for (var row = thread; row < ROWS && SCALES_V; row += THREADS) {
        atomicStore(&new_peaks[row], i32(NO_PEAK));
    }
}

// Lifts the peaks that any of `highest` passes, and rescales their values. All threads call this
// together.
fn lift_peaks(thread: u32, band: u32, highest: vec4f, peak: vec4f, first_key: u32) -> vec4f {
    let row = thread / LANES * 4u;
    if any(highest > peak) {
        let lifted = select(vec4(i32(NO_PEAK)), vec4i(highest) + 8, highest > peak);
        for (var i = 0u; i < 4u; i++) {
            atomicMax(&new_peaks[row + i], lifted[i]);
        }
        atomicStore(&moved_in, first_key);
    }
    var new_peak = peak;
    // A barrier: the new peaks include this tile.
    if workgroupUniformLoad(&moved_in) == first_key {
        for (var i = 0u; i < 4u; i++) {
            new_peak[i] = max(peak[i], f32(atomicLoad(&new_peaks[row + i])));
        }
        rescale_values(thread, band, select(exp2(peak - new_peak), vec4(1.0), peak == new_peak));
        clear_peaks(thread);
    }
    return new_peak;
}

fn store_columns(task: Task, thread: u32, first: u32) {
    for (var i = thread; i < ROWS * KEYS / 4u; i += THREADS) {
        let row = i / (KEYS / 4u);
        let quad = first * SIDE / 4u + i % (KEYS / 4u);
        let state = state_of(task, row);
        if state != NO_STATE && quad < V_QUADS {
            let at = row * SCORE_PITCH + i % (KEYS / 4u) * 4u + LANES_OF_QUAD;
            var four = products_at(at) * (1.0 / AT_TOP);
            if SCALES_V {
                four *= peak_units[row];
            }
            store_values(row, state + quad, four);
        }
    }
}

fn store_states(task: Task, thread: u32, band: u32, sums: vec4f, peak: vec4f) {
    for (var i = 0u; i < 4u && SCALES_V && thread % LANES == 0u; i++) {
        peak_units[thread / LANES * 4u + i] = exp2(peak[i]);
    }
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
    clear_peaks(thread);
    atomicStore(&moved_in, NO_KEY);
    workgroupBarrier(); // The rows, marks and peaks are clear.
    let query_units = stage_queries(task, thread);

    for (var step = 0u; step < V_STEPS; step++) {
        values[step] = SumMatrix();
    }
    var top = vec4(HIDDEN);
    var peak = vec4(NO_PEAK);
    var sums = vec4(0.0);
    for (var first_key = first_tile(task); has_tile(task, first_key); first_key += KEYS) {
        var sights: array<Sight, OWN_KEYS>;
        for (var j = 0u; j < OWN_KEYS; j++) {
            sights[j] = look_at(task, rows, first_key, own_key(thread, j));
        }
        if !is_tile_seen(first_key) {
            first_key = last_hidden_tile(task, first_key);
            continue;
        }
        dot_tile(task, thread, band, first_key);
        _ = stage(task, V, thread, first_key);
        var ranks: array<vec4u, OWN_KEYS>;
        var highest = vec4(HIDDEN);
        for (var j = 0u; j < OWN_KEYS; j++) {
            let units = query_units * unit_of(key_exponent(K, own_key(thread, j)));
            let dots = products_at(own_places(thread, j, SCORE_PITCH)) * units;
            ranks[j] = rank_key(rows, sights[j], dots);
            highest = max(highest, ranks[j]);
        }
        lift_tops(quad, highest, top, first_key);
        // A barrier: the tops include this tile, and the products have been read.
        let has_moved = workgroupUniformLoad(&moved_in) == first_key;

        let new_top = read_tops(quad);
        if has_moved {
            let decay = weight_of(top, new_top);
            sums *= decay;
            if SCALES_V {
                peak = max(peak + bits_below(top, new_top), vec4(NO_PEAK));
            } else {
                rescale_values(thread, band, decay);
            }
        }
        top = new_top;
        var bits: array<vec4f, OWN_KEYS>;
        var most_bits = vec4(NO_WEIGHT);
        for (var j = 0u; j < OWN_KEYS; j++) {
            bits[j] = bits_below(ranks[j], top);
            sums += exp2(bits[j] + log2(AT_TOP));
            if SCALES_V {
                bits[j] += f32(key_exponent(V, own_key(thread, j)));
                most_bits = max(most_bits, bits[j]);
            }
        }
        if SCALES_V {
            peak = lift_peaks(thread, band, most_bits, peak, first_key);
        }
        for (var j = 0u; j < OWN_KEYS; j++) {
            let weight = exp2(select(bits[j], bits[j] - peak, SCALES_V) + log2(AT_TOP));
            let at = own_places(thread % (SIDE / 4u * LANES), j, KEY_PITCH);
            for (var i = 0u; i < 4u; i++) {
                weights[4u * quad / SIDE][at[i]] = f16(weight[i]);
            }
        }
        workgroupBarrier(); // The weights and the values are whole.
        if band < BANDS {
            add_values(band);
        }
        workgroupBarrier(); // The weights, values, tops and marks have been read.
    }
    store_states(task, thread, band, sums, peak);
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
