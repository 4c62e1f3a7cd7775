// Decode's entry point on a device with subgroups, and how its threads talk to each other.
// `baseline.wgsl` gives the same bits without them, so no result depends on a subgroup's size.

// The built-ins are arguments. In a struct, naga's HLSL would lack them, and Tint could not tell
// that some are the same for the whole workgroup.
@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(num_subgroups) subgroups: u32,
) {
    // Nothing promises that subgroups are full, or that the local index counts along them.
    let shuffles = size >= 4u && size * subgroups == THREADS;
    decode(group, select(index, subgroup * size + lane, shuffles), shuffles);
}

fn sum_over_neighbours(thread: u32, shuffles: bool, part: vec4f) -> vec4f {
    if !shuffles {
        return sum_through_memory(thread, part);
    }
    let pair = part + subgroupShuffleXor(part, 1u);
    return pair + subgroupShuffleXor(pair, 2u);
}

// Hides the ranks that another thread of the subgroup beats, which spares their atomics.
fn contenders(ranks: vec4u) -> vec4u {
    return select(vec4(HIDDEN), ranks, ranks == subgroupMax(ranks));
}
