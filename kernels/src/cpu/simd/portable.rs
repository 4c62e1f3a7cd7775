//! Four lanes in plain Rust, which the compiler maps to whatever the build's baseline has.

use std::array::from_fn;

use super::{Simd, VectorBytes};

#[derive(Clone, Copy)]
pub struct Portable(());

type Vector = [f32; 4];

/// Widens an f16 without a branch or a call, so that the lanes vectorise.
#[inline(always)]
fn widen(half: u16) -> f32 {
    let (sign, magnitude) = (u32::from(half & 0x8000) << 16, u32::from(half & 0x7fff));
    let bits = match magnitude {
        0..0x400 => (magnitude as f32 / (1 << 24) as f32).to_bits(),
        0x400..0x7c00 => (magnitude << 13) + ((127 - 15) << 23),
        _ => (magnitude << 13) | 0x7f80_0000,
    };
    f32::from_bits(sign | bits)
}

impl Simd for Portable {
    type Vector = Vector;
    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    // Those loops would add a third to the time of a build, for a level that few will run.
    const READS_IN_REGISTERS: bool = false;

    fn detect() -> Option<Self> {
        Some(Self(()))
    }

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [value; 4]
    }

    #[inline(always)]
    fn add(self, a: Vector, b: Vector) -> Vector {
        [a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]]
    }

    #[inline(always)]
    fn sub(self, a: Vector, b: Vector) -> Vector {
        [a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]]
    }

    #[inline(always)]
    fn mul(self, a: Vector, b: Vector) -> Vector {
        [a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]]
    }

    #[inline(always)]
    fn div(self, a: Vector, b: Vector) -> Vector {
        [a[0] / b[0], a[1] / b[1], a[2] / b[2], a[3] / b[3]]
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn max(self, a: Vector, b: Vector) -> Vector {
        self.select_less(b, a, a, b)
    }

    #[inline(always)]
    fn select_less(self, a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector {
        from_fn(|i| if a[i] < b[i] { then[i] } else { otherwise[i] })
    }

    #[inline(always)]
    fn shift_into_exponent(self, a: Vector) -> Vector {
        from_fn(|i| f32::from_bits(a[i].to_bits() << 23))
    }

    #[inline(always)]
    fn transpose_quads(self, vectors: [Vector; 4]) -> [Vector; 4] {
        from_fn(|lane| from_fn(|row| vectors[row][lane]))
    }

    #[inline(always)]
    fn max4(self, vectors: [Vector; 4]) -> [f32; 4] {
        vectors.map(|[a, b, c, d]| a.max(c).max(b.max(d)))
    }

    #[inline(always)]
    fn differing_lanes(self, a: Vector, b: Vector) -> u32 {
        (0..4).map(|i| u32::from(a[i] != b[i]) << i).sum()
    }

    #[inline(always)]
    fn select_lanes(self, bits: u32, then: Vector, otherwise: Vector) -> Vector {
        from_fn(|i| if bits >> i & 1 == 1 { then[i] } else { otherwise[i] })
    }

    #[inline(always)]
    unsafe fn load_quads(self, from: *const f32, _: usize) -> Vector {
        // SAFETY: the caller vouches for the 16 bytes.
        unsafe { from.cast::<Vector>().read() }
    }

    #[inline(always)]
    fn sum4(self, vectors: [Vector; 4]) -> [f32; 4] {
        vectors.map(|[a, b, c, d]| (a + c) + (b + d))
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> Vector {
        // SAFETY: the caller vouches for the 8 bytes.
        unsafe { from.cast::<[u16; 4]>().read_unaligned() }.map(widen)
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u8) -> Vector {
        // SAFETY: the caller vouches for the 8 bytes.
        let elements = unsafe { from.cast::<[u16; 4]>().read_unaligned() };
        elements.map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    unsafe fn load_e4m3(self, from: *const u8) -> Vector {
        // SAFETY: the caller vouches for the 4 bytes.
        unsafe { from.cast::<[i8; 4]>().read() }.map(|bits| {
            let shifted = (i16::from(bits) << 7).cast_unsigned();
            widen(shifted ^ (shifted.wrapping_add(0x80) & 0x4000))
        })
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> Vector {
        // SAFETY: the caller vouches for the 4 bytes.
        unsafe { from.cast::<[i8; 4]>().read() }.map(f32::from)
    }

    #[inline(always)]
    unsafe fn load_q4_pair(self, quants: *const u8, pair: usize, d: Vector) -> [Vector; 2] {
        // SAFETY: the caller vouches for the 16 bytes.
        let bytes = unsafe { quants.add(pair % 2 * 8).cast::<[[u8; 4]; 2]>().read() };
        let centred = |byte: u8| f32::from(byte >> (pair / 2 * 4) & 15) - 8.0;
        bytes.map(|four| self.mul(four.map(centred), d))
    }

    #[inline(always)]
    fn splat_f16(self, bits: u16) -> Vector {
        [widen(bits); 4]
    }

    #[inline(always)]
    unsafe fn load_e5m2(self, from: *const u8) -> Vector {
        // SAFETY: the caller vouches for the 4 bytes.
        unsafe { from.cast::<[u8; 4]>().read() }.map(|bits| widen(u16::from(bits) << 8))
    }

    #[inline(always)]
    fn to_f16(self, a: Vector) -> VectorBytes {
        bytemuck::cast([a.map(half::f16::from_f32); 8])
    }
}
