// What the kernels that append share: their arguments, a thread's slot and the new values.

struct Params {
    output: WidePlacement,
    source: vec4u,
    given_scales: vec4u,
    output_end: u32,
    row_threads: u32,
    threads: u32,
    slots_at: u32,
    // Tokens are numbered row after row, with `row_tokens` in each.
    first_token: u32,
    row_tokens: u32,
    // The bits of the divisor.
    scale: u32,
    // The rest are for a tensor of scales, and are true if not zero.
    scales_are_given: u32,
    scales_are_staged: u32,
    groups_span_heads: u32,
    writes_scales: u32,
}

@group(0) @binding(0) var<storage, read> source: array<u32>;
// For each token, its page or -1, then its index in the page.
@group(0) @binding(1) var<storage, read> slots: array<i32>;
@group(0) @binding(2) var<storage, read> given_scales: array<u32>;
@group(0) @binding(3) var<storage, read_write> output: array<atomic<u32>>;

// A thread's share of one head of one token.
struct Share {
    // False if the thread is past the last, or its token is skipped.
    exists: bool,
    token: u32,
    // The head's page, slot and number in the cache.
    index: vec3u,
    // Which of the head's threads this is.
    part: u32,
}

fn share_of(group: vec3u, local: u32) -> Share {
    let thread = unfold(group) * THREADS + local;
    if thread >= params.threads {
        return Share();
    }
    let row = thread / params.row_threads;
    let token = params.first_token + row / Q_HEADS;
    let slot = (params.slots_at + 8u * token) / 4u;
    let index = vec3(u32(slots[slot]), u32(slots[slot + 1u]), row % Q_HEADS);
    return Share(slots[slot] >= 0, token, index, thread % params.row_threads);
}

// Four new elements, each in the low bits of a lane.
fn new_elements(token: u32, head: u32, columns: vec4u) -> vec4u {
    let index = vec3(token / params.row_tokens, token % params.row_tokens, head);
    let addresses = address_of(params.source, index) + columns * Q_TYPE.bytes;
    let at = addresses / 4u;
    return from_words(vec4(source[at.x], source[at.y], source[at.z], source[at.w]), addresses);
}

// The f32 bits of four new values, after the divisor.
fn new_values(token: u32, head: u32, columns: vec4u) -> vec4u {
    var bits = widen(Q_TYPE, new_elements(token, head, columns));
    if params.scale != ONE {
        bits = divide(bits, vec4(params.scale));
    }
    return bits;
}
