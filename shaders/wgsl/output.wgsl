// Writing rows of any type, at any alignment, to one window of a caller's tensor.
//
// One thread makes each word of a row. A word at either end of a row may be shared with another
// row, or with bytes that are not ours, so only there are atomic updates needed.
//
// The kernel declares `output`, and `params.output` and `params.output_end`.

struct OutputWord {
    // False if the word is outside the row or the window.
    exists: bool,
    index: u32,
    // The elements of the row that the word holds, first to last. The other lanes repeat one.
    columns: vec4u,
    // The bits that each lane owns, which are none for a repeat.
    masks: vec4u,
    shifts: vec4u,
}

fn output_row(index: vec3u) -> vec2u {
    return wide_address_of(params.output, index);
}

// The `word`th word that the row at address `row` touches. Its elements have `bytes` bytes.
fn output_word(row: vec2u, word: u32, bytes: u32, columns: u32) -> OutputWord {
    let address = wide_add(vec2(row.x & ~3u, row.y), vec2(4u * word, 0u));
    let offsets = LANES_OF_QUAD * bytes;
    // Bytes before the row wrap to columns far past its end.
    let wanted = (offsets + 4u * word - row.x % 4u) / bytes;
    let owned = (wanted < vec4(columns)) & (offsets < vec4(4u));
    let shifts = offsets % 4u * 8u;
    let masks = select(vec4(0u), vec4(0xffffffffu >> (32u - 8u * bytes)) << shifts, owned);
    let exists = any(owned) && address.y == 0u && address.x < params.output_end;
    return OutputWord(exists, address.x / 4u, min(wanted, vec4(columns - 1u)), masks, shifts);
}

fn store_word(word: OutputWord, elements: vec4u) {
    let lanes = (elements << word.shifts) & word.masks;
    let bits = lanes.x | lanes.y | lanes.z | lanes.w;
    let mask = word.masks.x | word.masks.y | word.masks.z | word.masks.w;
    if mask == 0xffffffffu {
        atomicStore(&output[word.index], bits);
    } else {
        atomicAnd(&output[word.index], ~mask);
        atomicOr(&output[word.index], bits);
    }
}
