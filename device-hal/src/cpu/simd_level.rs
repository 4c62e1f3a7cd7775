//! Which vector instructions the host has.

use std::str::FromStr;

use strum::{Display, IntoStaticStr, VariantArray};

use crate::{DeviceError, by_name};

/// A set of vector instructions that CPU programs can be built on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum SimdLevel {
    /// Plain Rust, vectorised by the compiler for the build's baseline.
    Portable,
    /// Arm's 128-bit Advanced SIMD.
    Neon,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
}

impl SimdLevel {
    /// Every level, slowest first.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The fastest level that this CPU has.
    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::Portable)
    }

    /// The levels that this CPU has, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|level| level.is_available())
    }

    /// Whether this CPU has the level's instructions.
    pub fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("neon"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 if cfg!(heedful_avx512_model) => Self::Avx2.is_available(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && has!("avx512f")
                    && has!("avx512bw")
                    && has!("avx512dq")
                    && has!("avx512vl")
            }
            _ => false,
        }
    }

    /// The name that [`FromStr`] accepts.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl FromStr for SimdLevel {
    type Err = DeviceError;

    fn from_str(name: &str) -> Result<Self, DeviceError> {
        by_name("the SIMD level", name)
    }
}
