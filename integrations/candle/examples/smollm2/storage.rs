//! The ways in which the cache can store keys and values.

use heedful::{DType, KvFormat, Spec};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Storage {
    F32,
    F16,
    Bf16,
    /// With no scale
    F8e4m3,
    /// With a scale for each token and head
    F8e4m3Scaled,
    /// With a scale for each token and head
    I8,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
}

impl Storage {
    fn parts(self) -> (DType, KvFormat) {
        let scaled = KvFormat::Scaled { groups: 1 };
        match self {
            Self::F32 => (DType::F32, KvFormat::Elements),
            Self::F16 => (DType::F16, KvFormat::Elements),
            Self::Bf16 => (DType::BF16, KvFormat::Elements),
            Self::F8e4m3 => (DType::F8E4M3, KvFormat::Elements),
            Self::F8e4m3Scaled => (DType::F8E4M3, scaled),
            Self::I8 => (DType::I8, scaled),
            Self::Q8_0 => (DType::U8, KvFormat::Q8_0),
            Self::Q4_0 => (DType::U8, KvFormat::Q4_0),
        }
    }

    /// `spec` with K and V stored in these ways.
    pub fn apply([k, v]: [Self; 2], mut spec: Spec) -> Spec {
        ((spec.k_dtype, spec.k_format), (spec.v_dtype, spec.v_format)) = (k.parts(), v.parts());
        spec
    }
}
