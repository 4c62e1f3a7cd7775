// Which rows see which keys, and so which keys and whole tiles need not be read.
//
// Threads look before anything is loaded, and mark what their rows see. A mark is the place of its
// key, so the marks of earlier tiles never need clearing.

// Whether anything but the ends of an item can hide a key from all its rows.
const SPARSE = RANGES || LISTED || MASK || BIAS;

// A mark for each key of the tile.
var<workgroup> seen_keys: array<atomic<u32>, select(1u, KEYS, SPARSE)>;
// The first place of the last tile in which anything was seen.
var<workgroup> seen_tile: atomic<u32>;

// A barrier must follow, before any thread looks.
fn clear_marks(thread: u32) {
    if SPARSE {
        for (var key = thread; key < KEYS; key += THREADS) {
            atomicStore(&seen_keys[key], NO_KEY);
        }
        atomicStore(&seen_tile, NO_KEY);
    }
}

// What looking and scoring need to know of four consecutive rows, one to a lane.
struct RowQuad {
    key_start: vec4u,
    key_end: vec4u,
    gaps_at: vec4u,
    gaps: vec4u,
    nearest_key: vec4u,
    slope: vec4f,
    mask_address: vec4u,
    bias_address: vec4u,
}

fn row_quad_of(task: Task, quad: u32) -> RowQuad {
    var rows: RowQuad;
    var heads: vec4u;
    for (var lane = 0u; lane < 4u; lane++) {
        let row = row_of(task, 4u * quad + lane);
        let token = token_at(row.token);
        rows.key_start[lane] = token.key_start;
        rows.key_end[lane] = token.key_end;
        rows.gaps_at[lane] = token.gaps_at;
        rows.gaps[lane] = token.gaps;
        rows.nearest_key[lane] = token.nearest_key;
        rows.mask_address[lane] = row_address(MASKS, row);
        rows.bias_address[lane] = row_address(BIASES, row);
        heads[lane] = row.index.z;
    }
    if ALIBI {
        rows.slope = bitcast<vec4f>(words_of(SLOPES, params.placements[SLOPES].x / 4u + heads));
    }
    return rows;
}

// A key is in a gap if an odd number of the gaps' sorted bounds are at or below it.
fn is_in_gap(rows: RowQuad, key: u32) -> vec4<bool> {
    var low = vec4(0u);
    var high = 2u * rows.gaps;
    while any(low < high) {
        let is_open = low < high;
        let middle = (low + high) / 2u;
        let at = select(vec4(0u), rows.gaps_at + middle, is_open);
        let is_passed = vec4(work[at.x], work[at.y], work[at.z], work[at.w]) <= vec4(key);
        low = select(low, middle + 1u, is_open & is_passed);
        high = select(middle, high, is_passed);
    }
    return low % 2u == vec4(1u);
}

fn bias_of(rows: RowQuad, key: u32) -> vec4u {
    return words_of(BIASES, rows.bias_address / 4u + key);
}

struct Sight {
    // It is a valid key even if no row sees it.
    key: u32,
    visible: vec4<bool>,
}

fn sight_of(task: Task, rows: RowQuad, place: u32) -> Sight {
    let found = key_at(task, place);
    let key = or_first_key(task, found);
    var visible = (vec4(found) >= rows.key_start) & (vec4(found) < rows.key_end);
    if RANGES {
        visible &= !is_in_gap(rows, key);
    }
    if MASK {
        let addresses = rows.mask_address + key;
        let bytes = from_words(words_of(MASKS, addresses / 4u), addresses);
        visible &= (bytes & vec4(0xffu)) != vec4(0u);
    }
    if BIAS {
        visible &= bias_of(rows, key) != vec4(NEGATIVE_INFINITY);
    }
    return Sight(key, visible);
}

// Looks at the `index`th key of a tile. A barrier must lie between this and reading earlier marks.
fn look_at(task: Task, rows: RowQuad, first_key: u32, index: u32) -> Sight {
    let sight = sight_of(task, rows, first_key + index);
    if SPARSE && any(sight.visible) {
        atomicStore(&seen_keys[index], first_key + index);
        atomicStore(&seen_tile, first_key);
    }
    return sight;
}

// All threads ask this together, after looking. It is a barrier, after which the marks are whole.
fn is_tile_seen(first_key: u32) -> bool {
    if SPARSE {
        return workgroupUniformLoad(&seen_tile) == first_key;
    }
    return true;
}

// The tile before the next that is worth a look, after one in which nothing was seen. Looking at
// every tile between few and distant ranges would cost as much as the sequence is long.
fn last_hidden_tile(task: Task, first_key: u32) -> u32 {
    let after = first_key + KEYS;
    if !RANGES || LISTED || after >= task.item.key_end {
        return first_key;
    }
    var next = task.item.key_end;
    let tokens = (task.item.first_head + task.item.rows + GROUP - 1u) / GROUP;
    for (var i = 0u; i < tokens; i++) {
        next = min(next, first_seen_from(token_at(task.item.first_token + i), after));
    }
    return first_key + (next - after) / KEYS * KEYS;
}

// The first key from `key` on that a token sees by position, or NO_KEY.
fn first_seen_from(token: Token, key: u32) -> u32 {
    var low = 0u;
    var high = token.gaps;
    while low < high {
        let middle = (low + high) / 2u;
        let is_passed = range_of(token, middle).y <= key;
        low = select(low, middle + 1u, is_passed);
        high = select(middle, high, is_passed);
    }
    let keys = range_of(token, low);
    return select(NO_KEY, max(keys.x, key), key < keys.y);
}

fn is_key_seen(task: Task, place: u32) -> bool {
    return !SPARSE || atomicLoad(&seen_keys[(task.item.origin + place) % KEYS]) == place;
}
