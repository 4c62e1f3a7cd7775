// Element types, and exact conversions between their bits and those of an f32.
//
// WGSL promises nothing of infinities and NaNs as floats, nor of how a narrowing conversion rounds,
// so all of this is integer arithmetic.

const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;
const F8E4M3 = 3u;
const F8E5M2 = 4u;

const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;
const NEGATIVE_INFINITY = 0xff800000u;
const NAN = 0x7fc00000u;
const ONE = 0x3f800000u;

struct Format {
    bytes: u32,
    mantissa_bits: u32,
    bias: u32,
    // The least magnitude that is not finite.
    special: u32,
    // What a magnitude that is too large becomes: the 8-bit floats saturate.
    ceiling: u32,
}

fn format_of(dtype: u32) -> Format {
    switch dtype {
        case F16: { return Format(2u, 10u, 15u, 0x7c00u, 0x7c00u); }
        case BF16: { return Format(2u, 7u, 127u, 0x7f80u, 0x7f80u); }
        case F8E4M3: { return Format(1u, 3u, 7u, 0x7fu, 0x7eu); }
        case F8E5M2: { return Format(1u, 2u, 15u, 0x7cu, 0x7bu); }
        default: { return Format(4u, 23u, 127u, INFINITY, INFINITY); }
    }
}

fn is_nan(bits: vec4u) -> vec4<bool> {
    return (bits & vec4(~SIGN)) > vec4(INFINITY);
}

fn is_finite(bits: vec4u) -> vec4<bool> {
    return (bits & vec4(~SIGN)) < vec4(INFINITY);
}

fn power_of_two(biased_exponent: u32) -> f32 {
    return bitcast<f32>(biased_exponent << 23u);
}

// The f32 bits of the elements in the low bits of `bits`. Higher bits are ignored.
fn widen(dtype: u32, bits: vec4u) -> vec4u {
    let format = format_of(dtype);
    let aligned = bits << vec4(32u - 8u * format.bytes);
    if format.bias == 127u {
        return aligned;
    }
    let magnitude = bits & vec4((1u << (8u * format.bytes - 1u)) - 1u);
    let shifted = magnitude << vec4(23u - format.mantissa_bits);
    let normal = shifted + ((127u - format.bias) << 23u);
    let subnormal = vec4f(magnitude) * power_of_two(128u - format.bias - format.mantissa_bits);
    let is_subnormal = magnitude < vec4(1u << format.mantissa_bits);
    let finite = select(normal, bitcast<vec4u>(subnormal), is_subnormal);
    let wide = select(finite, shifted | vec4(INFINITY), magnitude >= vec4(format.special));
    return wide | (aligned & vec4(SIGN));
}

// The elements nearest to the f32s with these bits, with ties to even.
fn narrow(dtype: u32, bits: vec4u) -> vec4u {
    if dtype == F32 {
        return bits;
    }
    let format = format_of(dtype);
    let dropped = 23u - format.mantissa_bits;
    let magnitude = bits & vec4(~SIGN);
    let rebiased = magnitude - ((127u - format.bias) << 23u);
    let is_odd = (rebiased >> vec4(dropped)) & vec4(1u);
    var rounded = (rebiased + is_odd + ((1u << (dropped - 1u)) - 1u)) >> vec4(dropped);
    if format.bias != 127u {
        let least_normal = vec4((128u - format.bias) << 23u);
        let small = bitcast<vec4f>(min(magnitude, least_normal));
        let steps = round(small * power_of_two(126u + format.bias + format.mantissa_bits));
        rounded = select(rounded, vec4u(steps), magnitude < least_normal);
    }
    let sign_bit = 8u * format.bytes - 1u;
    let nan = vec4((1u << sign_bit) - 1u);
    let sign = (bits >> vec4(31u)) << vec4(sign_bit);
    return sign | select(min(rounded, vec4(format.ceiling)), nan, is_nan(bits));
}

// Moves each element from its place in the word that holds its byte address to the low bits.
fn from_words(words: vec4u, addresses: vec4u) -> vec4u {
    return words >> (addresses % 4u * 8u);
}
