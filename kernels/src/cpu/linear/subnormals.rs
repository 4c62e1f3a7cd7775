//! Running a kernel with subnormals flushed to zero.
//!
//! A state that decays passes through them, and some CPUs take a hundred times longer over each. To
//! test for them would add half to the arithmetic, so the thread's mode is set instead. That also
//! gives every thread the same bits, where a host has set the mode on only some of its own.

/// Calls `kernel`, and then puts the thread's mode back, even after a panic.
///
/// The compiler assumes the usual mode. All that it can get wrong by that is whether a subnormal
/// is kept, so `kernel` must decide no address and no bound by a float.
pub fn flushed(kernel: &mut dyn FnMut()) {
    struct Restore(mode::Bits);

    impl Drop for Restore {
        fn drop(&mut self) {
            mode::set(self.0);
        }
    }

    let before = Restore(mode::get());
    mode::set(before.0 | mode::FLUSH);
    // An opaque call keeps the kernel's arithmetic between the two changes of mode.
    std::hint::black_box(kernel)();
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
mod mode {
    use std::arch::asm;

    pub type Bits = u32;

    /// MXCSR's "flush to zero" and "denormals are zero".
    pub const FLUSH: Bits = 1 << 15 | 1 << 6;

    pub fn get() -> Bits {
        let mut bits = 0;
        // SAFETY: it writes four bytes, to `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack)) };
        bits
    }

    pub fn set(bits: Bits) {
        // SAFETY: the bits are the thread's own but for `FLUSH`, whose effect `flushed` bounds.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

#[cfg(all(target_arch = "aarch64", not(miri)))]
mod mode {
    use std::arch::asm;

    pub type Bits = u64;

    /// FPCR's "flush to zero".
    pub const FLUSH: Bits = 1 << 24;

    pub fn get() -> Bits {
        let bits;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack)) };
        bits
    }

    pub fn set(bits: Bits) {
        // SAFETY: the bits are the thread's own but for `FLUSH`, whose effect `flushed` bounds.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

#[cfg(any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod mode {
    pub type Bits = u8;

    pub const FLUSH: Bits = 0;

    pub fn get() -> Bits {
        0
    }

    pub fn set(_: Bits) {}
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn subnormals_are_flushed_inside_and_kept_after() {
        let halved = || (black_box(f32::MIN_POSITIVE) / black_box(2.0)).to_bits();
        let mut inside = 1;
        flushed(&mut || inside = halved());
        assert_eq!((inside == 0, halved()), (mode::FLUSH != 0, 1 << 22));
    }
}
