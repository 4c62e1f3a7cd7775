// Copies part of a tensor that no one binding holds to a stage, where its rows lie end to end.
//
// It runs once for each window of the tensor. A thread owns one word of the stage, and fills in
// those of its bytes that lie in this window.

struct Params {
    source: WidePlacement,
    // Rows along the second and third axes, the words of each in the stage, and the threads.
    shape: vec4u,
    source_end: u32,
    // Zero unless the second axis counts keys of a paged cache, from `first_key`.
    page_size: u32,
    first_key: u32,
    page_table_at: u32,
}

@group(0) @binding(0) var<storage, read> work: array<u32>;
@group(0) @binding(1) var<storage, read> source: array<u32>;
@group(0) @binding(2) var<storage, read_write> staged: array<u32>;

fn source_index(row: u32) -> vec3u {
    let outer = row / params.shape.y;
    let index = vec3(outer / params.shape.x, outer % params.shape.x, row % params.shape.y);
    if params.page_size == 0u {
        return index;
    }
    let key = params.first_key + index.y;
    let page = work[params.page_table_at + key / params.page_size];
    return vec3(page, key % params.page_size, index.z);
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
    let row = wide_address_of(params.source, source_index(thread / params.shape.z));
    let address = wide_add(vec2(row.x & ~3u, row.y), vec2(thread % params.shape.z * 4u, 0u));
    let shift = row.x % 4u * 8u;
    var found = word_and_mask(address) >> vec2(shift);
    if shift != 0u {
        found |= word_and_mask(wide_add(address, vec2(4u, 0u))) << vec2(32u - shift);
    }
    if found.y != 0u {
        staged[thread] = (staged[thread] & ~found.y) | found.x;
    }
}
