// Where workgroups lie in a grid, and elements in a binding.

const LANES_OF_QUAD = vec4(0u, 1u, 2u, 3u);

// An axis holds only so many workgroups, so a long grid is folded into rows of GRID_WIDTH.
fn unfold(group: vec3u) -> u32 {
    return group.y * GRID_WIDTH + group.x;
}

// A placement is a tensor's byte address in its binding, then its three strides in bytes. The sum
// may wrap on the way, and is exact for any element that the binding holds.
fn address_of(placement: vec4u, index: vec3u) -> u32 {
    return placement.x + dot(placement.yzw, index);
}

// A placement in 64 bits, for a tensor of which the binding is only a window.
struct WidePlacement {
    low: vec4u,
    high: vec4u,
}

// Both operands and the result are (low, high).
fn wide_add(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2(low, a.y + b.y + u32(low < a.x));
}

fn wide_multiply(a: vec2u, b: u32) -> vec2u {
    let halves = vec4(a.x & 0xffffu, a.x >> 16u, b & 0xffffu, b >> 16u);
    let products = halves.xxyy * halves.zwzw;
    let outer = vec2(products.x, products.w + a.y * b);
    let first = vec2(products.y << 16u, products.y >> 16u);
    let second = vec2(products.z << 16u, products.z >> 16u);
    return wide_add(outer, wide_add(first, second));
}

// An address before the binding is negative, so like one far past it, it has a high word.
fn wide_address_of(placement: WidePlacement, index: vec3u) -> vec2u {
    var address = vec2(placement.low.x, placement.high.x);
    address = wide_add(address, wide_multiply(vec2(placement.low.y, placement.high.y), index.x));
    address = wide_add(address, wide_multiply(vec2(placement.low.z, placement.high.z), index.y));
    return wide_add(address, wide_multiply(vec2(placement.low.w, placement.high.w), index.z));
}
