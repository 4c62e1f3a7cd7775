// How decode's threads talk to each other on a device with subgroups. `baseline.wgsl` gives the
// same bits without them, so no result depends on a subgroup's size.

struct Invocation {
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) subgroup_size: u32,
    @builtin(num_subgroups) subgroups: u32,
}

// Nothing promises that subgroups are full. The answer is the same for the whole workgroup.
fn can_shuffle(invocation: Invocation) -> bool {
    let size = invocation.subgroup_size;
    return size >= 4u && size * invocation.subgroups == THREADS;
}

// Numbers the threads by subgroup, since nothing promises that the local index does.
fn thread_of(invocation: Invocation) -> u32 {
    let by_subgroup = invocation.subgroup * invocation.subgroup_size + invocation.lane;
    return select(invocation.index, by_subgroup, can_shuffle(invocation));
}

fn sum_over_neighbours(invocation: Invocation, part: vec4f) -> vec4f {
    if !can_shuffle(invocation) {
        return sum_through_memory(invocation.index, part);
    }
    let pair = part + subgroupShuffleXor(part, 1u);
    return pair + subgroupShuffleXor(pair, 2u);
}

// Hides the ranks that another thread of the subgroup beats, which spares their atomics.
fn contenders(ranks: vec4u) -> vec4u {
    return select(vec4(HIDDEN), ranks, ranks == subgroupMax(ranks));
}
