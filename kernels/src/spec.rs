//! What is fixed about a kind of attention layer, and so may be compiled into its kernels.

use crate::DType;

/// The heads, types and features of an attention layer.
///
/// It holds nothing that tells one layer from another of its kind, so such layers share programs.
/// The values of the features that it turns on are given when a plan runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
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
    pub softcap: bool,
    /// Whether each head has a sink: a logit that takes probability but has no value.
    pub sinks: bool,
    /// Whether each head has an ALiBi slope.
    pub alibi: bool,
    /// Whether a boolean tensor hides keys, besides the plan's [`Mask`](crate::Mask).
    pub mask: bool,
    /// Whether a tensor is added to the scores.
    pub bias: bool,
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
