// Loads of Q, K and V, eight values at a time. Every format is read here, in `load_head`.
//
// Memory is always read in 16-byte vectors. Where a tensor is not aligned, a load takes two and
// shifts them, so a layout changes how its bits arrive, but never the arithmetic. No load has a
// branch of its own, so that several can be in flight.

// Whether every oct of a tensor lies within a vector, or is two whole ones.
fn has_aligned_octs(tensor: u32, dtype: DType) -> bool {
    let placement = params.placements[tensor];
    let bits = placement.x | placement.y | placement.z | placement.w;
    return dtype.id != U8.id && bits % min(8u * dtype.bytes, 16u) == 0u;
}

// Up to 16 bytes from `address`. What follows the first `bytes` is unspecified.
fn load_bytes(tensor: u32, address: u32, bytes: u32) -> vec4u {
    var low = fetch(tensor, address / 16u);
    var high = fetch(tensor, (address + bytes - 1u) / 16u);
    low = select(low, vec4(low.zw, high.xy), (address & 8u) != 0u);
    high = select(high, high.zwzw, (address & 8u) != 0u);
    low = select(low, vec4(low.yzw, high.x), (address & 4u) != 0u);
    let next = vec4(low.yzw, select(high.x, high.y, (address & 4u) != 0u));
    let shift = address % 4u * 8u;
    return (low >> vec4(shift)) | ((next << vec4(1u)) << vec4(31u - shift));
}

// Where a row of elements starts. Callers make `is_aligned` a constant in each arm of a branch.
struct Start {
    address: u32,
    is_aligned: bool,
}

// The `bytes` bytes of up to an oct, `offset` into a row.
fn load_part(tensor: u32, dtype: DType, row: Start, offset: u32, bytes: u32) -> vec4u {
    let address = row.address + offset;
    if !row.is_aligned {
        return load_bytes(tensor, address, bytes);
    }
    let words = fetch(tensor, address / 16u);
    return select(words, words.zwzw, dtype.bytes == 1u && (address & 8u) != 0u);
}

// Eight elements as they are stored, each in the low bits of a lane.
struct Oct {
    low: vec4u,
    high: vec4u,
}

// The `oct`th oct of a row of `dim` elements, with zeros past the row's end.
fn load_oct(tensor: u32, dtype: DType, dim: u32, row: Start, oct: u32) -> Oct {
    let size = dtype.bytes;
    let count = select(min(dim - 8u * oct, 8u), 8u, dim % 8u == 0u);
    let words = load_part(tensor, dtype, row, 8u * oct * size, min(count * size, 16u));
    var loaded = Oct(words, vec4(0u));
    if size == 1u {
        let shifts = vec4(0u, 8u, 16u, 24u);
        loaded = Oct(words.xxxx >> shifts, words.yyyy >> shifts);
    } else if size == 2u {
        let shifts = vec4(0u, 16u, 0u, 16u);
        loaded = Oct(words.xxyy >> shifts, words.zzww >> shifts);
    } else if count > 4u {
        loaded.high = load_part(tensor, dtype, row, 32u * oct + 16u, 4u * (count - 4u));
    }
    return Oct(
        select(vec4(0u), loaded.low, LANES_OF_QUAD < vec4(count)),
        select(vec4(0u), loaded.high, LANES_OF_QUAD + 4u < vec4(count)),
    );
}

fn quad_values(dtype: DType, bits: vec4u) -> vec4f {
    if UNPACKS_EXACTLY && (dtype.id == F16.id || dtype.id == F8E5M2.id) {
        // GPUs widen an f16 in one instruction, and an e5m2 is the high byte of one.
        let halves = bits << vec4(select(8u, 0u, dtype.id == F16.id));
        return vec4(
            unpack2x16float(halves.x).x, unpack2x16float(halves.y).x,
            unpack2x16float(halves.z).x, unpack2x16float(halves.w).x,
        );
    }
    return bitcast<vec4f>(widen(dtype, bits));
}

fn oct_values(dtype: DType, oct: Oct) -> mat2x4f {
    return mat2x4(quad_values(dtype, oct.low), quad_values(dtype, oct.high));
}

fn has_nan(dtype: DType, oct: Oct) -> bool {
    let magnitude = vec4(0x7fffffffu >> (32u - 8u * dtype.bytes));
    return any(max(oct.low & magnitude, oct.high & magnitude) > vec4(dtype.special));
}

// Where one head of a key or a value is stored.
struct Head {
    elements: Start,
    scales: u32,
}

fn load_scaled(tensor: u32, scales: u32, stored: Stored, head: Head, oct: u32) -> mat2x4f {
    let loaded = load_oct(tensor, stored.dtype, stored.dim, head.elements, oct);
    let elements = oct_values(stored.dtype, loaded);
    let group_len = stored.dim / stored.groups;
    let first = head.scales / 4u;
    if stored.groups == 1u || group_len % 8u == 0u {
        return elements * bitcast<f32>(word_of(scales, first + 8u * oct / group_len));
    }
    let last = vec4(stored.groups - 1u);
    let low = words_of(scales, first + min((8u * oct + LANES_OF_QUAD) / group_len, last));
    let high = words_of(scales, first + min((8u * oct + 4u + LANES_OF_QUAD) / group_len, last));
    return mat2x4(elements[0] * bitcast<vec4f>(low), elements[1] * bitcast<vec4f>(high));
}

// The f16 that a block starts with. It is subnormal for values as large as 0.0078.
fn block_scale(tensor: u32, block: u32) -> f32 {
    let words = fetch(tensor, block / 16u);
    let pair = select(words.xy, words.zw, (block & 8u) != 0u);
    let bits = select(pair.x, pair.y, (block & 4u) != 0u) >> (block % 4u * 8u);
    return bitcast<f32>(widen(F16, vec4(bits)).x);
}

fn load_q8_0(tensor: u32, head: u32, oct: u32) -> mat2x4f {
    let block = head + oct / 4u * Q8_0_BYTES;
    let quants = load_oct(tensor, I8, BLOCK_LEN, Start(block + 2u, false), oct % 4u);
    return oct_values(I8, quants) * block_scale(tensor, block);
}

fn load_q4_0(tensor: u32, head: u32, oct: u32) -> mat2x4f {
    let block = head + oct / 4u * Q4_0_BYTES;
    let pairs = load_oct(tensor, U8, BLOCK_LEN / 2u, Start(block + 2u, false), oct % 2u);
    let shift = vec4(oct % 4u / 2u * 4u);
    let low = vec4f((pairs.low >> shift) & vec4(15u));
    let high = vec4f((pairs.high >> shift) & vec4(15u));
    return mat2x4(low - 8.0, high - 8.0) * block_scale(tensor, block);
}

// The `oct`th eight values of a head, with zeros past its end.
fn load_head(tensor: u32, scales: u32, stored: Stored, head: Head, oct: u32) -> mat2x4f {
    let dtype = stored.dtype;
    var loaded: mat2x4f;
    switch stored.format {
        case ELEMENTS: {
            loaded = oct_values(dtype, load_oct(tensor, dtype, stored.dim, head.elements, oct));
        }
        case SCALED: { loaded = load_scaled(tensor, scales, stored, head, oct); }
        case Q8_0: { loaded = load_q8_0(tensor, head.elements.address, oct); }
        case Q4_0: { loaded = load_q4_0(tensor, head.elements.address, oct); }
        // WGSL demands this arm. No format reaches it.
        default: {}
    }
    return loaded;
}
