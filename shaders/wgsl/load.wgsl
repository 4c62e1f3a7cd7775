// Loads of Q, K and V, eight elements at a time.
//
// Memory is always read in 16-byte vectors. An address that is not aligned takes two and shifts
// them, so a tensor's layout changes how its bits arrive, but never the arithmetic.

@group(0) @binding(1) var<storage, read> q: array<vec4u>;
@group(0) @binding(2) var<storage, read> k: array<vec4u>;
@group(0) @binding(3) var<storage, read> v: array<vec4u>;

// A function cannot take a pointer to storage, so it takes one of these, which folds away.
const Q = 0u;
const K = 1u;
const V = 2u;

fn fetch(tensor: u32, index: u32) -> vec4u {
    switch tensor {
        case Q: { return q[index]; }
        case K: { return k[index]; }
        default: { return v[index]; }
    }
}

// Up to 16 bytes from `address`. What follows the first `bytes` is unspecified.
fn load_bytes(tensor: u32, address: u32, bytes: u32) -> vec4u {
    var low = fetch(tensor, address / 16u);
    let lead = address % 16u;
    if lead != 0u {
        var high = fetch(tensor, (address + bytes - 1u) / 16u);
        low = select(low, vec4(low.zw, high.xy), (lead & 8u) != 0u);
        high = select(high, high.zwzw, (lead & 8u) != 0u);
        low = select(low, vec4(low.yzw, high.x), (lead & 4u) != 0u);
        let next = vec4(low.yzw, select(high.x, high.y, (lead & 4u) != 0u));
        let shift = lead % 4u * 8u;
        low = (low >> vec4(shift)) | ((next << vec4(1u)) << vec4(31u - shift));
    }
    return low;
}

// Eight elements as they are stored, each in the low bits of a lane.
struct Oct {
    low: vec4u,
    high: vec4u,
}

// The `oct`th oct of a row of `dim` elements, with zeros past the row's end.
fn load_oct(tensor: u32, dtype: u32, dim: u32, row: u32, oct: u32) -> Oct {
    let size = format_of(dtype).bytes;
    let count = select(min(dim - 8u * oct, 8u), 8u, dim % 8u == 0u);
    let address = row + 8u * oct * size;
    let words = load_bytes(tensor, address, min(count * size, 16u));
    var loaded = Oct(words, vec4(0u));
    if size == 1u {
        let shifts = vec4(0u, 8u, 16u, 24u);
        loaded = Oct(words.xxxx >> shifts, words.yyyy >> shifts);
    } else if size == 2u {
        let shifts = vec4(0u, 16u, 0u, 16u);
        loaded = Oct(words.xxyy >> shifts, words.zzww >> shifts);
    } else if count > 4u {
        loaded.high = load_bytes(tensor, address + 16u, 4u * (count - 4u));
    }
    return Oct(
        select(vec4(0u), loaded.low, vec4(0u, 1u, 2u, 3u) < vec4(count)),
        select(vec4(0u), loaded.high, vec4(4u, 5u, 6u, 7u) < vec4(count)),
    );
}

fn quad_values(dtype: u32, bits: vec4u) -> vec4f {
    if dtype == F16 || dtype == F8E5M2 {
        // GPUs widen an f16 in one instruction, and an e5m2 is the high byte of one.
        let halves = bits << vec4(select(8u, 0u, dtype == F16));
        return vec4(
            unpack2x16float(halves.x).x, unpack2x16float(halves.y).x,
            unpack2x16float(halves.z).x, unpack2x16float(halves.w).x,
        );
    }
    return bitcast<vec4f>(widen(dtype, bits));
}

fn oct_values(dtype: u32, oct: Oct) -> mat2x4f {
    return mat2x4(quad_values(dtype, oct.low), quad_values(dtype, oct.high));
}

fn has_nan(dtype: u32, oct: Oct) -> bool {
    let format = format_of(dtype);
    let magnitude = vec4(0x7fffffffu >> (32u - 8u * format.bytes));
    return any(max(oct.low & magnitude, oct.high & magnitude) > vec4(format.special));
}
