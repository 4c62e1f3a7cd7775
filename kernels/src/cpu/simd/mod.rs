//! The vector operations that the kernels are written in, and a token for each instruction set.
//!
//! A token can only be had from [`Simd::detect`], so holding one proves that the CPU has the
//! instructions, and arithmetic is safe. Every operation is inlined into [`Simd::enter`].

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "x86_64")]
#[cfg_attr(heedful_avx512_model, path = "avx512_model.rs")]
pub mod avx512_instructions;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

use bytemuck::Pod;
use heedful_hal::{DeviceError, cpu::SimdLevel};

/// The most lanes of any level.
pub const MAX_LANES: usize = 16;

/// An e4m3 element is widened by moving its bits into an f16's, which divides it by this.
pub const E4M3_DIVISOR: f32 = 256.0;

/// Room for one vector of any element type.
pub type VectorBytes = [u8; 4 * MAX_LANES];

pub trait Simd: Copy + 'static {
    /// `LANES` f32 values.
    type Vector: Pod;
    const LANES: usize;

    /// Vector registers, which bound the tiles of the inner loops.
    const REGISTERS: usize;
    /// Rows that prefill multiplies at once, by two vectors: their sums take 3/4 of the registers.
    const PANEL_ROWS: usize = Self::REGISTERS * 3 / 8;
    /// Whether an operation can zero some lanes without computing them, and so at no cost even if
    /// they would be subnormal.
    const MASKS_LANES: bool = false;
    /// Whether decode has a loop for each format. Without, it widens every format first.
    const READS_IN_REGISTERS: bool = true;

    fn detect() -> Option<Self>;

    /// The token, in a program that was compiled only after it had been detected.
    fn token() -> Self {
        Self::detect().expect("the level was detected when the program was compiled")
    }

    /// Calls `work` in a function of its own that is compiled for this level.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, fused where the hardware can.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// NaN where `b` is NaN. Where only `a` is, levels differ.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `then` where `a < b`, and `otherwise` elsewhere, NaN included.
    fn select_less(
        self,
        a: Self::Vector,
        b: Self::Vector,
        then: Self::Vector,
        otherwise: Self::Vector,
    ) -> Self::Vector;
    /// Zero where `a < b`, and `otherwise` elsewhere, NaN included.
    #[inline(always)]
    fn zero_where_less(
        self,
        a: Self::Vector,
        b: Self::Vector,
        otherwise: Self::Vector,
    ) -> Self::Vector {
        self.select_less(a, b, self.zero(), otherwise)
    }
    /// Shifts each lane's bits left by 23, so that its lowest become an exponent.
    fn shift_into_exponent(self, a: Self::Vector) -> Self::Vector;
    /// The sum of each vector's lanes, as a binary tree whose leaves are in [`summed_lane`] order.
    fn sum4(self, vectors: [Self::Vector; 4]) -> [f32; 4];
    /// The largest of each vector's lanes. Where one is NaN, levels differ.
    fn max4(self, vectors: [Self::Vector; 4]) -> [f32; 4];
    /// Transposes each square that is made of the same four lanes of the four vectors.
    fn transpose_quads(self, vectors: [Self::Vector; 4]) -> [Self::Vector; 4];

    /// A bit for each lane, set unless `a == b` there.
    fn differing_lanes(self, a: Self::Vector, b: Self::Vector) -> u32;
    /// `then` in the lanes whose bit is set, and `otherwise` in the rest.
    fn select_lanes(self, bits: u32, then: Self::Vector, otherwise: Self::Vector) -> Self::Vector;

    /// A bit for each byte, set unless it is zero.
    #[inline(always)]
    fn nonzero_bytes(self, bytes: &[u8; 64]) -> u64 {
        const LOW_BITS: u64 = 0x7f7f_7f7f_7f7f_7f7f;
        bytes.as_chunks().0.iter().rfold(0, |bits, &eight| {
            let word = u64::from_le_bytes(eight);
            let flags = (((word & LOW_BITS) + LOW_BITS) | word) & !LOW_BITS;
            // The product gathers each byte's top bit in its highest byte.
            bits << 8 | (flags >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56
        })
    }

    /// Four lanes from each of `from`, `from + stride` and so on.
    ///
    /// # Safety
    ///
    /// Four f32 values must be readable at each of the `LANES / 4` addresses.
    unsafe fn load_quads(self, from: *const f32, stride: usize) -> Self::Vector;
    /// # Safety
    ///
    /// `LANES` elements must be readable at `from`, which need not be aligned.
    unsafe fn load_f16(self, from: *const u8) -> Self::Vector;
    /// # Safety
    ///
    /// As for [`load_f16`](Self::load_f16).
    unsafe fn load_bf16(self, from: *const u8) -> Self::Vector;
    /// The values come divided by [`E4M3_DIVISOR`].
    ///
    /// Shifted into an f16 with its sign extended, an element has a stray sign in the exponent's
    /// top bit. Adding one to the element carries into that bit just for NaN, so an exclusive or
    /// with the sum's bit both clears the stray and keeps NaN.
    ///
    /// # Safety
    ///
    /// As for [`load_f16`](Self::load_f16).
    unsafe fn load_e4m3(self, from: *const u8) -> Self::Vector;
    /// Two adjacent vectors of e4m3, whose 16-bit steps may share a register.
    ///
    /// # Safety
    ///
    /// `2 * LANES` elements must be readable at `from`.
    #[inline(always)]
    unsafe fn load_e4m3_pair(self, from: *const u8) -> [Self::Vector; 2] {
        // SAFETY: the contract is the caller's.
        unsafe { [self.load_e4m3(from), self.load_e4m3(from.add(Self::LANES))] }
    }
    /// # Safety
    ///
    /// As for [`load_f16`](Self::load_f16).
    unsafe fn load_i8(self, from: *const u8) -> Self::Vector;
    /// The `pair`th two vectors of a `q4_0` block's values, `d * (q - 8)`, which are exact.
    ///
    /// # Safety
    ///
    /// The block's 16 bytes of `q` must be readable at `quants`, and it must have such a pair.
    unsafe fn load_q4_pair(
        self,
        quants: *const u8,
        pair: usize,
        d: Self::Vector,
    ) -> [Self::Vector; 2];
    /// One f16 in every lane.
    fn splat_f16(self, bits: u16) -> Self::Vector;
    /// # Safety
    ///
    /// As for [`load_f16`](Self::load_f16).
    unsafe fn load_e5m2(self, from: *const u8) -> Self::Vector;
    /// The lanes rounded to f16, at the start of the result.
    fn to_f16(self, a: Self::Vector) -> VectorBytes;

    /// `bytes`, which are at most the widest vector's, followed by zeros.
    #[inline(always)]
    fn pad_with_zeros(self, bytes: &[u8]) -> VectorBytes {
        let mut padded = [0; size_of::<VectorBytes>()];
        // The tails of the usual heads are copied with a few moves, rather than with a call.
        match bytes.len() {
            0 => {}
            16 => padded[..16].copy_from_slice(bytes),
            32 => padded[..32].copy_from_slice(bytes),
            64 => padded.copy_from_slice(bytes),
            len => padded[..len].copy_from_slice(bytes),
        }
        padded
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }
}

