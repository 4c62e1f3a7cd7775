//! One layer's tensors and numbers.

mod check;
mod outputs;

pub(crate) use check::{cache_axes, check_divisor};
use heedful_hal::Memory;
pub use outputs::Outputs;

use crate::{
    KeyLists, KvFormat, Result, Spec, Tensor,
    error::{bail, ensure},
    ledger::Ledger,
};

/// What one layer attends over. Give just the optional inputs that its [`Spec`] turns on.
///
/// Shapes are written `[tokens, ..]` for packed sequences. Each may have an axis of rows before
/// that, for padded ones.
///
/// ```
/// use heedful::{DType, Inputs, Spec, Tensor};
///
/// let (q, kv) = ([0.0; 3 * 4 * 16], [0.0; 10 * 2 * 16]);
/// let q = Tensor::from_slice(&q, &[3, 4, 16])?;
/// let kv = Tensor::from_slice(&kv, &[10, 2, 16])?;
/// let inputs = Inputs::new(q, kv, kv).scale(0.2).softcap(50.0);
/// assert_eq!(inputs.spec()?, Spec::new(4, 2, 16, DType::F32).with_softcap());
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Inputs<'a, M: Memory + ?Sized = [u8]> {
    q: Tensor<'a, M>,
    pub(crate) k: StoredInput<Tensor<'a, M>>,
    pub(crate) v: StoredInput<Tensor<'a, M>>,
    scale: Option<f32>,
    softcap: Option<f32>,
    sinks: Option<Tensor<'a, M>>,
    pub(crate) alibi_slopes: Option<Tensor<'a, M>>,
    mask: Option<Tensor<'a, M>>,
    bias: Option<Tensor<'a, M>>,
    key_indices: Option<Tensor<'a, M>>,
    index_block: Option<usize>,
    /// What has been written to K and V, if they are a `KvCache`.
    pub(crate) ledger: Option<&'a Ledger>,
}

/// K, or V.
#[derive(Debug, Clone, Copy)]
pub(crate) struct StoredInput<T> {
    pub tensor: T,
    pub scale: Option<f32>,
    pub scales: Option<T>,
    pub format: Option<KvFormat>,
}

impl<'a, M: Memory + ?Sized> Inputs<'a, M> {
    /// `q` is `[tokens, q_heads, head_dim]`. `k` and `v` are `[keys, kv_heads, dim]`, or for a
    /// paged spec `[pages, page_size, kv_heads, dim]`; transpose a head-major cache to that.
    /// In a block [format](KvFormat) they are u8, and their last axis holds a head's bytes.
    pub fn new(q: Tensor<'a, M>, k: Tensor<'a, M>, v: Tensor<'a, M>) -> Self {
        let (scale, softcap, sinks, alibi_slopes, mask, bias) = Default::default();
        Self {
            q,
            k: StoredInput { tensor: k, scale: None, scales: None, format: None },
            v: StoredInput { tensor: v, scale: None, scales: None, format: None },
            scale,
            softcap,
            sinks,
            alibi_slopes,
            mask,
            bias,
            key_indices: None,
            index_block: None,
            ledger: None,
        }
    }

    /// The factor on `q . k`. The default is `1 / sqrt(head_dim)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// The factors that K and V are multiplied by as they are read. The defaults are 1, but i8
    /// with no tensor of scales has no default.
    pub fn kv_scales(self, k_scale: f32, v_scale: f32) -> Self {
        self.k_scale(k_scale).v_scale(v_scale)
    }

    /// The first of [`kv_scales`](Self::kv_scales) alone.
    pub fn k_scale(mut self, scale: f32) -> Self {
        self.k.scale = Some(scale);
        self
    }

    /// The second of [`kv_scales`](Self::kv_scales) alone.
    pub fn v_scale(mut self, scale: f32) -> Self {
        self.v.scale = Some(scale);
        self
    }

