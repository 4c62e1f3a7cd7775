// Replaces each entry of a key list that an earlier entry equals, so that a list is a set.
//
// A workgroup takes a copy of one list, and keeps a bit for each value in a window. Most lists have
// no repeat, and two passes in any order show that. Only the others are gone through in order.

struct Params {
    // The word where the first list starts.
    lists_at: u32,
    lists: u32,
    entries: u32,
    // No token sees a key of an entry from this one on.
    entries_end: u32,
}

@group(0) @binding(0) var<storage, read_write> words: array<u32>;

// With the rest, this is just within WebGPU's least workgroup memory.
const WINDOW_WORDS = 3960u;
const WINDOW = 32u * WINDOW_WORDS;
const NO_ENTRY = 0xffffffffu;

var<workgroup> bits: array<atomic<u32>, WINDOW_WORDS>;
var<workgroup> turn: array<u32, THREADS>;
// The first value of the last window that had a repeat.
var<workgroup> repeats_in: atomic<u32>;

fn is_marked(value: u32) -> bool {
    return (atomicLoad(&bits[value / 32u]) & (1u << (value % 32u))) != 0u;
}

// Sets a value's bit, and says whether it was set already.
fn mark(value: u32) -> bool {
    let bit = 1u << (value % 32u);
    return (atomicOr(&bits[value / 32u], bit) & bit) != 0u;
}

// Only the words that the list uses. Less `first`, a value outside the window is WINDOW or more.
fn clear(list: u32, first: u32, thread: u32) {
    for (var i = thread; i < params.entries; i += THREADS) {
        let value = words[list + i] - first;
        if value < WINDOW {
            atomicStore(&bits[value / 32u], 0u);
        }
    }
    workgroupBarrier(); // The words are clear.
}

fn has_repeats(list: u32, first: u32, thread: u32) -> bool {
    clear(list, first, thread);
    for (var i = thread; i < params.entries; i += THREADS) {
        let value = words[list + i] - first;
        if value < WINDOW && mark(value) {
            atomicStore(&repeats_in, first);
        }
    }
    return workgroupUniformLoad(&repeats_in) == first;
}

// A thread always takes the same entries, so no other reads one that it has replaced.
fn drop_repeats(list: u32, first: u32, thread: u32) {
    clear(list, first, thread);
    for (var start = 0u; start < params.entries; start += THREADS) {
        let i = start + thread;
        var value = WINDOW;
        if i < params.entries {
            value = words[list + i] - first;
        }
        turn[thread] = value;
        var is_repeat = value < WINDOW && is_marked(value);
        workgroupBarrier(); // The turn is whole, and the bits of earlier ones have been read.
        if value < WINDOW {
            for (var other = thread; other > 0u && !is_repeat; other--) {
                is_repeat = turn[other - 1u] == value;
            }
            _ = mark(value);
            if is_repeat {
                words[list + i] = NO_ENTRY;
            }
        }
        workgroupBarrier(); // The turn has been read, and its bits are set.
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if unfold(group) >= params.lists {
        return;
    }
    let list = params.lists_at + unfold(group) * params.entries;
    atomicStore(&repeats_in, NO_ENTRY);
    for (var first = 0u; first < params.entries_end; first += WINDOW) {
        if has_repeats(list, first, thread) {
            drop_repeats(list, first, thread);
        }
    }
}
