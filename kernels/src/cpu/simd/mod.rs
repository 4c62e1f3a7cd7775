//! The vector operations that the kernels are written in, and a token for each instruction set.
//!
//! A token can only be had from [`Simd::detect`], so holding one proves that the CPU has the
//! instructions, and arithmetic is safe. Every operation is inlined into [`Simd::enter`].

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

use bytemuck::Pod;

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

    /// Vectors of query rows in a prefill panel.
    const PANEL_VECTORS: usize;
    /// Scalars that the prefill microkernel broadcasts against a panel. Its accumulators, the
    /// product of the two, must fit the registers beside one step's operands.
    const BROADCASTS: usize;
    /// Registers that the decode microkernels may fill with sums.
    const DECODE_ACCUMULATORS: usize;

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
    /// Shifts each lane's bits left by 23, so that its lowest become an exponent.
    fn shift_into_exponent(self, a: Self::Vector) -> Self::Vector;
    /// `a0 b0 a1 b1 ..`, over two vectors.
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// The sum of each vector's lanes.
    fn sum4(self, vectors: [Self::Vector; 4]) -> [f32; 4];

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
    /// Two loads of e4m3, whose 16-bit steps can share a register.
    ///
    /// # Safety
    ///
    /// As for [`load_f16`](Self::load_f16), at both addresses.
    #[inline(always)]
    unsafe fn load_e4m3_pair(self, [a, b]: [*const u8; 2]) -> [Self::Vector; 2] {
        // SAFETY: the contract is the caller's.
        unsafe { [self.load_e4m3(a), self.load_e4m3(b)] }
    }
    /// # Safety
    ///
    /// As for [`load_f16`](Self::load_f16).
    unsafe fn load_e5m2(self, from: *const u8) -> Self::Vector;
    /// The lanes rounded to f16, at the start of the result.
    fn to_f16(self, a: Self::Vector) -> VectorBytes;

    /// `bytes`, which are fewer than a vector's, followed by zeros.
    #[inline(always)]
    fn pad_with_zeros(self, bytes: &[u8]) -> VectorBytes {
        let mut padded = [0; size_of::<VectorBytes>()];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    /// Transposes a square of lanes. Its vectors lie a stride apart, on either side.
    #[inline(always)]
    fn transpose(
        self,
        from: &[Self::Vector],
        from_stride: usize,
        to: &mut [Self::Vector],
        to_stride: usize,
    ) {
        let mut rows = [self.zero(); MAX_LANES];
        for (i, row) in rows.iter_mut().enumerate().take(Self::LANES) {
            *row = from[i * from_stride];
        }
        // Each perfect shuffle rotates an element's index by one bit, from its row to its lane.
        for _ in 0..Self::LANES.ilog2() {
            let before = rows;
            for i in 0..Self::LANES / 2 {
                [rows[2 * i], rows[2 * i + 1]] =
                    self.interleave(before[i], before[i + Self::LANES / 2]);
            }
        }
        for (i, &row) in rows.iter().enumerate().take(Self::LANES) {
            to[i * to_stride] = row;
        }
    }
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
pub fn prefetch(address: *const u8) {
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

/// Evaluates `$body` with `$S` as the token type of `$level`.
macro_rules! with_simd {
    ($level:expr, $S:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            heedful_hal::cpu::SimdLevel::Avx512 => {
                type $S = $crate::cpu::simd::avx512::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            heedful_hal::cpu::SimdLevel::Avx2 => {
                type $S = $crate::cpu::simd::avx2::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            heedful_hal::cpu::SimdLevel::Neon => {
                type $S = $crate::cpu::simd::neon::Neon;
                $body
            }
            _ => {
                type $S = $crate::cpu::simd::portable::Portable;
                $body
            }
        }
    };
}
pub(super) use with_simd;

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