    /// Replaces each score by `softcap * tanh(score / softcap)`.
    pub fn softcap(self, softcap: f32) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    /// `[q_heads]` in f32: for each head, a logit that takes probability but has no value.
    pub fn sinks(self, sinks: Tensor<'a, M>) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// `[q_heads]` in f32: each score loses its head's slope times the distance to the key.
    pub fn alibi_slopes(self, slopes: Tensor<'a, M>) -> Self {
        Self { alibi_slopes: Some(slopes), ..self }
    }

    /// `[tokens, q_heads, keys]` in bool, where false hides a key. Keys count from each sequence's
    /// first, so a mask that is as wide as all the packed keys, or as a left-padded row, is refused.
    /// Any axis but the last may have size 1, and is then broadcast.
    pub fn mask(self, mask: Tensor<'a, M>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Shaped like a [`mask`](Self::mask), in f32, and added to the scores. `-inf` hides a key.
    pub fn bias(self, bias: Tensor<'a, M>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// `[tokens, kv_heads or 1, entries]` in i32: each query sees only the keys that it lists.
    ///
    /// An entry names a key, or a block of the spec's `index_block` keys, counted from the
    /// sequence's first. The host never reads the lists, so an indexer may write them on the
    /// device: entries need no order, and one that is negative or past the sequence's end is
    /// skipped. A list is a set, so an entry that is repeated counts once.
    pub fn key_indices(self, indices: Tensor<'a, M>) -> Self {
        Self { key_indices: Some(indices), ..self }
    }

    /// Tells [`spec`](Self::spec) how many keys an entry of [`key_indices`](Self::key_indices)
    /// names, if not 1. A plan knows that already, and refuses any other number.
    pub fn index_block(self, keys: usize) -> Self {
        Self { index_block: Some(keys), ..self }
    }

    /// K's scales, for [`KvFormat::Scaled`]: in f32, shaped like K but with a last axis of groups.
    /// Any other axis may have size 1, and is then broadcast.
    pub fn k_scales(mut self, scales: Tensor<'a, M>) -> Self {
        self.k.scales = Some(scales);
        self
    }

    /// Like [`k_scales`](Self::k_scales), for V.
    pub fn v_scales(mut self, scales: Tensor<'a, M>) -> Self {
        self.v.scales = Some(scales);
        self
    }

    /// Tells [`spec`](Self::spec) which blocks a K of u8 holds. A plan knows that already, and
    /// refuses any other format.
    pub fn k_format(mut self, format: KvFormat) -> Self {
        self.k.format = Some(format);
        self
    }

    /// Like [`k_format`](Self::k_format), for V.
    pub fn v_format(mut self, format: KvFormat) -> Self {
        self.v.format = Some(format);
        self
    }

    /// Whether K or V has been given a scale, scales or a format.
    pub(crate) fn describes_kv(&self) -> bool {
        let sides = [self.k, self.v];
        sides.iter().any(|it| it.scale.is_some() || it.scales.is_some() || it.format.is_some())
    }

    /// The spec that takes just these inputs, for callers who start from tensors.
    ///
    /// If K and V are a cache, add [`Spec::paged`]. Add too the options that belong to no
    /// tensor, such as key ranges.
    ///
    /// # Errors
    ///
    /// If Q, K or V has no axes for heads and their size, or a head is no whole number of blocks.
    pub fn spec(&self) -> Result<Spec> {
        let [q_heads, head_dim] = heads_and_dim("q", &self.q)?;
        let [kv_heads, _] = heads_and_dim("k", &self.k.tensor)?;
        let lists = |indices| KeyLists {
            entries: last_axis(&indices),
            index_block: self.index_block.unwrap_or(1),
        };
        Ok(Spec {
            v_head_dim: self.v.head_dim("v")?,
            k_dtype: self.k.tensor.dtype(),
            v_dtype: self.v.tensor.dtype(),
            k_format: self.k.format(),
            v_format: self.v.format(),
            softcap: self.softcap.is_some(),
            sinks: self.sinks.is_some(),
            alibi: self.alibi_slopes.is_some(),
            mask: self.mask.is_some(),
            bias: self.bias.is_some(),
            key_lists: self.key_indices.map(lists),
            ..Spec::new(q_heads, kv_heads, head_dim, self.q.dtype())
        })
    }
}

impl<M: Memory + ?Sized> StoredInput<Tensor<'_, M>> {
    fn format(&self) -> KvFormat {
        let scaled = self.scales.map(|scales| KvFormat::Scaled { groups: last_axis(&scales) });
        self.format.filter(|&format| format != KvFormat::Elements).or(scaled).unwrap_or_default()
    }

    fn head_dim(&self, name: &str) -> Result<usize> {
        let ([_, len], format) = (heads_and_dim(name, &self.tensor)?, self.format());
        let Some(bytes) = format.block_bytes() else { return Ok(len) };
        ensure!(
            len.is_multiple_of(bytes),
            "a head of {name} has {len} bytes, but a block of {format} has {bytes}"
        );
        Ok((len / bytes).saturating_mul(KvFormat::BLOCK_LEN))
    }
}

fn heads_and_dim<M: Memory + ?Sized>(name: &str, tensor: &Tensor<'_, M>) -> Result<[usize; 2]> {
    match *tensor.shape() {
        [_, heads, dim] | [_, _, heads, dim] => Ok([heads, dim]),
        ref shape => bail!(
            "{name} has shape {shape:?}, but must have 3 or 4 axes that end with heads and dim"
        ),
    }
}

fn last_axis<M: Memory + ?Sized>(tensor: &Tensor<'_, M>) -> usize {
    tensor.shape().last().copied().unwrap_or(1)
}

impl<M: Memory + ?Sized> Clone for Inputs<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M: Memory + ?Sized> Copy for Inputs<'_, M> {}
