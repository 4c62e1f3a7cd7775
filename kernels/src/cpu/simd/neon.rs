//! NEON: 32 registers of 4 lanes.

use std::arch::{aarch64::*, asm};

use heedful_hal::cpu::SimdLevel;

use super::{Simd, VectorBytes, enter, lanewise, vector_of};

#[derive(Clone, Copy)]
pub struct Neon(());

vector_of!(float32x4_t);

const LANE_BITS: [u32; 4] = [1, 2, 4, 8];

impl Neon {
    /// The intrinsic for this takes a half-precision type that is not stable.
    #[inline(always)]
    fn widen(self, halves: uint16x4_t) -> Vector {
        let wide;
        // SAFETY: `self` proves the instruction, which touches only these registers.
        unsafe {
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack));
        }
        Vector(wide)
    }
}

impl Simd for Neon {
    type Vector = Vector;
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    fn detect() -> Option<Self> {
        SimdLevel::Neon.is_available().then_some(Self(()))
    }

    enter!("neon");

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        Vector(unsafe { vdupq_n_f32(value) })
    }

    lanewise! {
        add(a, b) => vaddq_f32(a, b);
        sub(a, b) => vsubq_f32(a, b);
        mul(a, b) => vmulq_f32(a, b);
        div(a, b) => vdivq_f32(a, b);
        mul_add(a, b, c) => vfmaq_f32(c, a, b);
        max(a, b) => vmaxq_f32(a, b);
        select_less(a, b, then, otherwise) => vbslq_f32(vcltq_f32(a, b), then, otherwise);
        shift_into_exponent(a) => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)));
    }

    #[inline(always)]
    fn transpose_quads(
        self,
        [Vector(a), Vector(b), Vector(c), Vector(d)]: [Vector; 4],
    ) -> [Vector; 4] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let (ac_low, ac_high) = (vzip1q_f32(a, c), vzip2q_f32(a, c));
            let (bd_low, bd_high) = (vzip1q_f32(b, d), vzip2q_f32(b, d));
            [
                Vector(vzip1q_f32(ac_low, bd_low)),
                Vector(vzip2q_f32(ac_low, bd_low)),
                Vector(vzip1q_f32(ac_high, bd_high)),
                Vector(vzip2q_f32(ac_high, bd_high)),
            ]
        }
    }

    #[inline(always)]
    fn max4(self, [Vector(a), Vector(b), Vector(c), Vector(d)]: [Vector; 4]) -> [f32; 4] {
        // SAFETY: `self` proves that the CPU has the instructions.
        bytemuck::cast(Vector(unsafe { vpmaxq_f32(vpmaxq_f32(a, b), vpmaxq_f32(c, d)) }))
    }

    #[inline(always)]
    fn differing_lanes(self, Vector(a): Vector, Vector(b): Vector) -> u32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { vaddvq_u32(vbicq_u32(vld1q_u32(LANE_BITS.as_ptr()), vceqq_f32(a, b))) }
    }

    #[inline(always)]
    fn select_lanes(self, bits: u32, Vector(then): Vector, Vector(otherwise): Vector) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let chosen = vtstq_u32(vdupq_n_u32(bits), vld1q_u32(LANE_BITS.as_ptr()));
            Vector(vbslq_f32(chosen, then, otherwise))
        }
    }

    #[inline(always)]
    unsafe fn load_quads(self, from: *const f32, _: usize) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 16 bytes.
        Vector(unsafe { vld1q_f32(from) })
    }

    #[inline(always)]
    fn sum4(self, [Vector(a), Vector(b), Vector(c), Vector(d)]: [Vector; 4]) -> [f32; 4] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let ab = vaddq_f32(
                vcombine_f32(vget_low_f32(a), vget_low_f32(b)),
                vcombine_f32(vget_high_f32(a), vget_high_f32(b)),
            );
            let cd = vaddq_f32(
                vcombine_f32(vget_low_f32(c), vget_low_f32(d)),
                vcombine_f32(vget_high_f32(c), vget_high_f32(d)),
            );
            bytemuck::cast(Vector(vpaddq_f32(ab, cd)))
        }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 8 bytes.
        self.widen(unsafe { vreinterpret_u16_u8(vld1_u8(from)) })
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 8 bytes.
        Vector(unsafe {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(from))))
        })
    }

    #[inline(always)]
    unsafe fn load_e4m3(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 4 bytes.
        self.widen(unsafe {
            let bytes = vcreate_s8(from.cast::<u32>().read_unaligned().into());
            let shifted = vreinterpret_u16_s16(vget_low_s16(vshll_n_s8::<7>(bytes)));
            veor_u16(shifted, vand_u16(vadd_u16(shifted, vdup_n_u16(0x80)), vdup_n_u16(0x4000)))
        })
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 4 bytes.
        unsafe {
            let bytes = vcreate_s8(from.cast::<u32>().read_unaligned().into());
            Vector(vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes)))))
        }
    }

    #[inline(always)]
    unsafe fn load_q4_pair(self, quants: *const u8, pair: usize, d: Vector) -> [Vector; 2] {
        // SAFETY: `self` proves the instructions, and the caller the 16 bytes.
        unsafe {
            let bytes = vld1_u8(quants.add(pair % 2 * 8));
            let q = if pair < 2 { vand_u8(bytes, vdup_n_u8(15)) } else { vshr_n_u8::<4>(bytes) };
            let centred = vsubl_s8(vreinterpret_s8_u8(q), vdup_n_s8(8));
            let (low, high) = (vmovl_s16(vget_low_s16(centred)), vmovl_high_s16(centred));
            [self.mul(Vector(vcvtq_f32_s32(low)), d), self.mul(Vector(vcvtq_f32_s32(high)), d)]
        }
    }

    #[inline(always)]
    fn splat_f16(self, bits: u16) -> Vector {
        // SAFETY: `self` proves that the CPU has the instructions.
        self.widen(unsafe { vdup_n_u16(bits) })
    }

    #[inline(always)]
    unsafe fn load_e5m2(self, from: *const u8) -> Vector {
        // SAFETY: `self` proves the instructions, and the caller the 4 bytes.
        self.widen(unsafe {
            vget_low_u16(vshll_n_u8::<8>(vcreate_u8(from.cast::<u32>().read_unaligned().into())))
        })
    }

    #[inline(always)]
    fn to_f16(self, Vector(a): Vector) -> VectorBytes {
        let halves: u64;
        // SAFETY: `self` proves the instruction, which touches only these registers.
        unsafe {
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) a, options(pure, nomem, nostack));
        }
        bytemuck::cast([halves; 8])
    }
}
