//! One layer's paged keys and values, for callers who do not bring a cache of their own.

pub(crate) mod side;

pub use side::KvLayout;
use side::Side;

use crate::{
    AppendPlan, Attention, Backend, DeviceTensor, Error, Inputs, Result, Spec, Tensor,
    error::{bail, ensure},
    inputs::check_divisor,
    ledger::Ledger,
    limits::{MAX_PAGES, check_range, check_spec, page_size},
    stored::Stored,
};

/// One layer's paged keys and values on a device, in the spec's formats, with their scales.
///
/// To serve a model, use a [`ModelCache`](crate::ModelCache), which holds one for each layer. On its
/// own, this refuses what it can see to be wrong, such as a new token's key that was never appended.
///
/// ```
/// use heedful::{Attention, DType, KvCache, KvLayout, Runtime, Spec, Tensor};
///
/// let spec = Spec::new(8, 2, 64, DType::F32).paged(16);
/// let attention = Attention::new(&Runtime::cpu()?, spec)?;
/// let mut cache = KvCache::new(&attention, 100, KvLayout::TokenMajor)?;
///
/// // Three new tokens go to the first slots of page 5.
/// let new = Tensor::from_slice(&[0.5; 3 * 2 * 64], &[3, 2, 64])?;
/// cache.append(&attention.plan_append(&[80, 81, 82])?, new, new)?;
/// let inputs = cache.inputs(Tensor::from_slice(&[1.0; 3 * 8 * 64], &[3, 8, 64])?)?;
/// # Ok::<(), heedful::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache<D: Backend> {
    k: Side<D>,
    /// `None` in a latent cache.
    v: Option<Side<D>>,
    v_stored: Stored,
    page_size: usize,
    ledger: Ledger,
}

impl<D: Backend> KvCache<D> {
    /// Allocates `pages` zeroed pages for a paged spec.
    ///
    /// A [scaled](crate::KvFormat::Scaled) format gets scales for each token and head, which
    /// [`append`](Self::append) computes.
    ///
    /// # Errors
    ///
    /// If the spec is not paged, or the device lacks the memory.
    pub fn new(attention: &Attention<D>, pages: usize, layout: KvLayout) -> Result<Self> {
        Self::allocate(attention, pages, layout, false)
    }

