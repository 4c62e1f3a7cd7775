//! What is fixed about a kind of attention layer, and so may be compiled into its kernels.

use serde::{Deserialize, Serialize};

use crate::{DType, KvFormat};

/// The heads, types and features of an attention layer.
///
/// It holds nothing that tells one layer from another of its kind, so such layers share programs.
/// The values of the features that it turns on are given when a plan runs.
///
/// ```
/// # use heedful_kernels::{DType, KvFormat, Spec};
/// // GQA with 32 query heads over 8 KV heads of size 128, on a q8_0 cache with pages of 16 keys.
/// let spec = Spec::new(32, 8, 128, DType::F16).paged(16).with_kv_format(KvFormat::Q8_0);
/// assert_eq!(spec.group_size(), 4);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Spec {
    /// Query heads: a whole multiple of `kv_heads`.
    pub q_heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The size of a head of Q and of K.
    pub head_dim: usize,
    /// The size of a head of V and of the output.
    pub v_head_dim: usize,
    /// The type of Q, of the output, and of new keys and values before they are appended.
    pub dtype: DType,
    /// The type that K is stored in.
    pub k_dtype: DType,
    /// The type that V is stored in.
    pub v_dtype: DType,
    /// Keys in a page of the KV cache, or `None` if K and V are plain tensors.
    pub page_size: Option<usize>,
    /// Whether scores are capped by `softcap * tanh(score / softcap)`.
    #[serde(default)]
    pub softcap: bool,
    /// Whether each head has a sink: a logit that takes probability but has no value.
    #[serde(default)]
    pub sinks: bool,
    /// Whether each head has an ALiBi slope.
    #[serde(default)]
    pub alibi: bool,
    /// Whether a boolean tensor hides keys, besides the plan's [`Mask`](crate::Mask).
    #[serde(default)]
    pub mask: bool,
    /// Whether a tensor is added to the scores.
    #[serde(default)]
    pub bias: bool,
    /// How K's stored elements give its values.
    #[serde(default)]
    pub k_format: KvFormat,
    /// How V's stored elements give its values.
    #[serde(default)]
    pub v_format: KvFormat,
    /// The most key ranges that a query may have, if each batch gives key ranges.
    pub key_ranges: Option<usize>,
    /// The size of the key lists, if each layer gives them.
    pub key_lists: Option<KeyLists>,
    /// Whether a row has the same bits however its prompt is cut into steps.
    #[serde(default)]
    pub invariant: bool,
}

/// The size of the lists by which a sparse layer chooses each query's keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyLists {
    /// The most entries that a list may have.
    pub entries: usize,
    /// The keys that one entry stands for: key `j` is listed if `j / index_block` is.
    pub index_block: usize,
}

impl Spec {
    /// Plain attention with no cache, all in `dtype`.
    pub fn new(q_heads: usize, kv_heads: usize, head_dim: usize, dtype: DType) -> Self {
        Self {
            q_heads,
            kv_heads,
            head_dim,
            v_head_dim: head_dim,
            dtype,
            k_dtype: dtype,
            v_dtype: dtype,
            page_size: None,
            softcap: false,
            sinks: false,
            alibi: false,
            mask: false,
            bias: false,
            k_format: KvFormat::Elements,
            v_format: KvFormat::Elements,
            key_ranges: None,
            key_lists: None,
            invariant: false,
        }
    }

    /// Reads K and V from a cache with this many keys in a page.
    pub fn paged(self, page_size: usize) -> Self {
        Self { page_size: Some(page_size), ..self }
    }

    /// Gives V a head size of its own.
    pub fn with_v_head_dim(self, v_head_dim: usize) -> Self {
        Self { v_head_dim, ..self }
    }

    /// Stores K and V in another type than Q's.
    pub fn with_kv_dtype(self, dtype: DType) -> Self {
        Self { k_dtype: dtype, v_dtype: dtype, ..self }
    }

    /// Stores K in `format`. A block format also makes its type `U8`.
    pub fn with_k_format(self, format: KvFormat) -> Self {
        Self { k_format: format, k_dtype: format.dtype().unwrap_or(self.k_dtype), ..self }
    }

    /// Stores V in `format`. A block format also makes its type `U8`.
    pub fn with_v_format(self, format: KvFormat) -> Self {
        Self { v_format: format, v_dtype: format.dtype().unwrap_or(self.v_dtype), ..self }
    }

    /// Stores both K and V in `format`.
    pub fn with_kv_format(self, format: KvFormat) -> Self {
        self.with_k_format(format).with_v_format(format)
    }

    /// Turns on key ranges, of which no query has more than `most_per_query`.
    pub fn with_key_ranges(self, most_per_query: usize) -> Self {
        Self { key_ranges: Some(most_per_query), ..self }
    }

    /// Turns on key lists of at most `most_entries`, each of which names `index_block` keys.
    pub fn with_key_lists(self, most_entries: usize, index_block: usize) -> Self {
        Self { key_lists: Some(KeyLists { entries: most_entries, index_block }), ..self }
    }

    /// Gives a row the same bits in prefill, chunked prefill, speculation and decode.
    pub fn with_invariant(self) -> Self {
        Self { invariant: true, ..self }
    }

    /// Turns on the logit softcap.
    pub fn with_softcap(self) -> Self {
        Self { softcap: true, ..self }
    }

    /// Turns on attention sinks.
    pub fn with_sinks(self) -> Self {
        Self { sinks: true, ..self }
    }

    /// Turns on ALiBi.
    pub fn with_alibi(self) -> Self {
        Self { alibi: true, ..self }
    }

    /// Turns on the boolean mask tensor.
    pub fn with_mask(self) -> Self {
        Self { mask: true, ..self }
    }

    /// Turns on the additive bias tensor.
    pub fn with_bias(self) -> Self {
        Self { bias: true, ..self }
    }

    /// How many query heads read each KV head.
    pub fn group_size(&self) -> usize {
        self.q_heads / self.kv_heads.max(1)
    }
}
