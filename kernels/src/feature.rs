//! The options that a device must say it understands before it is given them.

use strum::{Display, IntoStaticStr, VariantArray};

use crate::{DType, KvFormat, Spec};

/// Something that a back end may or may not understand.
///
/// A back end lists its own in [`Kernels::features`](crate::Kernels::features).
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Display, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Feature {
    /// A paged KV cache.
    Paged,
    /// The logit softcap.
    Softcap,
    /// Attention sinks.
    Sinks,
    /// ALiBi slopes.
    Alibi,
    /// A boolean mask tensor.
    Mask,
    /// An additive bias tensor.
    Bias,
    /// K or V in an 8-bit float.
    Fp8,
    /// Key ranges for each query.
    KeyRanges,
    /// Key lists for each layer.
    #[strum(serialize = "key_indices")]
    KeyLists,
    /// The same bits for a row however its prompt is cut.
    Invariant,
    /// K or V in 8-bit integers.
    #[strum(serialize = "i8")]
    Int8,
    /// Scale tensors beside K or V.
    Scales,
    /// K or V in ggml's `q8_0` blocks.
    #[strum(serialize = "q8_0")]
    Q8_0,
    /// K or V in ggml's `q4_0` blocks.
    #[strum(serialize = "q4_0")]
    Q4_0,
    /// K or V in ggml's `q4_1` blocks.
    #[strum(serialize = "q4_1")]
    Q4_1,
    /// K or V in ggml's `q5_0` blocks.
    #[strum(serialize = "q5_0")]
    Q5_0,
    /// K or V in ggml's `q5_1` blocks.
    #[strum(serialize = "q5_1")]
    Q5_1,
    /// K or V in ggml's `iq4_nl` blocks.
    #[strum(serialize = "iq4_nl")]
    Iq4Nl,
}

impl Feature {
    /// What a back end that lists nothing understands.
    pub const BASELINE: &[Self] =
        &[Self::Paged, Self::Softcap, Self::Sinks, Self::Alibi, Self::Mask, Self::Bias, Self::Fp8];

    /// Every feature of this release. A port names its own instead, since this list will grow.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The name in messages and reports.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// What the kernels for CUDA and for wgpu understand.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(crate) fn of_gpus() -> Vec<Self> {
        use Feature::*;
        [Self::BASELINE, &[KeyRanges, KeyLists, Invariant, Int8, Scales, Q8_0, Q4_0]].concat()
    }

    fn of_dtype(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F8E4M3 | DType::F8E5M2 => Some(Self::Fp8),
            DType::I8 => Some(Self::Int8),
            DType::F32 | DType::F16 | DType::BF16 => None,
            // A block format speaks for its bytes, and no checked spec has the other two.
            DType::U8 | DType::Bool | DType::I32 => None,
        }
    }

    fn of_format(format: KvFormat) -> Option<Self> {
        match format {
            KvFormat::Elements => None,
            KvFormat::Scaled { .. } => Some(Self::Scales),
            KvFormat::Q8_0 => Some(Self::Q8_0),
            KvFormat::Q4_0 => Some(Self::Q4_0),
            KvFormat::Q4_1 => Some(Self::Q4_1),
            KvFormat::Q5_0 => Some(Self::Q5_0),
            KvFormat::Q5_1 => Some(Self::Q5_1),
            KvFormat::Iq4Nl => Some(Self::Iq4Nl),
        }
    }
}

impl Spec {
    /// The features that a device needs to serve this spec, each once.
    pub fn features(&self) -> impl Iterator<Item = Feature> + use<> {
        // There is no `..` here, so a new field does not compile until it has been given a feature.
        let Self {
            q_heads: _,
            kv_heads: _,
            head_dim: _,
            v_head_dim: _,
            dtype,
            k_dtype,
            v_dtype,
            page_size,
            softcap,
            sinks,
            alibi,
            mask,
            bias,
            k_format,
            v_format,
            key_ranges,
            key_lists,
            invariant,
        } = *self;
        let needed = [
            page_size.map(|_| Feature::Paged),
            softcap.then_some(Feature::Softcap),
            sinks.then_some(Feature::Sinks),
            alibi.then_some(Feature::Alibi),
            mask.then_some(Feature::Mask),
            bias.then_some(Feature::Bias),
            key_ranges.map(|_| Feature::KeyRanges),
            key_lists.map(|_| Feature::KeyLists),
            invariant.then_some(Feature::Invariant),
            Feature::of_dtype(dtype),
            Feature::of_dtype(k_dtype),
            Feature::of_dtype(v_dtype),
            Feature::of_format(k_format),
            Feature::of_format(v_format),
        ];
        let is_first = move |&i: &usize| !needed[..i].contains(&needed[i]);
        (0..needed.len()).filter(is_first).filter_map(move |i| needed[i])
    }
}
