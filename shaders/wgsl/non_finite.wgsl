// Keeps an infinity or a NaN in V from the rows that do not see it.
//
// A hidden key's weight is zero, and zero times either is NaN. Rather than test every value, a
// workgroup tests the sums that it stores. If one is spoiled it makes a second pass with zeros in
// place of such values, which gives the other rows their usual bits, and then puts them in the
// states of the rows that see them.

var<workgroup> is_spoiled: atomic<u32>;
var<private> is_second_pass: bool;

// All threads ask this together. Before any pass but the first, it is a barrier.
fn needs_pass(passes: u32) -> bool {
    if passes == 0u {
        atomicStore(&is_spoiled, 0u);
        return true;
    }
    let spoiled = workgroupUniformLoad(&is_spoiled) != 0u;
    is_second_pass = spoiled;
    return spoiled && passes == 1u;
}

// An oct of V as this pass is to weigh it.
fn for_this_pass(values: mat2x4f) -> mat2x4f {
    if !is_second_pass {
        return values;
    }
    let low = bitcast<vec4u>(values[0]);
    let high = bitcast<vec4u>(values[1]);
    return mat2x4(
        bitcast<vec4f>(select(vec4(0u), low, is_finite(low))),
        bitcast<vec4f>(select(vec4(0u), high, is_finite(high))),
    );
}

// Stores a quad of a row's weighted values. A poisoned row is NaN whatever V holds.
fn store_values(row: u32, at: u32, values: vec4f) {
    let bits = bitcast<vec4u>(values);
    states[at] = bits;
    if !all(is_finite(bits)) && atomicLoad(&tops[row]) != POISONED {
        atomicStore(&is_spoiled, 1u);
    }
}

// Bit 0 stands for +inf, and bit 1 for -inf. A NaN counts as both.
fn infinities_in(values: vec4f) -> vec4u {
    let bits = bitcast<vec4u>(values);
    let found = select(1u + (bits >> vec4(31u)), vec4(3u), is_nan(bits));
    return select(found, vec4(0u), is_finite(bits));
}

fn put_infinities(at: u32, found: vec4u) {
    let infinite = vec4(INFINITY) | ((found >> vec4(1u)) << vec4(31u));
    let special = select(infinite, vec4(NAN), found == vec4(3u));
    states[at] = select(special, states[at], found == vec4(0u));
}

// All threads call this together, after the last pass. Each takes an oct of four rows at a time.
fn restore_non_finite(task: Task, thread: u32) {
    storageBarrier(); // The second pass has stored its states.
    let shares = select(0u, (task.item.rows + 3u) / 4u * V_OCTS, is_second_pass);
    for (var share = thread; share < shares; share += THREADS) {
        let quad = share / V_OCTS;
        let oct = share % V_OCTS;
        let rows = row_quad_of(task, quad);
        // Each row has a byte.
        var low = vec4(0u);
        var high = vec4(0u);
        for (var place = task.item.key_start; place < task.item.key_end; place++) {
            let sight = sight_of(task, rows, place);
            let seen_by = dot(vec4u(sight.visible), vec4(1u) << (8u * LANES_OF_QUAD));
            if seen_by != 0u {
                let values = load_as(V, head_of_key(task, V, place, sight.key, true), oct, false);
                low |= seen_by * infinities_in(values[0]);
                high |= seen_by * infinities_in(values[1]);
            }
        }
        for (var lane = 0u; lane < 4u; lane++) {
            let state = state_of(task, 4u * quad + lane);
            if state != NO_STATE {
                put_infinities(state + 2u * oct, (low >> vec4(8u * lane)) & vec4(3u));
                put_infinities(state + 2u * oct + 1u, (high >> vec4(8u * lane)) & vec4(3u));
            }
        }
    }
}
