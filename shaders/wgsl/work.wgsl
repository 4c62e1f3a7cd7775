// The work list of one wave, and the softmax states that its kernels hand on.
//
// The list holds tokens, then page tables, then items. The host's records are in `work.rs`.

@group(0) @binding(0) var<storage, read> work: array<u32>;

const TOKEN_WORDS = 8u;
const ITEM_WORDS = 10u;

// A quad is four elements of a row, and an oct is eight. Rows are padded with zeros to whole octs.
const V_OCTS = (V_DIM + 7u) / 8u;
const V_QUADS = 2u * V_OCTS;

// A state is a row's weighted values, then a quad with the sum of its weights and its top rank.
const STATE_QUADS = V_QUADS + 1u;

struct Token {
    row: u32,
    index: u32,
    key_start: u32,
    key_end: u32,
    nearest_key: u32,
    // How far the token stands from its nearest key.
    gap: f32,
    // It has one slot for each split of the keys that it sees, and each slot has a state a head.
    first_slot: u32,
    slots: u32,
}

fn token_at(index: u32) -> Token {
    let at = index * TOKEN_WORDS;
    return Token(
        work[at], work[at + 1u], work[at + 2u], work[at + 3u],
        work[at + 4u], bitcast<f32>(work[at + 5u]), work[at + 6u], work[at + 7u],
    );
}

// A tile of rows and a split of the keys. Rows run over a group's heads first, then over tokens.
struct Item {
    first_token: u32,
    // The first row's place in its group of heads.
    first_member: u32,
    rows: u32,
    key_start: u32,
    key_end: u32,
    split_keys: u32,
    // The first token's place in Q.
    query_row: u32,
    query_index: u32,
    // Key 0's place in K and V. With a cache, the index is that of its page among the tables.
    key_row: u32,
    key_index: u32,
}

fn item_at(at: u32) -> Item {
    return Item(
        work[at], work[at + 1u], work[at + 2u], work[at + 3u], work[at + 4u],
        work[at + 5u], work[at + 6u], work[at + 7u], work[at + 8u], work[at + 9u],
    );
}

fn state_index(slot: u32, head: u32) -> u32 {
    return (slot * Q_HEADS + head) * STATE_QUADS;
}
