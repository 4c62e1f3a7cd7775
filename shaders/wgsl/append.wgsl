// Writes new keys or values to their slots in a paged cache. A thread makes one word of the cache.

struct Params {
    output: WidePlacement,
    source: vec4u,
    output_end: u32,
    row_words: u32,
    threads: u32,
    slots_at: u32,
    // Tokens are numbered row after row, with `row_tokens` in each.
    first_token: u32,
    row_tokens: u32,
    scale: f32,
}

@group(0) @binding(0) var<storage, read> source: array<u32>;
// For each token, its page or -1, then its index in the page.
@group(0) @binding(1) var<storage, read> slots: array<i32>;
@group(0) @binding(2) var<storage, read_write> output: array<atomic<u32>>;

// The cache's elements for the new ones in the low bits of `elements`.
fn encode(elements: vec4u) -> vec4u {
    // Even a division by one could flush a subnormal.
    let is_scaled = bitcast<u32>(params.scale) != ONE;
    if Q_TYPE == K_TYPE && !is_scaled {
        return elements;
    }
    let bits = widen(Q_TYPE, elements);
    let scaled = bitcast<vec4u>(bitcast<vec4f>(bits) / params.scale);
    return narrow(K_TYPE, select(bits, scaled, is_finite(bits) & vec4(is_scaled)));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) local: u32) {
    let thread = unfold(group) * THREADS + local;
    if thread >= params.threads {
        return;
    }
    let row = thread / params.row_words;
    let token = params.first_token + row / Q_HEADS;
    let head = row % Q_HEADS;
    let slot = (params.slots_at + 8u * token) / 4u;
    if slots[slot] < 0 {
        return;
    }
    let place = vec3(u32(slots[slot]), u32(slots[slot + 1u]), head);
    let word = output_word(place, thread % params.row_words, format_of(K_TYPE).bytes, K_DIM);
    if !word.exists {
        return;
    }

    let index = vec3(token / params.row_tokens, token % params.row_tokens, head);
    let addresses = address_of(params.source, index) + word.columns * format_of(Q_TYPE).bytes;
    let at = addresses / 4u;
    let words = vec4(source[at.x], source[at.y], source[at.z], source[at.w]);
    store_word(word, encode(from_words(words, addresses)));
}
