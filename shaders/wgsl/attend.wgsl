// What a workgroup of prefill or decode works on: its item, its rows and its keys.
//
// It takes one item of the work list and one KV head, and leaves a state for each row.

const K_OCTS = (K_DIM + 7u) / 8u;
const K_QUADS = 2u * K_OCTS;
const ROW_QUADS = (ROWS + 3u) / 4u;

struct Task {
    item: Item,
    kv_head: u32,
    // Without key lists these are the item's keys. With them, they are its token's.
    keys: vec2u,
    // The word where the token's list starts.
    list_at: u32,
}

fn has_task(group: vec3u) -> bool {
    return unfold(group) < params.groups;
}

fn task_of(group: vec3u) -> Task {
    let index = params.first_group + unfold(group);
    // With static shapes, the items follow room for a fixed number of tokens.
    let items_at = select(params.items_at, TOKEN_CAPACITY * TOKEN_WORDS, TOKEN_CAPACITY != 0u);
    let item = item_at(items_at + (params.first_item + index / params.kv_heads) * ITEM_WORDS);
    let kv_head = params.first_kv_head + index % params.kv_heads;
    var task = Task(item, kv_head, vec2(item.key_start, item.key_end), 0u);
    if LISTED {
        let token = token_at(item.first_token);
        let list = Row(item.first_token, vec3(token.row, token.index, kv_head));
        task.item.key_end = min(item.key_end, params.list_places);
        task.keys = vec2(token.key_start, token.key_end);
        task.list_at = row_address(LISTS, list) / 4u;
    }
    return task;
}

// Tiles start at fixed positions, so a row meets the same ones whichever rows are beside it. The
// first may thus start before key 0, where the index wraps.
fn first_tile(task: Task) -> u32 {
    return task.item.key_start - (task.item.origin + task.item.key_start) % KEYS;
}

fn has_tile(task: Task, first_key: u32) -> bool {
    return bitcast<i32>(first_key) < i32(task.item.key_end);
}

struct Row {
    token: u32,
    // Its row, token and head in Q, the mask and the bias.
    index: vec3u,
}

// Rows past the item's last repeat it, so that every address is valid. They are never stored.
fn row_of(task: Task, row: u32) -> Row {
    let member = task.item.first_head + min(row, task.item.rows - 1u);
    let index = task.item.first_token + member / GROUP;
    let token = token_at(index);
    return Row(index, vec3(token.row, token.index, task.kv_head * GROUP + member % GROUP));
}

fn row_address(input: u32, row: Row) -> u32 {
    let index = select(row.index, vec3(0u, row.token, row.index.z), is_staged(input));
    return address_of(params.placements[input], index);
}

// The key at a place in the item, or NO_KEY. Without key lists, a place is a key's own index.
fn key_at(task: Task, place: u32) -> u32 {
    let is_in_item = place >= task.item.key_start && place < task.item.key_end;
    var key = select(NO_KEY, place, is_in_item);
    if LISTED && is_in_item {
        let entry = word_of(LISTS, task.list_at + place / INDEX_BLOCK);
        key = listed_key(entry, place, INDEX_BLOCK, task.keys);
    }
    return key;
}

// The first key stands in for a missing one, so that memory which no query sees is never read.
fn or_first_key(task: Task, key: u32) -> u32 {
    return select(key, task.keys.x, key == NO_KEY);
}

// Where a key's head lies in K or V, and its scales.
struct KeyHead {
    addresses: vec2u,
    // If not, it counts as zeros, and the binding's first bytes are read in its place.
    is_seen: bool,
}

fn head_of_key(task: Task, tensor: u32, place: u32, key: u32, is_seen: bool) -> KeyHead {
    let item = task.item;
    let scales = scales_of(tensor);
    let in_place = vec3(locate_key(item.key_row, item.key_index, PAGE_SIZE, key), task.kv_head);
    let in_stage = vec3(select(vec2(0u, key), vec2(item.first_token, place), LISTED), task.kv_head);
    let addresses = vec2(
        address_of(params.placements[tensor], select(in_place, in_stage, is_staged(tensor))),
        address_of(params.placements[scales], select(in_place, in_stage, is_staged(scales))),
    );
    return KeyHead(select(vec2(0u), addresses, is_seen), is_seen);
}

fn head_at(task: Task, tensor: u32, place: u32) -> KeyHead {
    let key = or_first_key(task, key_at(task, place));
    return head_of_key(task, tensor, place, key, is_key_seen(task, place));
}

fn scales_of(tensor: u32) -> u32 {
    return select(K_SCALES, V_SCALES, tensor == V);
}

fn stored_of(tensor: u32) -> Stored {
    if tensor == V {
        return V_STORED;
    }
    return K_STORED;
}

fn is_aligned(tensor: u32) -> bool {
    return has_aligned_octs(tensor, stored_of(tensor).dtype);
}

// An oct of K or V. A caller that makes several loads branches once on `is_aligned(tensor)`.
fn load_as(tensor: u32, key: KeyHead, oct: u32, aligned: bool) -> mat2x4f {
    let head = Head(Start(key.addresses.x, aligned), key.addresses.y);
    let loaded = load_head(tensor, scales_of(tensor), stored_of(tensor), head, oct);
    let zeros = vec4(0.0);
    return mat2x4(select(zeros, loaded[0], key.is_seen), select(zeros, loaded[1], key.is_seen));
}

fn load(tensor: u32, key: KeyHead, oct: u32) -> mat2x4f {
    if is_aligned(tensor) {
        return load_as(tensor, key, oct, true);
    }
    return load_as(tensor, key, oct, false);
}
