// What the delta rule and its convolution share: their arguments, a workgroup's sequence, and loads
// and stores of four elements at any alignment. The host's side is `recurrent/launch.rs`.
//
// Each kernel declares `states`, the last binding.

struct Params {
    inputs: array<vec4u, 5>,
    output: vec4u,
    // The pool as sequences start from it, and as they save to it.
    start: vec4u,
    saved: vec4u,
    // With `is_alone`, these are the first four words of the only sequence, which saves once, at
    // its end. The table is then not read.
    alone: vec4u,
    is_alone: u32,
    first_item: u32,
    groups: u32,
    scale: f32,
}

@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read> input_0: array<u32>;
@group(0) @binding(2) var<storage, read> input_1: array<u32>;
@group(0) @binding(3) var<storage, read> input_2: array<u32>;
@group(0) @binding(4) var<storage, read> input_3: array<u32>;
@group(0) @binding(5) var<storage, read> input_4: array<u32>;
@group(0) @binding(6) var<storage, read_write> output: array<atomic<u32>>;

const ITEM_WORDS = 8u;
const NO_SLOT = 0xffffffffu;

// A sequence, and the first token of one of its tiles.
struct Item {
    row: u32,
    first_token: u32,
    tokens: u32,
    slot: u32,
    first_save: u32,
    saves: u32,
    start: u32,
}

fn item_at(index: u32) -> Item {
    if params.is_alone != 0u {
        let alone = params.alone;
        return Item(alone.x, alone.y, alone.z, alone.w, 0u, 1u, index * TILE);
    }
    // The table's first record is its count.
    let at = (1u + params.first_item + index) * ITEM_WORDS;
    return Item(
        table[at], table[at + 1u], table[at + 2u], table[at + 3u], table[at + 4u], table[at + 5u],
        table[at + 6u],
    );
}

struct Save {
    after: u32,
    slot: u32,
}

// Past the sequence's last save, it is one that never falls due.
fn save_of(item: Item, index: u32) -> Save {
    if index >= item.saves {
        return Save(item.tokens + 1u, NO_SLOT);
    }
    if params.is_alone != 0u {
        return Save(item.tokens, 0u);
    }
    let at = 2u * (item.first_save + index);
    return Save(table[at], table[at + 1u]);
}

// Four elements of an input, each in the low bits of a lane. `input` is a constant, and folds away.
fn load_elements(input: u32, addresses: vec4u) -> vec4u {
    let at = addresses / 4u;
    var words: vec4u;
    if input == 0u {
        words = vec4(input_0[at.x], input_0[at.y], input_0[at.z], input_0[at.w]);
    } else if input == 1u {
        words = vec4(input_1[at.x], input_1[at.y], input_1[at.z], input_1[at.w]);
    } else if input == 2u {
        words = vec4(input_2[at.x], input_2[at.y], input_2[at.z], input_2[at.w]);
    } else if input == 3u {
        words = vec4(input_3[at.x], input_3[at.y], input_3[at.z], input_3[at.w]);
    } else {
        words = vec4(input_4[at.x], input_4[at.y], input_4[at.z], input_4[at.w]);
    }
    return from_words(words, addresses);
}

// Writes the first `count` of `values`. Half a word may be another's, and is kept.
fn store_outputs(addresses: vec4u, count: u32, values: vec4f) {
    let bits = narrow(TYPE, bitcast<vec4u>(values));
    let fill_two_words = count == 4u && addresses.x % 4u == 0u && addresses.w == addresses.x + 6u;
    if TYPE.bytes == 2u && fill_two_words {
        atomicStore(&output[addresses.x / 4u], bits.x | (bits.y << 16u));
        atomicStore(&output[addresses.z / 4u], bits.z | (bits.w << 16u));
        return;
    }
    for (var i = 0u; i < 4u; i++) {
        let at = addresses[i];
        if i < count && TYPE.bytes == 4u {
            atomicStore(&output[at / 4u], bits[i]);
        } else if i < count {
            atomicAnd(&output[at / 4u], 0xffff0000u >> (at % 4u * 8u));
            atomicOr(&output[at / 4u], bits[i] << (at % 4u * 8u));
        }
    }
}
