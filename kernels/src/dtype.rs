//! Element types, and the scalar conversions that every device must agree with.

use std::str::FromStr;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use heedful_hal::by_name;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr, VariantArray};

/// The type of a tensor's elements.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Display,
    IntoStaticStr,
    VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "lowercase")]
#[serde(into = "&str", try_from = "String")]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// 8-bit float that reaches 448 and has no infinity (PyTorch's `float8_e4m3fn`). K and V only.
    F8E4M3,
    /// 8-bit float that reaches 57,344. K and V only.
    F8E5M2,
    /// One byte, true unless it is zero. Masks only.
    Bool,
    /// 8-bit integer. K and V only, with [scales](crate::KvFormat::Scaled) or one stated scale.
    I8,
    /// A byte of K or V in a block [format](crate::KvFormat).
    U8,
    /// 32-bit integer. Key lists only.
    I32,
}

impl DType {
    /// The floating-point types, any of which K and V may have.
    pub const FLOATS: &[Self] = &[Self::F32, Self::F16, Self::BF16, Self::F8E4M3, Self::F8E5M2];

    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::F8E4M3 | Self::F8E5M2 | Self::Bool | Self::I8 | Self::U8 => 1,
        }
    }

    /// The name that [`FromStr`] accepts.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The largest finite value.
    pub const fn largest(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::F16 => f16::MAX.to_f32_const(),
            Self::BF16 => bf16::MAX.to_f32_const(),
            Self::F8E4M3 => 448.0,
            Self::F8E5M2 => 57_344.0,
            Self::Bool => 1.0,
            Self::I8 => i8::MAX as f32,
            Self::U8 => u8::MAX as f32,
            Self::I32 => i32::MAX as f32,
        }
    }

    /// The value of the element whose bits are the low bits of `bits`. This is exact, except for an
    /// `I32` beyond 2²⁴.
    #[inline]
    pub fn decode(self, bits: u32) -> f32 {
        match self {
            Self::F32 => f32::from_bits(bits),
            Self::F16 => f16::from_bits(bits as u16).to_f32(),
            Self::BF16 => bf16::from_bits(bits as u16).to_f32(),
            Self::F8E4M3 => F8E4M3::from_bits(bits as u8).to_f32(),
            // The high byte of an f16, infinities included.
            Self::F8E5M2 => f16::from_bits((bits as u16) << 8).to_f32(),
            Self::Bool => f32::from(bits as u8 != 0),
            Self::I8 => f32::from(bits as i8),
            Self::U8 => f32::from(bits as u8),
            Self::I32 => bits as i32 as f32,
        }
    }

    /// The bits of the element nearest to `value`, with ties to even.
    ///
    /// The 8-bit floats and the integers saturate at the ends of their ranges. NaN stays NaN, or
    /// becomes an integer's zero.
    #[inline]
    pub fn encode(self, value: f32) -> u32 {
        match self {
            Self::F32 => value.to_bits(),
            Self::F16 => f16::from_f32(value).to_bits().into(),
            Self::BF16 => bf16::from_f32(value).to_bits().into(),
            Self::F8E4M3 => F8E4M3::from_f32(value).to_bits().into(),
            Self::F8E5M2 => F8E5M2::from_f32(value).to_bits().into(),
            Self::Bool => (value != 0.0).into(),
            Self::I8 => (value.round_ties_even() as i8).cast_unsigned().into(),
            Self::U8 => (value.round_ties_even() as u8).into(),
            Self::I32 => (value.round_ties_even() as i32).cast_unsigned(),
        }
    }

    /// The values of the little-endian elements in `bytes`.
    pub fn decode_all(self, bytes: &[u8]) -> Vec<f32> {
        let bits = |element: &[u8]| element.iter().rfold(0, |bits, &b| bits << 8 | u32::from(b));
        bytes.chunks_exact(self.size()).map(|element| self.decode(bits(element))).collect()
    }

    /// The little-endian elements nearest to `values`.
    pub fn encode_all(self, values: &[f32]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(values.len() * self.size());
        for &value in values {
            bytes.extend(self.encode(value).to_le_bytes().into_iter().take(self.size()));
        }
        bytes
    }
}

impl FromStr for DType {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        by_name("the type", name).map_err(|error| error.to_string())
    }
}

impl TryFrom<String> for DType {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::DType::*;

    #[test]
    fn fp8_saturates_rather_than_overflowing() {
        for (dtype, largest) in [(F8E4M3, 448.0), (F8E5M2, 57344.0)] {
            for value in [largest * 1.2, 1e30, f32::INFINITY] {
                assert_eq!(dtype.decode(dtype.encode(value)), largest);
                assert_eq!(dtype.decode(dtype.encode(-value)), -largest);
            }
            assert!(dtype.decode(dtype.encode(f32::NAN)).is_nan());
        }
    }

    #[test]
    fn every_finite_fp8_value_survives_a_round_trip() {
        for (dtype, finite) in [(F8E4M3, 254), (F8E5M2, 248)] {
            let kept = (0..256).filter(|&bits| dtype.decode(bits).is_finite());
            assert_eq!(
                kept.filter(|&bits| dtype.encode(dtype.decode(bits)) == bits).count(),
                finite
            );
        }
    }
}
