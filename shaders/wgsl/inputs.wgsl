// Attention's parameters, and how its nine inputs share WebGPU's eight bindings.
//
// The work list, K, V and the states have a binding each. The inputs that a spec turns on take the
// other four, and any left over lie behind the states, as the key lists always do. BINDINGS has an
// octal digit for each input.

// A function cannot take a pointer to storage, so it takes one of these, which folds away.
const LISTS = 0u;
const K = 1u;
const V = 2u;
const K_SCALES = 3u;
const V_SCALES = 4u;
const MASKS = 5u;
const BIASES = 6u;
const Q = 7u;
const SLOPES = 8u;

struct Params {
    placements: array<vec4u, 9>,
    // A bit for each input that was copied, and so is indexed as `stage.wgsl` laid it out.
    staged: u32,
    items_at: u32,
    // Workgroups are numbered from this item and KV head, and the launch has a range of them.
    first_item: u32,
    first_kv_head: u32,
    kv_heads: u32,
    first_group: u32,
    groups: u32,
    // The keys that this layer's lists have room for.
    list_places: u32,
    scale: f32,
    softcap: f32,
    inverse_softcap: f32,
}

@group(0) @binding(1) var<storage, read> k: array<vec4u>;
@group(0) @binding(2) var<storage, read> v: array<vec4u>;
@group(0) @binding(3) var<storage, read> input_3: array<u32>;
@group(0) @binding(4) var<storage, read> input_4: array<u32>;
@group(0) @binding(5) var<storage, read> input_5: array<u32>;
@group(0) @binding(6) var<storage, read> input_6: array<u32>;
@group(0) @binding(7) var<storage, read_write> states: array<vec4u>;

fn is_staged(input: u32) -> bool {
    return ((params.staged >> input) & 1u) != 0u;
}

// Four words of any input but K and V.
fn words_of(input: u32, at: vec4u) -> vec4u {
    let binding = (BINDINGS >> (3u * input)) & 7u;
    var words: vec4u;
    if binding == 3u {
        words = vec4(input_3[at.x], input_3[at.y], input_3[at.z], input_3[at.w]);
    } else if binding == 4u {
        words = vec4(input_4[at.x], input_4[at.y], input_4[at.z], input_4[at.w]);
    } else if binding == 5u {
        words = vec4(input_5[at.x], input_5[at.y], input_5[at.z], input_5[at.w]);
    } else if binding == 6u {
        words = vec4(input_6[at.x], input_6[at.y], input_6[at.z], input_6[at.w]);
    } else {
        let quad = at / 4u;
        let lane = at % 4u;
        words = vec4(
            states[quad.x][lane.x], states[quad.y][lane.y],
            states[quad.z][lane.z], states[quad.w][lane.w],
        );
    }
    return words;
}

fn word_of(input: u32, at: u32) -> u32 {
    return words_of(input, vec4(at)).x;
}

// The `index`th 16 bytes of Q, K or V.
fn fetch(tensor: u32, index: u32) -> vec4u {
    var words: vec4u;
    if tensor == K {
        words = k[index];
    } else if tensor == V {
        words = v[index];
    } else {
        words = words_of(Q, 4u * index + LANES_OF_QUAD);
    }
    return words;
}
