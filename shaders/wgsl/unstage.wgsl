// Copies a stage to part of a tensor that has no binding. A thread makes one word of the tensor.

struct Params {
    output: WidePlacement,
    staged: vec4u,
    // Rows along the third axis, the elements of each, and an element's bytes.
    shape: vec3u,
    output_end: u32,
    row_threads: u32,
    threads: u32,
}

@group(0) @binding(0) var<storage, read> staged: array<u32>;
@group(0) @binding(1) var<storage, read_write> output: array<atomic<u32>>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) local: u32) {
    let thread = unfold(group) * THREADS + local;
    if thread >= params.threads {
        return;
    }
    let row = thread / params.row_threads;
    let index = vec3(0u, row / params.shape.x, row % params.shape.x);
    let bytes = params.shape.z;
    let word = output_word(output_row(index), thread % params.row_threads, bytes, params.shape.y);
    if word.exists {
        let addresses = address_of(params.staged, index) + word.columns * bytes;
        let at = addresses / 4u;
        let words = vec4(staged[at.x], staged[at.y], staged[at.z], staged[at.w]);
        store_word(word, from_words(words, addresses));
    }
}
