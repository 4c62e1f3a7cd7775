// The causal convolution. A thread takes four channels through a TILE of a sequence's tokens, with
// its weights and its last inputs in registers.
//
// Only a sequence's first tile reaches back to its state. So that tile also makes all the saves,
// and no state is written that another thread has yet to read.

const X = 0u;
const WEIGHTS = 1u;
const BIASES = 2u;

@group(0) @binding(7) var<storage, read_write> states: array<atomic<u32>>;

const HISTORY = WIDTH - 1u;
const STRIPS = (CHANNELS + 4u * THREADS - 1u) / (4u * THREADS);
const_assert TILE >= HISTORY;

struct Task {
    item: Item,
    first_channel: u32,
}

// The addresses of this thread's channels. Past the last, it stands in.
fn channels_at(task: Task, placement: vec4u, index: vec2u) -> vec4u {
    let channels = min(task.first_channel + LANES_OF_QUAD, vec4(CHANNELS - 1u));
    return address_of(placement, vec3(index, 0u)) + channels * placement.w;
}

fn load(task: Task, input: u32, index: vec2u) -> vec4u {
    return load_elements(input, channels_at(task, params.inputs[input], index));
}

fn values_of(elements: vec4u) -> vec4f {
    return bitcast<vec4f>(widen(TYPE, elements));
}

// The elements at a place in the state and the tokens, as one run.
fn elements_at(task: Task, place: u32) -> vec4u {
    let item = task.item;
    if place >= HISTORY {
        return load(task, X, vec2(item.row, item.first_token + place - HISTORY));
    }
    if item.slot == NO_SLOT {
        return vec4(0u);
    }
    let addresses = channels_at(task, params.start, vec2(item.slot, place));
    let at = addresses / 4u;
    let words = vec4(
        atomicLoad(&states[at.x]), atomicLoad(&states[at.y]),
        atomicLoad(&states[at.z]), atomicLoad(&states[at.w]),
    );
    return from_words(words, addresses);
}

// y / (1 + e^-y), from e^-|y|, which cannot overflow.
fn silu(y: vec4f) -> vec4f {
    let small = exp(-abs(tamed(bitcast<vec4u>(y))));
    return select(y, y * small, y < vec4(0.0)) / (1.0 + small);
}

fn convolve(task: Task) {
    let item = task.item;
    var weights: array<vec4f, WIDTH>;
    var window: array<vec4f, WIDTH>;
    for (var tap = 0u; tap < WIDTH; tap++) {
        weights[tap] = values_of(load(task, WEIGHTS, vec2(0u, tap)));
    }
    for (var tap = 1u; tap < WIDTH; tap++) {
        window[tap] = values_of(elements_at(task, item.start + tap - 1u));
    }
    var bias = vec4(0.0);
    if HAS_BIAS {
        bias = values_of(load(task, BIASES, vec2(0u)));
    }
    for (var token = item.start; token < min(item.start + TILE, item.tokens); token++) {
        let index = vec2(item.row, item.first_token + token);
        for (var tap = 1u; tap < WIDTH; tap++) {
            window[tap - 1u] = window[tap];
        }
        window[HISTORY] = values_of(load(task, X, index));
        var y = bias;
        for (var tap = 0u; tap < WIDTH; tap++) {
            y = fma(window[tap], weights[tap], y);
        }
        if HAS_SILU {
            y = silu(y);
        }
        let count = min(CHANNELS - task.first_channel, 4u);
        store_outputs(channels_at(task, params.output, index), count, y);
    }
}

fn store_state(task: Task, addresses: vec4u, elements: vec4u) {
    for (var i = 0u; i < 4u && task.first_channel + i < CHANNELS; i++) {
        let at = addresses[i] / 4u;
        let shift = addresses[i] % 4u * 8u;
        if TYPE.bytes == 4u {
            atomicStore(&states[at], elements[i]);
        } else {
            atomicAnd(&states[at], 0xffff0000u >> shift);
            atomicOr(&states[at], (elements[i] & 0xffffu) << shift);
        }
    }
}

// One save may replace the state that the others read, so it comes last. It moves each input to an
// earlier place, which it has read by then.
fn save_all(task: Task) {
    for (var turn = 0u; turn < 2u * task.item.saves; turn++) {
        let save = save_of(task.item, turn % task.item.saves);
        if (save.slot == task.item.slot) == (turn >= task.item.saves) {
            for (var place = 0u; place < HISTORY; place++) {
                let addresses = channels_at(task, params.saved, vec2(save.slot, place));
                store_state(task, addresses, elements_at(task, save.after + place));
            }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = unfold(group);
    let first_channel = 4u * (index % STRIPS * THREADS + thread);
    if index >= params.groups || first_channel >= CHANNELS {
        return;
    }
    let task = Task(item_at(index / STRIPS), first_channel);
    if task.item.tokens > 0u {
        convolve(task);
    }
    if task.item.start == 0u {
        save_all(task);
    }
}
