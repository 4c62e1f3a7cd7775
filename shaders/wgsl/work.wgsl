// The work list of one wave, and the softmax states that its kernels hand on.
//
// The list holds tokens, then items, then tables. The host's records are in `records.rs`.

@group(0) @binding(0) var<storage, read> work: array<u32>;

const TOKEN_WORDS = 10u;
const ITEM_WORDS = 9u;

// A quad is four elements of a row, and an oct is eight. Rows are padded with zeros to whole octs.
const V_OCTS = (V_DIM + 7u) / 8u;
const V_QUADS = 2u * V_OCTS;

// A state is a row's weighted values, then a quad with the sum of its weights and its top rank.
const STATE_QUADS = V_QUADS + 1u;

const NO_KEY = 0x80000000u;

struct Token {
    row: u32,
    index: u32,
    // By position it sees these keys, but for `gaps` pairs of a start and an end at `gaps_at`.
    key_start: u32,
    key_end: u32,
    gaps_at: u32,
    gaps: u32,
    nearest_key: u32,
    // How far the token stands from its nearest key.
    distance: f32,
    // It has one slot for each split that holds any of its keys, and each slot has a state a head.
    first_slot: u32,
    slots: u32,
}

fn token_at(index: u32) -> Token {
    let at = index * TOKEN_WORDS;
    return Token(
        work[at], work[at + 1u], work[at + 2u], work[at + 3u], work[at + 4u], work[at + 5u],
        work[at + 6u], bitcast<f32>(work[at + 7u]), work[at + 8u], work[at + 9u],
    );
}

// The start and the end of the token's keys between gaps `index - 1` and `index`.
fn range_of(token: Token, index: u32) -> vec2u {
    var keys = vec2(token.key_start, token.key_end);
    if index > 0u {
        keys.x = work[token.gaps_at + 2u * index - 1u];
    }
    if index < token.gaps {
        keys.y = work[token.gaps_at + 2u * index];
    }
    return keys;
}

// A tile of rows and a split of the keys. Rows run over a group's heads first, then over tokens.
struct Item {
    first_token: u32,
    // The first row's place in its group of heads.
    first_head: u32,
    rows: u32,
    // With key lists, these count places in the token's list.
    key_start: u32,
    key_end: u32,
    // Splits and tiles start where a key plus this is a multiple of their length.
    origin: u32,
    split_shift: u32,
    // Key 0's place in K and V. With a cache, the index is that of its page in the work list.
    key_row: u32,
    key_index: u32,
}

fn item_at(at: u32) -> Item {
    return Item(
        work[at], work[at + 1u], work[at + 2u], work[at + 3u], work[at + 4u],
        work[at + 5u], work[at + 6u], work[at + 7u], work[at + 8u],
    );
}

fn split_of(item: Item, key: u32) -> u32 {
    return (item.origin + key) >> item.split_shift;
}

// A key's first two indices in K and V. `page_size` is zero without a cache.
fn locate_key(key_row: u32, key_index: u32, page_size: u32, key: u32) -> vec2u {
    if page_size == 0u {
        return vec2(key_row, key_index + key);
    }
    return vec2(work[key_index + key / page_size], key % page_size);
}

// The key that a list's `entry` puts at `place`, or NO_KEY unless it is among `keys`. Nothing has
// checked the entry. A negative one counts here as too large.
fn listed_key(entry: u32, place: u32, index_block: u32, keys: vec2u) -> u32 {
    let key = entry * index_block + place % index_block;
    return select(NO_KEY, key, entry <= keys.y / index_block && key >= keys.x && key < keys.y);
}

fn state_index(slot: u32, head: u32) -> u32 {
    return (slot * Q_HEADS + head) * STATE_QUADS;
}
