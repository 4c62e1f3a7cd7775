// Copies part of a tensor that has no binding to a stage, where its rows lie end to end.
//
// It runs once for each window of the tensor. A thread owns one word of the stage, and fills in
// those of its bytes that lie in this window.

struct Params {
    source: WidePlacement,
    // Rows along the second and third axes, the words of each in the stage, and the threads.
    shape: vec4u,
    // The index of the stage's first row, and the word where that row goes.
    first: vec4u,
    lists: vec4u,
    source_end: u32,
    gather: u32,
    // The byte where the slots start, or an item's `key_index`.
    table_at: u32,
    key_row: u32,
    page_size: u32,
    index_block: u32,
}

@group(0) @binding(1) var<storage, read> source: array<u32>;
@group(0) @binding(2) var<storage, read> lists: array<u32>;
@group(0) @binding(3) var<storage, read_write> staged: array<u32>;

// What the stage's first two axes count, if not what the tensor's do. `stage.rs` has the same.
const BY_SLOT = 1u;
const BY_TOKEN = 2u;
const BY_KEY = 3u;
const BY_LIST = 4u;

// The key at a place in a token's list for a head.
fn key_in_list(index: vec3u) -> u32 {
    let token = token_at(index.x);
    let list = address_of(params.lists, vec3(0u, index.x, index.z)) / 4u;
    let entry = lists[list + index.y / params.index_block];
    return listed_key(entry, index.y, params.index_block, vec2(token.key_start, token.key_end));
}

// A row's first two indices in the tensor. The first is NO_KEY or more if there is no such row.
fn source_row(index: vec3u) -> vec2u {
    if params.gather == BY_SLOT {
        let at = (params.table_at + 8u * index.y) / 4u;
        return vec2(work[at], work[at + 1u]);
    }
    if params.gather == BY_TOKEN {
        let token = token_at(index.y);
        return vec2(token.row, token.index);
    }
    if params.gather == BY_KEY || params.gather == BY_LIST {
        var key = index.y;
        if params.gather == BY_LIST {
            key = key_in_list(index);
        }
        if key == NO_KEY {
            return vec2(NO_KEY);
        }
        return locate_key(params.key_row, params.table_at, params.page_size, key);
    }
    return index.xy;
}

// The word at an aligned address and a full mask, or zeros if it is outside the window.
fn word_and_mask(address: vec2u) -> vec2u {
    if address.y != 0u || address.x >= params.source_end {
        return vec2(0u);
    }
    return vec2(source[address.x / 4u], 0xffffffffu);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) local: u32) {
    let thread = unfold(group) * THREADS + local;
    if thread >= params.shape.w {
        return;
    }
    let inner = thread / params.shape.z;
    let outer = inner / params.shape.y;
    let index = params.first.xyz
        + vec3(outer / params.shape.x, outer % params.shape.x, inner % params.shape.y);
    let found_row = source_row(index);
    if found_row.x >= NO_KEY {
        return;
    }
    let row = wide_address_of(params.source, vec3(found_row, index.z));
    let address = wide_add(vec2(row.x & ~3u, row.y), vec2(thread % params.shape.z * 4u, 0u));
    let shift = row.x % 4u * 8u;
    var found = word_and_mask(address) >> vec2(shift);
    if shift != 0u {
        found |= word_and_mask(wide_add(address, vec2(4u, 0u))) << vec2(32u - shift);
    }
    if found.y != 0u {
        let at = params.first.w + thread;
        staged[at] = (staged[at] & ~found.y) | found.x;
    }
}
