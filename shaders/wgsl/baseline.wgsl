// Decode's entry point on a device without subgroups, and how its threads talk to each other.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    decode(group, thread, false);
}

fn sum_over_neighbours(thread: u32, shuffles: bool, part: vec4f) -> vec4f {
    return sum_through_memory(thread, part);
}

fn contenders(ranks: vec4u) -> vec4u {
    return ranks;
}
