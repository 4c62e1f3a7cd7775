//! One layer's attention, and the part of it that a plan depends on.

use crate::{Mask, Result, Spec, bf16, error::ensure, inputs::check_divisor, stored::Stored};

/// What layers must have in common to share a [`Plan`](crate::Plan).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    /// The heads, types and features.
    pub spec: Spec,
    /// The keys that a query sees.
    pub mask: Mask,
}

/// One layer's attention, apart from its weights.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Layer {
    /// The heads, types and features.
    pub spec: Spec,
    /// The keys that a query sees.
    pub mask: Mask,
    /// The value for [`Inputs::scale`](crate::Inputs::scale).
    pub scale: f32,
    /// The value for [`Inputs::softcap`](crate::Inputs::softcap), if the spec turns it on.
    pub softcap: Option<f32>,
    /// Whether V is a view of the start of K, so that only K is stored: see
    /// [`KvCache::latent`](crate::KvCache::latent).
    pub latent: bool,
    /// With key lists, whether each KV head has its own. Otherwise one list serves all heads.
    pub list_for_each_kv_head: bool,
    /// Whether an image's tokens see each other. The spec and the mask are those of text: for a
    /// prompt with images, see [`KeyRanges::from_spans`](crate::KeyRanges::from_spans).
    pub image_spans: bool,
    /// The compressed entries that the layer attends to, besides the keys that its mask shows.
    pub compressed: Option<Compressed>,
    /// Whether the layer reads an earlier layer's cache, and has none of its own.
    pub shares_cache: bool,
    /// The sizes of K and V in the latent form, if this is the expanded one.
    pub(super) latent_head_dims: Option<[usize; 2]>,
    /// Falcon rounds its slopes to bf16, and adds them to the scores before it scales those.
    pub(super) falcon_alibi: bool,
}

/// DeepSeek V4's second set of keys, each of which stands for a run of tokens.
///
/// A query at position `p` sees the first `(p + 1) / rate` entries. Attend to them with a plan of
/// their own, with key ranges and no sinks, and [merge](crate::MergePlan) the two results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Compressed {
    /// Tokens to an entry.
    pub rate: usize,
    /// The entries in each query's key list, if it does not see them all.
    pub listed: Option<usize>,
}

impl Layer {
    /// A layer whose scale is `1 / sqrt(head_dim)`.
    pub fn new(spec: Spec, mask: Mask) -> Self {
        let scale = (spec.head_dim as f64).sqrt().recip() as f32;
        Self {
            spec,
            mask,
            scale,
            softcap: None,
            latent: false,
            list_for_each_kv_head: false,
            image_spans: false,
            compressed: None,
            shares_cache: false,
            latent_head_dims: None,
            falcon_alibi: false,
        }
    }

    /// Sets the factor on `q . k`.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Sets the softcap, and turns it on in the spec.
    pub fn with_softcap(self, softcap: f32) -> Self {
        Self { spec: self.spec.with_softcap(), softcap: Some(softcap), ..self }
    }

    pub(super) fn with_spec(self, spec: Spec) -> Self {
        Self { spec, ..self }
    }

    pub(super) fn with_mask(self, mask: Mask) -> Self {
        Self { mask, ..self }
    }

    /// The layer in its latent form, or as it is if it has none. The scale stays the same.
    pub(super) fn into_latent(mut self) -> Self {
        if let Some([head_dim, v_head_dim]) = self.latent_head_dims.take() {
            (self.spec.kv_heads, self.spec.head_dim, self.spec.v_head_dim) =
                (1, head_dim, v_head_dim);
            (self.spec.v_dtype, self.spec.v_format) = (self.spec.k_dtype, self.spec.k_format);
            self.latent = true;
        }
        self
    }

    /// The spec with which the layer attends to its [compressed](Self::compressed) entries.
    pub(super) fn compressed_spec(&self) -> Option<Spec> {
        let (mut spec, listed) = (self.spec.with_key_ranges(1), self.compressed?.listed);
        spec.sinks = false;
        Some(listed.map_or(spec, |entries| spec.with_key_lists(entries, 1)))
    }

    /// The bytes that each token adds to this layer's cache, in the spec's types and formats.
    ///
    /// An indexer's own keys are not counted.
    pub fn cache_bytes_per_token(&self) -> usize {
        self.key_bytes() + self.compressed_bytes()
    }

    /// The part of [`cache_bytes_per_token`](Self::cache_bytes_per_token) that no window or chunk
    /// lets an engine free, and so grows with the context.
    pub fn lasting_bytes_per_token(&self) -> usize {
        let is_local = self.mask.window_left.or(self.mask.chunk).is_some();
        if is_local { self.compressed_bytes() } else { self.cache_bytes_per_token() }
    }

    fn key_bytes(&self) -> usize {
        if self.shares_cache || !self.mask.causal {
            return 0;
        }
        let [k, v] = Stored::of(&self.spec).map(|stored| self.spec.kv_heads * stored.head_bytes());
        if self.latent { k } else { k + v }
    }

    fn compressed_bytes(&self) -> usize {
        self.compressed.map_or(0, |entries| self.key_bytes().div_ceil(entries.rate.max(1)))
    }

    /// What decides this layer's plan.
    pub fn kind(&self) -> Kind {
        Kind { spec: self.spec, mask: self.mask }
    }

    /// The values for [`Inputs::alibi_slopes`](crate::Inputs::alibi_slopes), if the spec has ALiBi.
    pub fn alibi_slopes(&self) -> Option<Vec<f32>> {
        // The largest power of two of the heads get a geometric series down to 2⁻⁸. The rest take
        // the values halfway between, from the top.
        let series = 1usize << self.spec.q_heads.checked_ilog2()?;
        let slope = |head: usize| {
            let step = if head < series { head as f64 + 1.0 } else { (head - series) as f64 + 0.5 };
            let slope = (-8.0 * step / series as f64).exp2() as f32;
            if self.falcon_alibi { bf16::from_f32(slope).to_f32() * self.scale } else { slope }
        };
        self.spec.alibi.then(|| (0..self.spec.q_heads).map(slope).collect())
    }

    pub(super) fn check(&self) -> Result<()> {
        self.mask.check()?;
        ensure!(self.scale.is_finite(), "scale is {}, but must be finite", self.scale);
        ensure!(
            self.spec.softcap == self.softcap.is_some(),
            "a layer and its spec disagree about the softcap: set it with Layer::with_softcap"
        );
        self.softcap.map_or(Ok(()), |softcap| check_divisor("softcap", softcap))
    }
}
