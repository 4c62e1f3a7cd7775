// Element types, and exact conversions between their bits and those of an f32.
//
// WGSL promises nothing of infinities and NaNs as floats, nor of how a narrowing conversion rounds,
// so all of this is integer arithmetic.

const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;
const NEGATIVE_INFINITY = 0xff800000u;
const NAN = 0x7fc00000u;
const ONE = 0x3f800000u;

// The prelude names one of the constants below, so a type that is not here does not compile.
struct DType {
    id: u32,
    bytes: u32,
    // The rest describe a float.
    mantissa_bits: u32,
    bias: u32,
    // The least magnitude that is not finite.
    special: u32,
    // What a magnitude that is too large becomes: the 8-bit floats saturate.
    ceiling: u32,
}

const F32 = DType(0u, 4u, 23u, 127u, INFINITY, INFINITY);
const F16 = DType(1u, 2u, 10u, 15u, 0x7c00u, 0x7c00u);
const BF16 = DType(2u, 2u, 7u, 127u, 0x7f80u, 0x7f80u);
const F8E4M3 = DType(3u, 1u, 3u, 7u, 0x7fu, 0x7eu);
const F8E5M2 = DType(4u, 1u, 2u, 15u, 0x7cu, 0x7bu);
const I8 = DType(5u, 1u, 0u, 0u, 0u, 0u);
// A byte of a block, which only its format gives a value.
const U8 = DType(6u, 1u, 0u, 0u, 0u, 0u);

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
fn widen(dtype: DType, bits: vec4u) -> vec4u {
    let aligned = bits << vec4(32u - 8u * dtype.bytes);
    if dtype.id == I8.id {
        return bitcast<vec4u>(vec4f(bitcast<vec4i>(aligned) >> vec4(24u)));
    }
    if dtype.bias == 127u {
        return aligned;
    }
    let magnitude = bits & vec4((1u << (8u * dtype.bytes - 1u)) - 1u);
    let shifted = magnitude << vec4(23u - dtype.mantissa_bits);
    let normal = shifted + ((127u - dtype.bias) << 23u);
    let subnormal = vec4f(magnitude) * power_of_two(128u - dtype.bias - dtype.mantissa_bits);
    let is_subnormal = magnitude < vec4(1u << dtype.mantissa_bits);
    let finite = select(normal, bitcast<vec4u>(subnormal), is_subnormal);
    let wide = select(finite, shifted | vec4(INFINITY), magnitude >= vec4(dtype.special));
    return wide | (aligned & vec4(SIGN));
}

// The f32s with these bits, held to ±256 and with 0 for a NaN, so that float arithmetic is safe.
fn tamed(bits: vec4u) -> vec4f {
    let held = min(bits & vec4(~SIGN), vec4(ONE + (8u << 23u))) | (bits & vec4(SIGN));
    return bitcast<vec4f>(select(held, vec4(0u), is_nan(bits)));
}

fn to_i8(whole: vec4f) -> vec4u {
    return bitcast<vec4u>(clamp(vec4i(whole), vec4(-128), vec4(127))) & vec4(0xffu);
}

// The elements nearest to the f32s with these bits, with ties to even.
fn narrow(dtype: DType, bits: vec4u) -> vec4u {
    if dtype.id == F32.id {
        return bits;
    }
    if dtype.id == I8.id {
        return to_i8(round(tamed(bits)));
    }
    let dropped = 23u - dtype.mantissa_bits;
    let magnitude = bits & vec4(~SIGN);
    let rebiased = magnitude - ((127u - dtype.bias) << 23u);
    let is_odd = (rebiased >> vec4(dropped)) & vec4(1u);
    var rounded = (rebiased + is_odd + ((1u << (dropped - 1u)) - 1u)) >> vec4(dropped);
    if dtype.bias != 127u {
        let least_normal = vec4((128u - dtype.bias) << 23u);
        let small = bitcast<vec4f>(min(magnitude, least_normal));
        let steps = round(small * power_of_two(126u + dtype.bias + dtype.mantissa_bits));
        rounded = select(rounded, vec4u(steps), magnitude < least_normal);
    }
    let sign_bit = 8u * dtype.bytes - 1u;
    let nan = vec4((1u << sign_bit) - 1u);
    let sign = (bits >> vec4(31u)) << vec4(sign_bit);
    return sign | select(min(rounded, vec4(dtype.ceiling)), nan, is_nan(bits));
}

// Moves each element from its place in the word that holds its byte address to the low bits.
fn from_words(words: vec4u, addresses: vec4u) -> vec4u {
    return words >> (addresses % 4u * 8u);
}
