// Joins softmax states in order, given the highest of their tops.
//
// They are summed in blocks, so that thousands of light states do not vanish beside a heavy one.
// An empty state is not even counted, so it changes no bit, whatever its values hold.

const STATES_IN_BLOCK = 64u;

// The top rank, then four weighted values and the sum of the weights, both relative to that top.
struct State {
    top: u32,
    values: vec4f,
    sum: f32,
}

struct Join {
    total: State,
    block: State,
    states: u32,
}

fn start_join(top: u32) -> Join {
    let nothing = State(top, vec4(0.0), 0.0);
    return Join(nothing, nothing, 0u);
}

fn end_join(join: Join) -> State {
    let values = join.total.values + join.block.values;
    return State(join.total.top, values, join.total.sum + join.block.sum);
}

fn add_state(join: ptr<function, Join>, state: State) {
    if state.top == HIDDEN {
        return;
    }
    let block = (*join).block;
    let weight = weight_of(vec4(state.top), vec4(block.top));
    (*join).block.values = fma(weight, state.values, block.values);
    (*join).block.sum = fma(weight.x, state.sum, block.sum);
    (*join).states++;
    if (*join).states % STATES_IN_BLOCK == 0u {
        (*join).total = end_join(*join);
        (*join).block = State(block.top, vec4(0.0), 0.0);
    }
}
