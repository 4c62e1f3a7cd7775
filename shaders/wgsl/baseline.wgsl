// How decode's threads talk to each other on a device without subgroups.

struct Invocation {
    @builtin(local_invocation_index) index: u32,
}

fn thread_of(invocation: Invocation) -> u32 {
    return invocation.index;
}

fn sum_over_neighbours(invocation: Invocation, part: vec4f) -> vec4f {
    return sum_through_memory(invocation.index, part);
}

fn contenders(ranks: vec4u) -> vec4u {
    return ranks;
}
