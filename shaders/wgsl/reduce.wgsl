// Joins the states that a wave's splits left, adds the sink, and writes the output or `lse`.
//
// A thread makes one word of the result, so neighbouring threads read neighbouring values.

struct Params {
    output: WidePlacement,
    output_end: u32,
    row_threads: u32,
    threads: u32,
    writes_lse: u32,
    sinks_at: u32,
    slopes_at: u32,
    v_scale: f32,
}

@group(0) @binding(1) var<storage, read> states: array<u32>;
@group(0) @binding(2) var<storage, read> sinks: array<u32>;
@group(0) @binding(3) var<storage, read> slopes: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<atomic<u32>>;

const SUM = 4u * V_QUADS;
const TOP = SUM + 1u;

fn join_splits(token: Token, head: u32, columns: vec4u) -> State {
    var top = HIDDEN;
    for (var slot = 0u; slot < token.slots; slot++) {
        top = max(top, states[4u * state_index(token.first_slot + slot, head) + TOP]);
    }
    var join = start_join(top);
    for (var slot = 0u; slot < token.slots; slot++) {
        let state = 4u * state_index(token.first_slot + slot, head);
        let at = state + columns;
        let values = bitcast<vec4f>(vec4(states[at.x], states[at.y], states[at.z], states[at.w]));
        add_state(&join, State(states[state + TOP], values, bitcast<f32>(states[state + SUM])));
    }
    return end_join(join);
}

fn add_sink(keys: State, sink: u32) -> State {
    let top = max(keys.top, sink);
    let weights = weight_of(vec4(keys.top, sink, HIDDEN, HIDDEN), vec4(top));
    let values = select(keys.values * weights.x, vec4(0.0), keys.top == HIDDEN);
    return State(top, values, fma(keys.sum, weights.x, weights.y));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) local: u32) {
    let thread = unfold(group) * THREADS + local;
    if thread >= params.threads {
        return;
    }
    let row = thread / params.row_threads;
    let token = token_at(row / Q_HEADS);
    let head = row % Q_HEADS;
    let word = result_word(vec3(token.row, token.index, head), thread % params.row_threads);
    if !word.exists {
        return;
    }

    var joined = join_splits(token, head, word.columns);
    if ALIBI && is_score(vec4(joined.top)).x {
        // The scores left out the part of the distance that all of a row's keys share.
        let shared_part = slopes[params.slopes_at / 4u + head] * token.distance;
        joined.top = rank_of(bitcast<vec4u>(score_of(vec4(joined.top)) - shared_part)).x;
    }
    if SINKS {
        joined = add_sink(joined, rank_of(vec4(sinks[params.sinks_at / 4u + head])).x);
    }
    store_result(word, joined.top, joined.values * params.v_scale, joined.sum);
}