/// The lane that is the `leaf`th of the tree in which [`Simd::sum4`] adds, and the reverse too.
///
/// Within four lanes, and then among the fours, the furthest apart are added first.
pub const fn summed_lane<S: Simd>(leaf: usize) -> usize {
    const SWAPPED: [usize; 4] = [0, 2, 1, 3];
    let quad = if S::LANES == 16 { SWAPPED[leaf / 4] } else { leaf / 4 };
    4 * quad + SWAPPED[leaf % 4]
}

/// The lanes of `vectors`, one after another.
#[inline(always)]
pub fn lanes<V: Pod>(vectors: &[V]) -> &[f32] {
    bytemuck::cast_slice(vectors)
}

/// The lanes of `vectors`, one after another.
#[inline(always)]
pub fn lanes_mut<V: Pod>(vectors: &mut [V]) -> &mut [f32] {
    bytemuck::cast_slice_mut(vectors)
}

/// Starts to move the cache line at `address` to L2. Any address is allowed.
#[inline(always)]
pub fn prefetch(address: usize) {
    let address = std::ptr::without_provenance::<u8>(address);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

pub fn lacks(level: SimdLevel) -> DeviceError {
    DeviceError::Unsupported(format!("this CPU lacks {level}"))
}

/// `Some($body)`, evaluated with `$S` as the token type of `$level`, or `None` if this build has no
/// kernels for the level.
macro_rules! with_simd {
    ($level:expr, $S:ident => $body:expr) => {
        with_simd!($level, $S => $body;
            #[cfg(target_arch = "x86_64")] Avx512 avx512,
            #[cfg(target_arch = "x86_64")] Avx2 avx2,
            #[cfg(target_arch = "aarch64")] Neon neon,
            Portable portable
        )
    };
    ($level:expr, $S:ident => $body:expr; $($(#[$built:meta])? $name:ident $module:ident),+) => {
        match $level {
            $($(#[$built])? heedful_hal::cpu::SimdLevel::$name => {
                type $S = $crate::cpu::simd::$module::$name;
                Some($body)
            })+
            _ => None,
        }
    };
}
pub(super) use with_simd;

/// Implements `enter`, for a token that proves these target features.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! enter {
    ($features:literal) => {
        #[inline(always)]
        fn enter<R>(self, work: impl FnOnce() -> R) -> R {
            #[cfg_attr(not(heedful_avx512_model), target_feature(enable = $features))]
            #[cfg_attr(heedful_avx512_model, target_feature(enable = "avx2,fma,f16c"))]
            #[inline(never)]
            fn enabled<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: `self` proves that the CPU has the instructions.
            unsafe { enabled(work) }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use enter;

/// Declares `Vector`, a register type that may be cast to and from its lanes.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! vector_of {
    ($register:ty) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct Vector($register);
        // SAFETY: a vector register is f32 lanes with no padding, valid for any bits.
        unsafe impl bytemuck::Zeroable for Vector {}
        // SAFETY: as for `Zeroable`.
        unsafe impl bytemuck::Pod for Vector {}
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use vector_of;

/// Implements operations that are one expression of intrinsics on registers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! lanewise {
    ($($name:ident($($register:ident),+) => $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $(Vector($register): Vector),+) -> Vector {
            // SAFETY: `self` proves that the CPU has the instructions.
            Vector(unsafe { $body })
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use lanewise;

#[cfg(test)]
mod tests;
