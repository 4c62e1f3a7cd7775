//! Moving rows of stored elements to and from f32 vectors.

use super::simd::{E4M3_DIVISOR, Simd, VectorBytes, lanes};
use crate::DType;

/// A stored type, as a parameter of the loops that read it.
pub trait Element {
    const SIZE: usize;

    /// Widens `S::LANES` elements. Multiply by [`widening_factor`] for their true values.
    ///
    /// # Safety
    ///
    /// The elements must be readable at `from`, which need not be aligned.
    unsafe fn load<S: Simd>(simd: S, from: *const u8) -> S::Vector;

    /// Two adjacent vectors, which for some types cost less together.
    ///
    /// # Safety
    ///
    /// As for [`load`](Self::load), with twice the elements.
    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, from: *const u8) -> [S::Vector; 2] {
        // SAFETY: the contract is the caller's.
        unsafe { [Self::load(simd, from), Self::load(simd, from.add(S::LANES * Self::SIZE))] }
    }

    /// Widens the few elements that end a row, and fills the other lanes with zeros.
    #[inline(always)]
    fn load_tail<S: Simd>(simd: S, tail: &[u8]) -> S::Vector {
        // SAFETY: the padded bytes hold a whole vector of any type.
        unsafe { Self::load(simd, simd.pad_with_zeros(tail).as_ptr()) }
    }
}

macro_rules! elements {
    ($($name:ident, $size:literal, |$simd:pat_param, $from:ident| $load:expr;)+) => {$(
        pub struct $name;

        impl Element for $name {
            const SIZE: usize = $size;

            #[inline(always)]
            unsafe fn load<S: Simd>($simd: S, $from: *const u8) -> S::Vector {
                // SAFETY: the caller vouches for the elements.
                unsafe { $load }
            }
        }
    )+};
}

elements! {
    F32, 4, |_, from| from.cast::<S::Vector>().read_unaligned();
    F16, 2, |simd, from| simd.load_f16(from);
    BF16, 2, |simd, from| simd.load_bf16(from);
    E5M2, 1, |simd, from| simd.load_e5m2(from);
    I8, 1, |simd, from| simd.load_i8(from);
}

pub struct E4M3;

impl Element for E4M3 {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const u8) -> S::Vector {
        // SAFETY: the caller vouches for the elements.
        unsafe { simd.load_e4m3(from) }
    }

    #[inline(always)]
    unsafe fn load_pair<S: Simd>(simd: S, from: *const u8) -> [S::Vector; 2] {
        // SAFETY: the caller vouches for the elements.
        unsafe { simd.load_e4m3_pair(from) }
    }
}

/// Evaluates `$body` with `$E` as the [`Element`] of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $E:ident => $body:expr) => {
        with_element!($dtype, $E => $body; F32 F32, F16 F16, BF16 BF16, F8E4M3 E4M3, F8E5M2 E5M2, I8 I8)
    };
    ($dtype:expr, $E:ident => $body:expr; $($variant:ident $element:ident),+) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $E = $crate::cpu::element::$element;
                $body
            })+
            $crate::DType::Bool | $crate::DType::U8 | $crate::DType::I32 => {
                unreachable!("a checked spec has no such elements")
            }
        }
    };
}

/// What widened elements lack of their true values. Kernels fold it into a scale.
pub fn widening_factor(dtype: DType) -> f32 {
    if dtype == DType::F8E4M3 { E4M3_DIVISOR } else { 1.0 }
}

/// Gives `visit` each vector of `row`, after its index. The last one's spare lanes are zeros.
#[inline(always)]
pub fn widen_each<S: Simd>(
    simd: S,
    dtype: DType,
    row: &[u8],
    mut visit: impl FnMut(usize, S::Vector),
) {
    with_element!(dtype, E => {
        let whole = row.chunks_exact(S::LANES * E::SIZE);
        let (count, tail) = (whole.len(), whole.remainder());
        for (index, elements) in whole.enumerate() {
            // SAFETY: each chunk holds `LANES` elements.
            visit(index, unsafe { E::load(simd, elements.as_ptr()) });
        }
        if !tail.is_empty() {
            visit(count, E::load_tail(simd, tail));
        }
    });
}

/// Widens `row` into the start of `to`.
#[inline(always)]
pub fn widen<S: Simd>(simd: S, dtype: DType, row: &[u8], to: &mut [S::Vector]) {
    widen_each(
        simd,
        dtype,
        row,
        #[inline(always)]
        |index, vector| to[index] = vector,
    );
}