    /// A cache for latent attention (MLA), which stores only K: V is the first `v_head_dim`
    /// elements of each key. Write to it with [`append_latent`](Self::append_latent).
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), or if the spec's V is not stored just as the start of its K is.
    pub fn latent(attention: &Attention<D>, pages: usize, layout: KvLayout) -> Result<Self> {
        let [k, v] = Stored::of(&attention.spec());
        v.check_is_start_of(&k)?;
        Self::allocate(attention, pages, layout, true)
    }

    fn allocate(
        attention: &Attention<D>,
        pages: usize,
        layout: KvLayout,
        latent: bool,
    ) -> Result<Self> {
        let (spec, device) = (attention.spec(), attention.runtime().device());
        check_range("pages", pages, 0..=MAX_PAGES)?;
        let [k, v_stored] = Stored::of(&spec);
        let side = |stored| Side::new(device, &spec, stored, pages, layout);
        let (k, v) = (side(k)?, (!latent).then(|| side(v_stored)).transpose()?);
        Ok(Self { k, v, v_stored, page_size: page_size(&spec)?, ledger: Ledger::default() })
    }

    /// Stores K and V divided by these scales, as 8-bit floats need.
    ///
    /// # Errors
    ///
    /// If a scale is not positive and finite, or something has been appended.
    pub fn with_scales(mut self, k_scale: f32, v_scale: f32) -> Result<Self> {
        self.check_unused("with_scales")?;
        check_divisor("k_scale", k_scale)?;
        check_divisor("v_scale", v_scale)?;
        ensure!(
            self.v.is_some() || v_scale == k_scale,
            "v_scale is {v_scale}, but in a latent cache must be k_scale, {k_scale}"
        );
        self.k.scale = Some(k_scale);
        self.v.iter_mut().for_each(|v| v.scale = Some(v_scale));
        Ok(self)
    }

    /// Uses a checkpoint's calibrated scales, which all tokens share, in place of scales for each
    /// token.
    ///
    /// Each is `[kv_heads, groups]`, or `None` to leave that side as it is.
    ///
    /// # Errors
    ///
    /// If that side's format is not [scaled](crate::KvFormat::Scaled), the length is wrong, a
    /// scale is not positive and finite, or something has been appended.
    pub fn with_calibrated_scales(
        mut self,
        device: &D,
        k_scales: Option<&[f32]>,
        v_scales: Option<&[f32]>,
    ) -> Result<Self> {
        self.check_unused("with_calibrated_scales")?;
        k_scales.map_or(Ok(()), |scales| self.k.calibrate(device, scales))?;
        if let Some(scales) = v_scales {
            self.v.as_mut().ok_or_else(|| has_no_values("v_scales"))?.calibrate(device, scales)?;
        }
        Ok(self)
    }

    fn check_unused(&self, call: &str) -> Result<()> {
        let is_unused = !self.ledger.is_used();
        ensure!(is_unused, "{call} would change the keys that have been appended: call it first");
        Ok(())
    }

    /// Writes new keys and values, `[tokens, kv_heads, dim]`, to the slots of `plan`.
    pub fn append(
        &mut self,
        plan: &AppendPlan<D>,
        k: Tensor<'_, D::Memory>,
        v: Tensor<'_, D::Memory>,
    ) -> Result<()> {
        self.store(plan, k, Some(v)).map(|()| self.ledger.record(plan.written()))
    }

    /// Like [`append`](Self::append), for a [latent](Self::latent) cache.
    pub fn append_latent(&mut self, plan: &AppendPlan<D>, k: Tensor<'_, D::Memory>) -> Result<()> {
        self.store(plan, k, None).map(|()| self.ledger.record(plan.written()))
    }

    pub(crate) fn store(
        &mut self,
        plan: &AppendPlan<D>,
        k: Tensor<'_, D::Memory>,
        v: Option<Tensor<'_, D::Memory>>,
    ) -> Result<()> {
        // Two formats can have blocks of one size, so the tensors' shapes would not show this.
        let (own, given) = (self.k.stored.format, plan.spec().k_format);
        ensure!(own == given, "the plan's k_format is {given}, but the cache's is {own}");
        let (own, given) = (self.v_stored.format, plan.spec().v_format);
        ensure!(own == given, "the plan's v_format is {given}, but the cache's is {own}");
        let values = match (&mut self.v, v) {
            (Some(values), Some(v)) => Some(values.appending(v)?),
            (None, None) => None,
            (None, Some(_)) => return Err(has_no_values("v")),
            (Some(_), None) => bail!("the cache is not latent, so needs v too"),
        };
        plan.write(self.k.appending(k)?, values)
    }

    /// Copies each `(from, to)` pair of pages with their scales, as
    /// [`copy_pages`](crate::copy_pages) does.
    pub fn copy_pages(&mut self, device: &D, copies: &[(usize, usize)]) -> Result<()> {
        self.k.copy_pages(device, copies)?;
        self.v.as_mut().map_or(Ok(()), |v| v.copy_pages(device, copies))?;
        self.ledger.copy_pages(self.page_size, copies);
        Ok(())
    }

    /// The inputs with which `q` attends to this cache, its scales included.
    pub fn inputs<'a>(&'a self, q: Tensor<'a, D::Memory>) -> Result<Inputs<'a, D::Memory>> {
        let mut inputs = self.fill(Inputs::new(q, q, q))?;
        inputs.ledger = Some(&self.ledger);
        Ok(inputs)
    }

    /// `inputs` with this cache for K and V.
    pub(crate) fn fill<'a>(
        &'a self,
        mut inputs: Inputs<'a, D::Memory>,
    ) -> Result<Inputs<'a, D::Memory>> {
        (inputs.k, inputs.v) = (self.k.input(self.k.stored)?, self.values().input(self.v_stored)?);
        Ok(inputs)
    }

    /// K and V as they are stored. In a latent cache both are K.
    pub fn tensors(&self) -> [&DeviceTensor<D>; 2] {
        [&self.k.tensor, &self.values().tensor]
    }

    /// The scale tensors of K and V as they are stored, where their formats have them.
    pub fn scale_tensors(&self) -> [Option<&DeviceTensor<D>>; 2] {
        [self.k.scales.as_ref(), self.values().scales.as_ref()]
    }

    /// The device memory that the cache holds, its scales included.
    pub fn bytes(&self) -> usize {
        self.k.bytes() + self.v.as_ref().map_or(0, Side::bytes)
    }

    fn values(&self) -> &Side<D> {
        self.v.as_ref().unwrap_or(&self.k)
    }
}

fn has_no_values(name: &str) -> Error {
    Error::Invalid(format!("{name} is given, but a latent cache stores only keys"))
}

/// The bytes that one token's key and value take in a [`KvCache`] of `spec`, scales included.
///
/// # Errors
///
/// If the spec is invalid.
pub fn kv_bytes_per_token(spec: &Spec) -> Result<usize> {
    check_spec(spec)?;
    Ok(Stored::of(spec).iter().map(|stored| spec.kv_heads * stored.head_bytes()).sum())
}
