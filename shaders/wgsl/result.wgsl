// Writing attention's result. One launch writes the output, and another `lse` if it is wanted.

fn result_word(index: vec3u, word: u32) -> OutputWord {
    let is_lse = params.writes_lse != 0u;
    let bytes = select(Q_TYPE.bytes, 4u, is_lse);
    return output_word(output_row(index), word, bytes, select(V_DIM, 1u, is_lse));
}

// The f32 bits of a row's output, given its weighted values and the sum of its weights.
fn output_bits(top: u32, values: vec4f, sum: f32) -> vec4u {
    switch top {
        case HIDDEN: { return vec4(0u); }
        case POISONED: { return vec4(NAN); }
        default: { return bitcast<vec4u>(values / sum); }
    }
}

fn lse_bits(top: u32, sum: f32) -> vec4u {
    switch top {
        case HIDDEN: { return vec4(NEGATIVE_INFINITY); }
        case POISONED: { return vec4(NAN); }
        default: { return bitcast<vec4u>(score_of(vec4(top)) + log(sum)); }
    }
}

fn store_result(word: OutputWord, top: u32, values: vec4f, sum: f32) {
    if params.writes_lse != 0u {
        store_word(word, lse_bits(top, sum));
    } else {
        store_word(word, narrow(Q_TYPE, output_bits(top, values, sum)));
    }
}