/// Fills `row` with the lanes of `vector(0)`, `vector(1)` and so on, rounded to `dtype`.
#[inline(always)]
pub fn narrow_each<S: Simd>(
    simd: S,
    dtype: DType,
    row: &mut [u8],
    mut vector: impl FnMut(usize) -> S::Vector,
) {
    macro_rules! fill {
        ($size:literal, $from:ident => $bytes:expr) => {{
            let mut whole = row.chunks_exact_mut($size * S::LANES);
            let count = whole.len();
            for (index, to) in whole.by_ref().enumerate() {
                let $from = vector(index);
                to.copy_from_slice(&$bytes[..$size * S::LANES]);
            }
            if let tail @ [_, ..] = whole.into_remainder() {
                let $from = vector(count);
                tail.copy_from_slice(&$bytes[..tail.len()]);
            }
        }};
    }
    match dtype {
        DType::F32 => fill!(4, from => bytemuck::bytes_of(&from)),
        DType::F16 => fill!(2, from => simd.to_f16(from)),
        DType::BF16 => fill!(2, from => to_bf16::<S>(from)),
        DType::F8E4M3 | DType::F8E5M2 | DType::I8 => {
            for (index, to) in row.chunks_mut(S::LANES).enumerate() {
                for (to, &value) in to.iter_mut().zip(lanes(&[vector(index)])) {
                    *to = dtype.encode(value) as u8;
                }
            }
        }
        DType::Bool | DType::U8 | DType::I32 => unreachable!("a checked spec has no such elements"),
    }
}

/// Rounds the first lanes of `from` to `dtype`, as many as fill `row`.
#[inline(always)]
pub fn narrow<S: Simd>(simd: S, from: &[S::Vector], dtype: DType, row: &mut [u8]) {
    narrow_each(
        simd,
        dtype,
        row,
        #[inline(always)]
        |index| from[index],
    );
}

/// The lanes rounded to bf16, at the start of the result. With no branch, this is vectorised.
#[inline(always)]
fn to_bf16<S: Simd>(vector: S::Vector) -> VectorBytes {
    let mut halves = [0u16; size_of::<VectorBytes>() / 2];
    for (half, value) in halves.iter_mut().zip(lanes(&[vector])) {
        let bits = value.to_bits();
        let to_nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        *half = (if value.is_nan() { bits | 1 << 22 } else { to_nearest_even } >> 16) as u16;
    }
    bytemuck::cast(halves)
}

#[cfg(test)]
mod tests {
    use heedful_hal::cpu::SimdLevel;

    use super::*;
    use crate::cpu::simd::with_simd;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn every_bit_pattern_widens_as_the_scalar_does() {
        // One pattern more than fills whole vectors, so that the tail is read too.
        let patterns: Vec<u8> = (0..=u16::MAX).chain([0x3c3c]).flat_map(u16::to_le_bytes).collect();
        for (level, &dtype) in
            SimdLevel::available().flat_map(|l| DType::FLOATS[1..].iter().map(move |d| (l, d)))
        {
            with_simd!(level, S => {
                let simd = S::detect().unwrap();
                let mut wide = vec![simd.zero(); patterns.len()];
                widen(simd, dtype, &patterns, &mut wide);
                for (&got, exact) in lanes(&wide).iter().zip(dtype.decode_all(&patterns)) {
                    assert!(same(got * widening_factor(dtype), exact), "{level} {dtype}: {exact}");
                }
            });
        }
    }

    #[test]
    fn a_pair_of_e4m3_loads_equals_two_loads() {
        let patterns: Vec<u8> = (0..=u8::MAX).cycle().take(512).collect();
        for level in SimdLevel::available() {
            with_simd!(level, S => for start in 0..256 {
                let (simd, from) = (S::token(), patterns[start..].as_ptr());
                // SAFETY: over a hundred bytes follow the address.
                let (pair, apart) = unsafe { (E4M3::load_pair(simd, from), [0, S::LANES].map(|i| E4M3::load(simd, from.add(i)))) };
                assert!(lanes(&pair).iter().zip(lanes(&apart)).all(|(&a, &b)| same(a, b)), "{level}");
            });
        }
    }

    #[test]
    fn narrowing_rounds_as_the_scalar_does() {
        // Steps of 2^12 reach every tie of f16 and of bf16.
        let values: Vec<f32> = (0..(1 << 20) - 1).map(|i| f32::from_bits(i << 12)).collect();
        for level in SimdLevel::available() {
            with_simd!(level, S => {
                let simd = S::detect().unwrap();
                let mut wide = vec![simd.zero(); values.len().div_ceil(S::LANES)];
                widen(simd, DType::F32, bytemuck::cast_slice(&values), &mut wide);
                for dtype in [DType::F16, DType::BF16] {
                    let mut row = vec![0; 2 * values.len()];
                    narrow(simd, &wide, dtype, &mut row);
                    let exact = dtype.decode_all(&dtype.encode_all(&values));
                    let mut pairs = dtype.decode_all(&row).into_iter().zip(exact);
                    assert!(pairs.all(|(a, b)| same(a, b)), "{level} {dtype}");
                }
            });
        }
    }
}
