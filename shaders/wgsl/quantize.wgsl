// Writes new keys or values to a cache with scales. A thread makes one block, or one scale's group.
//
// Scales that lie in a tensor of their own are written by a second launch, which finds them again.

const GROUP_LEN = K_DIM / K_GROUPS;
const GROUP_BYTES = K_STORED_LEN / K_GROUPS;

// The f32 bits of values of the thread's group, in any head.
fn group_values(share: Share, head: u32, columns: vec4u) -> vec4u {
    return new_values(share.token, head, share.part * GROUP_LEN + columns);
}

// The bits of the group's first value of the largest magnitude. A NaN is larger than any, so that
// it reaches the scale.
fn extreme_of(share: Share) -> u32 {
    let own_head = vec2(share.index.z, share.index.z + 1u);
    let heads = select(own_head, vec2(0u, Q_HEADS), params.groups_span_heads != 0u);
    var extreme = 0u;
    for (var head = heads.x; head < heads.y; head++) {
        for (var column = 0u; column < GROUP_LEN; column += 4u) {
            let bits = group_values(share, head, min(column + LANES_OF_QUAD, vec4(GROUP_LEN - 1u)));
            for (var lane = 0u; lane < 4u; lane++) {
                let is_larger = (bits[lane] & ~SIGN) > (extreme & ~SIGN);
                extreme = select(extreme, bits[lane], is_larger);
            }
        }
    }
    return extreme;
}

// The bits of the group's scale, before a block rounds it to f16. A block's saturates.
fn scale_of(share: Share) -> u32 {
    if params.scales_are_given != 0u {
        let in_stage = vec3(0u, share.token, share.index.z);
        let index = select(share.index, in_stage, params.scales_are_staged != 0u);
        return given_scales[address_of(params.given_scales, index) / 4u + share.part];
    }
    let extreme = extreme_of(share);
    var fraction: vec2u;
    switch K_FORMAT {
        case SCALED: { fraction = vec2(extreme & ~SIGN, K_LARGEST_BITS); }
        case Q8_0: { fraction = vec2(extreme & ~SIGN, bitcast<u32>(127.0f)); }
        case Q4_0: { fraction = vec2(extreme, bitcast<u32>(-8.0f)); }
        // WGSL demands this arm. No format reaches it.
        default: {}
    }
    let scale = divide(fraction.xxxx, fraction.yyyy);
    let held = min(scale & vec4(~SIGN), vec4(bitcast<u32>(65504.0f))) | (scale & vec4(SIGN));
    return select(held.x, scale.x, K_FORMAT == SCALED || is_nan(scale).x);
}

fn q8_0_quants(values: vec4u, factor: vec4u) -> vec4u {
    let scaled = tamed(multiply(values, factor));
    let whole = trunc(scaled);
    return to_i8(whole + select(vec4(0.0), sign(scaled), abs(scaled - whole) >= vec4(0.5)));
}

fn q4_0_quants(values: vec4u, factor: vec4u) -> vec4u {
    let scaled = multiply(values, factor);
    let quants = vec4u(clamp(tamed(scaled) + 8.5, vec4(0.0), vec4(15.0)));
    // A block with a NaN has the codes of zeros, which `tamed` gives.
    return select(quants, vec4(0u), is_nan(scaled) & !is_nan(factor));
}

// Four of the group's stored bytes. `factor` is one over the scale, or zero if that is.
fn group_bytes(share: Share, bytes: vec4u, scale: vec4u, factor: vec4u) -> vec4u {
    let head = share.index.z;
    // A block has its scale in two bytes, and then its quants.
    let is_scale = bytes < vec4(2u);
    let scale_bytes = select(narrow(F16, scale), vec4(0x7e00u), is_nan(scale)) >> (bytes % 2u * 8u);
    let columns = max(bytes, vec4(2u)) - 2u;
    var stored: vec4u;
    switch K_FORMAT {
        case SCALED: {
            let elements = narrow(K_TYPE, divide(group_values(share, head, bytes), scale));
            stored = select(elements, vec4(0u), is_zero(scale));
        }
        case Q8_0: {
            let quants = q8_0_quants(group_values(share, head, columns), factor);
            stored = select(quants, scale_bytes, is_scale);
        }
        case Q4_0: {
            let low = q4_0_quants(group_values(share, head, columns), factor);
            let high = q4_0_quants(group_values(share, head, columns + BLOCK_LEN / 2u), factor);
            stored = select(low | (high << vec4(4u)), scale_bytes, is_scale);
        }
        // WGSL demands this arm. No format reaches it.
        default: {}
    }
    return stored;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) local: u32) {
    let share = share_of(group, local);
    if !share.exists {
        return;
    }
    let scale = vec4(scale_of(share));
    let head = output_row(share.index);
    if params.writes_scales != 0u {
        let word = output_word(head, share.part, F32.bytes, K_GROUPS);
        if word.exists && (params.groups_span_heads == 0u || share.index.z == 0u) {
            store_word(word, scale);
        }
        return;
    }

    let factor = select(divide(vec4(ONE), scale), vec4(0u), is_zero(scale));
    let start = wide_add(head, vec2(share.part * GROUP_BYTES, 0u));
    for (var index = 0u; 4u * index < start.x % 4u + GROUP_BYTES; index++) {
        let word = output_word(start, index, 1u, GROUP_BYTES);
        if word.exists {
            store_word(word, group_bytes(share, word.columns, scale, factor));
        }
    }
}
