//! How K or V is stored, and the one word by which users and files say so.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{DType, KvFormat, Spec};

/// How one of K and V is stored.
///
/// | Name | Elements |
/// |---|---|
/// | `f32`, `f16`, `bf16`, `f8e4m3`, `f8e5m2` | Floats |
/// | `q8_0`, `q4_0`, .. | ggml's [blocks](KvFormat::BLOCKS) |
/// | `i8`, `f8e4m3-scaled`, `f8e5m2-scaled` | With a scale for each token and head |
/// | `i8-scaled-4`, `f8e4m3-scaled-4`, .. | With a scale for each of that many groups of a head |
/// | `i8-unscaled` | With one scale for the whole tensor, which each call states |
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KvType {
    /// The type of the stored tensor.
    pub dtype: DType,
    /// How its elements give the values.
    pub format: KvFormat,
}

/// How K and V are stored: one [type](KvType) for both, or K's and then V's, as in `q8_0/q4_0`.
///
/// ```
/// # use heedful_kernels::{DType, KvFormat, KvTypes, Spec};
/// let spec = "q8_0/f16".parse::<KvTypes>()?.apply(Spec::new(32, 8, 128, DType::F32));
/// assert_eq!((spec.k_format, spec.v_dtype), (KvFormat::Q8_0, DType::F16));
/// # Ok::<(), String>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KvTypes {
    /// K's.
    pub k: KvType,
    /// V's.
    pub v: KvType,
}

impl KvType {
    /// The types that have a plain name: the floats, `i8` and the blocks.
    pub fn named() -> impl Iterator<Item = Self> {
        let floats = DType::FLOATS.iter().map(|&dtype| Self::from(dtype));
        let blocks = KvFormat::BLOCKS.iter().map(|&format| Self { dtype: DType::U8, format });
        floats.chain([Self::scaled(DType::I8, 1)]).chain(blocks)
    }

    fn scaled(dtype: DType, groups: usize) -> Self {
        Self { dtype, format: KvFormat::Scaled { groups } }
    }

    /// How many scales a head of one key has beside it, if there is a tensor of them.
    pub fn groups(self) -> Option<usize> {
        if let KvFormat::Scaled { groups } = self.format { Some(groups) } else { None }
    }

    /// The size of one head of one key, with its scales.
    pub fn head_bytes(self, dim: usize) -> usize {
        let scales = self.groups().unwrap_or(0) * size_of::<f32>();
        self.format.stored_len(dim) * self.dtype.size() + scales
    }
}

/// Elements that are their own values.
impl From<DType> for KvType {
    fn from(dtype: DType) -> Self {
        Self { dtype, format: KvFormat::Elements }
    }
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
    pub fn apply(self, spec: Spec) -> Spec {
        let Self { k, v } = self;
        Spec { k_dtype: k.dtype, k_format: k.format, v_dtype: v.dtype, v_format: v.format, ..spec }
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match (self.dtype, self.format) {
            (DType::I8, KvFormat::Elements) => "i8-unscaled".into(),
            (DType::I8, KvFormat::Scaled { groups: 1 }) => "i8".into(),
            (dtype, KvFormat::Elements) => dtype.to_string(),
            (dtype, KvFormat::Scaled { groups: 1 }) => format!("{dtype}-scaled"),
            (dtype, KvFormat::Scaled { groups }) => format!("{dtype}-scaled-{groups}"),
            (_, blocks) => blocks.to_string(),
        })
    }
}

impl fmt::Display for KvTypes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.k == self.v { self.k.fmt(f) } else { f.pad(&format!("{}/{}", self.k, self.v)) }
    }
}

impl FromStr for KvType {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let groups = name.rsplit_once('-').and_then(|(_, groups)| groups.parse().ok());
        let bytes = [DType::I8, DType::F8E4M3, DType::F8E5M2];
        let scaled = bytes.map(|dtype| Self::scaled(dtype, groups.unwrap_or(1)));
        let mut all = Self::named().chain(scaled).chain([DType::I8.into()]);
        all.find(|known| known.to_string().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let known = Vec::from_iter(Self::named().map(|known| known.to_string())).join(", ");
            format!("the type is {name:?}, but must be one of {known}")
        })
    }
}

impl FromStr for KvTypes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (k, v) = text.split_once('/').unwrap_or((text, text));
        let side = |name: &str| {
            name.parse().map_err(|why| format!("{why}, or K's and V's as in q8_0/q4_0"))
        };
        Ok(Self { k: side(k)?, v: side(v)? })
    }
}

macro_rules! serde_by_name {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }
    )*};
}
serde_by_name!(KvType, KvTypes);

/// A format in a file: its name, or `{"groups": 4}` for scale tensors.
#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "the name of a block format, or an object with groups")]
enum FormatInFile {
    Scaled { groups: usize },
    Named(String),
}

impl Serialize for KvFormat {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Scaled { groups } => FormatInFile::Scaled { groups }.serialize(serializer),
            named => serializer.collect_str(&named),
        }
    }
}

impl<'de> Deserialize<'de> for KvFormat {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match FormatInFile::deserialize(deserializer)? {
            FormatInFile::Scaled { groups } => Ok(Self::Scaled { groups }),
            FormatInFile::Named(name) => name.parse().map_err(de::Error::custom),
        }
    }
}

/// Reads the name of a block format, or `elements`.
impl FromStr for KvFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let mut all = Self::BLOCKS.iter().copied().chain([Self::Elements]);
        all.find(|known| known.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known = Vec::from_iter(Self::BLOCKS.iter().map(Self::to_string)).join(", ");
            format!("the format is {name:?}, but must be one of {known}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_reads_back_as_it_is_written() {
        let others = ["i8-unscaled", "f8e4m3-scaled", "i8-scaled-4", "q8_0/q4_0"].map(String::from);
        for name in KvType::named().map(|known| known.to_string()).chain(others) {
            assert_eq!(name.to_uppercase().parse::<KvTypes>().unwrap().to_string(), name);
        }
        assert_eq!("i8".parse::<KvType>().unwrap().groups(), Some(1));
        for name in ["", "u8", "f16-scaled", "q8_0/", "i8-scaled-x"] {
            assert!(name.parse::<KvTypes>().unwrap_err().contains("must be one of f32, f16"));
        }
    }
}
