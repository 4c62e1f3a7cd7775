//! The one word by which a user says how K or V is stored.

use std::{fmt, str::FromStr};

use heedful::{DType, KvFormat, Spec};

/// How K and V are stored: one type for both, as in `q8_0`, or K's and then V's, as in `q8_0/q4_0`.
///
/// A type is `f32`, `f16`, `bf16`, `f8e4m3`, `f8e5m2`, `q8_0`, `q4_0`, or `i8`, which has a scale
/// for each token and head.
///
/// ```
/// use heedful::{DType, KvFormat, Spec};
/// use heedful_benches::KvTypes;
///
/// let spec = "q8_0/f16".parse::<KvTypes>()?.apply(Spec::new(32, 8, 128, DType::F32));
/// assert_eq!((spec.k_format, spec.v_dtype), (KvFormat::Q8_0, DType::F16));
/// # Ok::<(), String>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KvTypes {
    pub(crate) k: KvType,
    pub(crate) v: KvType,
}

/// How one of K and V is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct KvType {
    pub dtype: DType,
    pub format: KvFormat,
}

impl KvTypes {
    /// The types of `spec`.
    pub fn of(spec: &Spec) -> Self {
        Self {
            k: KvType { dtype: spec.k_dtype, format: spec.k_format },
            v: KvType { dtype: spec.v_dtype, format: spec.v_format },
        }
    }

    /// Gives `spec` these types.
    pub fn apply(self, mut spec: Spec) -> Spec {
        (spec.k_dtype, spec.k_format) = (self.k.dtype, self.k.format);
        (spec.v_dtype, spec.v_format) = (self.v.dtype, self.v.format);
        spec
    }
}

impl KvType {
    pub const NAMES: &str = "f32, f16, bf16, f8e4m3, f8e5m2, i8, q8_0 or q4_0";

    pub fn named(name: &str) -> Option<Self> {
        let floats = DType::FLOATS.iter().map(|&dtype| (dtype, KvFormat::Elements));
        let quantized = [
            (DType::I8, KvFormat::Scaled { groups: 1 }),
            (DType::U8, KvFormat::Q8_0),
            (DType::U8, KvFormat::Q4_0),
        ];
        let mut all = floats.chain(quantized).map(|(dtype, format)| Self { dtype, format });
        all.find(|known| known.to_string().eq_ignore_ascii_case(name))
    }

    /// How many scales a head of one key has beside it.
    pub fn scales(self) -> Option<usize> {
        if let KvFormat::Scaled { groups } = self.format { Some(groups) } else { None }
    }

    /// The size of one head of one key, with its scales.
    pub fn head_bytes(self, dim: usize) -> usize {
        let scales = self.scales().unwrap_or(0) * size_of::<f32>();
        self.format.stored_len(dim) * self.dtype.size() + scales
    }
}

/// The size of one key and its value in all the KV heads. In the latent form, V is a part of K.
pub(crate) fn key_bytes(spec: &Spec, latent: bool) -> usize {
    let KvTypes { k, v } = KvTypes::of(spec);
    let v_bytes = if latent { 0 } else { v.head_bytes(spec.v_head_dim) };
    spec.kv_heads * (k.head_bytes(spec.head_dim) + v_bytes)
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.dtype, self.format) {
            (DType::I8, KvFormat::Elements) => f.write_str("i8 without scales"),
            (dtype, KvFormat::Elements) | (dtype @ DType::I8, KvFormat::Scaled { groups: 1 }) => {
                dtype.fmt(f)
            }
            (DType::U8, blocks) => blocks.fmt(f),
            (dtype, format) => write!(f, "{dtype} {format}"),
        }
    }
}

impl fmt::Display for KvTypes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.k == self.v { self.k.fmt(f) } else { write!(f, "{}/{}", self.k, self.v) }
    }
}

impl FromStr for KvTypes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (k, v) = text.split_once('/').unwrap_or((text, text));
        let both = KvType::named(k.trim()).zip(KvType::named(v.trim()));
        both.map(|(k, v)| Self { k, v }).ok_or_else(|| {
            let names = KvType::NAMES;
            format!("the type is {text:?}, but must be {names}, or K's and V's as in q8_0/q4_0")
        })
    }
}
