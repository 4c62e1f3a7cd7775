// Joins partial results that the caller gives. A thread makes one word of the result.

struct Params {
    output: WidePlacement,
    outs: vec4u,
    lses: vec4u,
    output_end: u32,
    row_threads: u32,
    threads: u32,
    writes_lse: u32,
    first_token: u32,
    states: u32,
}

@group(0) @binding(0) var<storage, read> outs: array<u32>;
@group(0) @binding(1) var<storage, read> lses: array<u32>;
@group(0) @binding(2) var<storage, read_write> output: array<atomic<u32>>;

// FlashAttention 2 marks an empty state with +inf, where others have -inf.
fn rank_state(index: vec3u) -> u32 {
    let lse = lses[address_of(params.lses, index) / 4u];
    return select(rank_of(vec4(lse)).x, HIDDEN, lse == INFINITY);
}

fn load_values(index: vec3u, columns: vec4u) -> vec4f {
    let addresses = address_of(params.outs, index) + columns * Q_TYPE.bytes;
    let at = addresses / 4u;
    let words = vec4(outs[at.x], outs[at.y], outs[at.z], outs[at.w]);
    return bitcast<vec4f>(widen(Q_TYPE, from_words(words, addresses)));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) local: u32) {
    let thread = unfold(group) * THREADS + local;
    if thread >= params.threads {
        return;
    }
    let row = thread / params.row_threads;
    let token_and_head = vec2(params.first_token + row / Q_HEADS, row % Q_HEADS);
    let word = result_word(vec3(0u, token_and_head), thread % params.row_threads);
    if !word.exists {
        return;
    }

    var top = HIDDEN;
    for (var state = 0u; state < params.states; state++) {
        top = max(top, rank_state(vec3(state, token_and_head)));
    }
    var join = start_join(top);
    for (var state = 0u; state < params.states; state++) {
        let index = vec3(state, token_and_head);
        add_state(&join, State(rank_state(index), load_values(index, word.columns), 1.0));
    }
    let joined = end_join(join);
    store_result(word, top, joined.values, joined.sum);
}
