//! The instructions of AVX-512: Rust's intrinsics, and two that are written out.

use std::arch::asm;
pub use std::arch::x86_64::*;

/// Given the intrinsic, the compiler regroups the additions, and the sums spill.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
pub fn dot_512(a: __m512i, b: __m512i, mut sums: __m512i) -> __m512i {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// The high halves of `a`'s and `b`'s lanes, as pairs.
///
/// Given the intrinsic, the compiler chooses `vpermt2w`, which costs three times as much.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
pub fn high_halves(a: __m512i, mut b: __m512i) -> __m512i {
    let down = _mm512_broadcast_i32x4(_mm_setr_epi32(0x0302, 0x0706, 0x0b0a, 0x0f0e));
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("vpshufb {} {{{}}}, {}, {}", inout(zmm_reg) b, in(kreg) 0x3333_3333_3333_3333u64, in(zmm_reg) a, in(zmm_reg) down, options(pure, nomem, nostack, preserves_flags));
    }
    b
}
