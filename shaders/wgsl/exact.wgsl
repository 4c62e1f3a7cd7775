// IEEE division and multiplication on the bits of f32s.
//
// WGSL's own division may be off by 2.5 units, either may flush a subnormal, and a product may be
// fused with a sum. Any of these would change a cache's bytes from one device to the next.

// A magnitude of `mantissa * 2^exponent`.
struct Unpacked {
    mantissa: vec4u,
    exponent: vec4i,
}

// The mantissa has 24 bits. The result means nothing unless the float is finite and not zero.
fn unpack(bits: vec4u) -> Unpacked {
    let biased = (bits >> vec4(23u)) & vec4(0xffu);
    let leading_one = select(vec4(0u), vec4(1u << 23u), biased != vec4(0u));
    let mantissa = max((bits & vec4(0x7fffffu)) | leading_one, vec4(1u));
    let shift = 23u - firstLeadingBit(mantissa);
    return Unpacked(mantissa << shift, vec4i(max(biased, vec4(1u))) - 150 - vec4i(shift));
}

// The nearest f32 to a mantissa of 26 to 28 bits, whose lowest is set if any below it were.
fn pack(value: Unpacked) -> vec4u {
    let leading = vec4i(firstLeadingBit(value.mantissa));
    let biased = value.exponent + leading + 127;
    let dropped = vec4u(min(leading - 23 + max(1 - biased, vec4(0)), vec4(31)));
    let is_odd = (value.mantissa >> dropped) & vec4(1u);
    let rounded = (value.mantissa + is_odd + (vec4(1u) << (dropped - 1u)) - 1u) >> dropped;
    let exponent = vec4u(clamp(biased, vec4(1), vec4(255)) - 1) << vec4(23u);
    return min(exponent + rounded, vec4(INFINITY));
}

fn is_zero(bits: vec4u) -> vec4<bool> {
    return (bits & vec4(~SIGN)) == vec4(0u);
}

// Signs a magnitude, unless the operands pull it to zero or to infinity. Both at once make a NaN.
fn finish(a: vec4u, b: vec4u, magnitude: vec4u, zero: vec4<bool>, infinite: vec4<bool>) -> vec4u {
    let pulled = select(select(magnitude, vec4(0u), zero), vec4(INFINITY), infinite);
    let is_undefined = is_nan(a) | is_nan(b) | (zero & infinite);
    return select(pulled | ((a ^ b) & vec4(SIGN)), vec4(NAN), is_undefined);
}

fn divide(a: vec4u, b: vec4u) -> vec4u {
    let x = unpack(a);
    let y = unpack(b);
    // The estimate is a little low, so the remainder is positive and fits a word.
    let estimate = vec4u(vec4f(x.mantissa) / vec4f(y.mantissa) * f32(1u << 26u)) - 32u;
    let remainder = (x.mantissa << vec4(26u)) - estimate * y.mantissa;
    let quotient = (estimate + remainder / y.mantissa) | min(remainder % y.mantissa, vec4(1u));
    let magnitude = pack(Unpacked(quotient, x.exponent - y.exponent - 26));
    return finish(a, b, magnitude, is_zero(a) | !is_finite(b), !is_finite(a) | is_zero(b));
}

fn multiply(a: vec4u, b: vec4u) -> vec4u {
    let x = unpack(a);
    let y = unpack(b);
    let x_high = x.mantissa / 4096u;
    let y_high = y.mantissa / 4096u;
    let low = (x.mantissa % 4096u) * (y.mantissa % 4096u);
    let middle = x_high * (y.mantissa % 4096u) + y_high * (x.mantissa % 4096u) + low / 4096u;
    let lost = (middle % 256u) | (low % 4096u);
    let product = (x_high * y_high * 16u + middle / 256u) | min(lost, vec4(1u));
    let magnitude = pack(Unpacked(product, x.exponent + y.exponent + 20));
    return finish(a, b, magnitude, is_zero(a) | is_zero(b), !is_finite(a) | !is_finite(b));
}
