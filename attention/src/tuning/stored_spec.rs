//! A spec as a tuning file holds it.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{DType, KvFormat, Spec};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StoredSpec {
    q_heads: usize,
    kv_heads: usize,
    head_dim: usize,
    v_head_dim: usize,
    dtype: StoredType,
    k_dtype: StoredType,
    v_dtype: StoredType,
    page_size: Option<usize>,
    softcap: bool,
    sinks: bool,
    alibi: bool,
    mask: bool,
    bias: bool,
    // Release 0.1 had none of these. They are left out where they are off, so it can read the rest.
    #[serde(default, skip_serializing_if = "is_default")]
    k_format: Option<StoredFormat>,
    #[serde(default, skip_serializing_if = "is_default")]
    v_format: Option<StoredFormat>,
    #[serde(default, skip_serializing_if = "is_default")]
    key_ranges: Option<usize>,
    #[serde(default, skip_serializing_if = "is_default")]
    key_lists: Option<StoredLists>,
    #[serde(default, skip_serializing_if = "is_default")]
    invariant: bool,
}

struct StoredType(DType);

/// A block format by its name, or `{"groups": 4}` for scale tensors.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "the name of a block format, or an object with groups")]
enum StoredFormat {
    Scaled { groups: usize },
    Blocks(String),
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredLists {
    entries: usize,
    index_block: usize,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl From<Spec> for StoredSpec {
    fn from(spec: Spec) -> Self {
        let format = |format| match format {
            KvFormat::Elements => None,
            KvFormat::Scaled { groups } => Some(StoredFormat::Scaled { groups }),
            blocks => Some(StoredFormat::Blocks(blocks.to_string())),
        };
        let lists = spec
            .key_lists
            .map(|lists| StoredLists { entries: lists.entries, index_block: lists.index_block });
        Self {
            q_heads: spec.q_heads,
            kv_heads: spec.kv_heads,
            head_dim: spec.head_dim,
            v_head_dim: spec.v_head_dim,
            dtype: StoredType(spec.dtype),
            k_dtype: StoredType(spec.k_dtype),
            v_dtype: StoredType(spec.v_dtype),
            page_size: spec.page_size,
            softcap: spec.softcap,
            sinks: spec.sinks,
            alibi: spec.alibi,
            mask: spec.mask,
            bias: spec.bias,
            k_format: format(spec.k_format),
            v_format: format(spec.v_format),
            key_ranges: spec.key_ranges,
            key_lists: lists,
            invariant: spec.invariant,
        }
    }
}

impl StoredSpec {
    /// The spec, which is still to be checked.
    pub fn to_spec(&self) -> Result<Spec, String> {
        let format = |stored: &Option<StoredFormat>| match stored {
            None => Ok(KvFormat::Elements),
            Some(StoredFormat::Scaled { groups }) => Ok(KvFormat::Scaled { groups: *groups }),
            Some(StoredFormat::Blocks(name)) => [KvFormat::Q8_0, KvFormat::Q4_0]
                .into_iter()
                .find(|format| format.to_string() == *name)
                .ok_or_else(|| format!("a format is {name:?}, but must be q8_0 or q4_0")),
        };
        let mut spec = Spec::new(self.q_heads, self.kv_heads, self.head_dim, self.dtype.0);
        (spec.v_head_dim, spec.page_size) = (self.v_head_dim, self.page_size);
        (spec.k_dtype, spec.v_dtype) = (self.k_dtype.0, self.v_dtype.0);
        (spec.k_format, spec.v_format) = (format(&self.k_format)?, format(&self.v_format)?);
        (spec.softcap, spec.sinks, spec.alibi) = (self.softcap, self.sinks, self.alibi);
        (spec.mask, spec.bias) = (self.mask, self.bias);
        (spec.key_ranges, spec.invariant) = (self.key_ranges, self.invariant);
        Ok(match self.key_lists {
            Some(StoredLists { entries, index_block }) => spec.with_key_lists(entries, index_block),
            None => spec,
        })
    }
}

impl Serialize for StoredType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.0.name())
    }
}

impl<'de> Deserialize<'de> for StoredType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_option_is_kept_and_a_spec_of_0_1_is_stored_as_it_was() {
        let plain = Spec::new(8, 2, 64, DType::F16);
        let all = plain.with_kv_dtype(DType::I8).with_k_format(KvFormat::Scaled { groups: 2 });
        let all = all.with_v_format(KvFormat::Q4_0).with_key_ranges(3).with_key_lists(16, 128);
        for (spec, fields) in [(plain, 13), (all.with_invariant(), 18)] {
            let json = serde_json::to_value(StoredSpec::from(spec)).unwrap();
            assert_eq!(json.as_object().unwrap().len(), fields);
            assert_eq!(serde_json::from_value::<StoredSpec>(json).unwrap().to_spec(), Ok(spec));
        }
    }
}
