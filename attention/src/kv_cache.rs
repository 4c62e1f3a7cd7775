//! One layer's paged keys and values, for callers who do not bring a cache of their own.

use crate::{
    AppendPlan, Attention, Backend, DeviceTensor, Error, Inputs, Result, Strided, Tensor,
    inputs::check_divisor,
    limits::{MAX_PAGES, check_range},
};

/// The order of a page's elements in memory. Results do not depend on it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvLayout {
    /// `[pages, page_size, kv_heads, dim]`, also called NHD.
    #[default]
    TokenMajor,
    /// `[pages, kv_heads, page_size, dim]`, also called HND.
    HeadMajor,
}

impl KvLayout {
    /// Views a cache that is stored in this layout as `[pages, page_size, kv_heads, dim]`.
    pub fn as_token_major<V>(self, cache: Strided<V>) -> Result<Strided<V>> {
        match self {
            Self::TokenMajor => Ok(cache),
            Self::HeadMajor => cache.transpose(1, 2),
        }
    }
}

/// One layer's paged keys and values on a device, with their quantisation scales.
#[derive(Debug)]
pub struct KvCache<D: Backend> {
    k: DeviceTensor<D>,
    v: DeviceTensor<D>,
    layout: KvLayout,
    k_scale: f32,
    v_scale: f32,
}

impl<D: Backend> KvCache<D> {
    /// Allocates `pages` zeroed pages for a paged spec.
    pub fn new(attention: &Attention<D>, pages: usize, layout: KvLayout) -> Result<Self> {
        let (spec, device) = (attention.spec(), attention.runtime().device());
        let page_size = page_size(&spec)?;
        check_range("pages", pages, 0..=MAX_PAGES)?;
        let zeros = |dtype, dim| {
            let shape = match layout {
                KvLayout::TokenMajor => [pages, page_size, spec.kv_heads, dim],
                KvLayout::HeadMajor => [pages, spec.kv_heads, page_size, dim],
            };
            DeviceTensor::zeros(device, dtype, &shape)
        };
        let (k, v) = (zeros(spec.k_dtype, spec.head_dim)?, zeros(spec.v_dtype, spec.v_head_dim)?);
        Ok(Self { k, v, layout, k_scale: 1.0, v_scale: 1.0 })
    }

    /// Stores K and V divided by these scales, as 8-bit floats need. Set them before any append.
    pub fn with_scales(self, k_scale: f32, v_scale: f32) -> Result<Self> {
        check_divisor("k_scale", k_scale)?;
        check_divisor("v_scale", v_scale)?;
        Ok(Self { k_scale, v_scale, ..self })
    }

    /// Writes new keys and values, `[tokens, kv_heads, dim]`, to the slots of `plan`.
    pub fn append(
        &mut self,
        plan: &AppendPlan<D>,
        k: Tensor<'_, D::Memory>,
        v: Tensor<'_, D::Memory>,
    ) -> Result<()> {
        let k_cache = self.layout.as_token_major(self.k.view_mut())?;
        let v_cache = self.layout.as_token_major(self.v.view_mut())?;
        let keys = plan.checked_keys(k, k_cache, self.k_scale)?;
        let values = plan.checked_values(v, v_cache, self.v_scale)?;
        plan.launch(keys)?;
        plan.launch(values)
    }

    /// The inputs with which `q` attends to this cache, its scales included.
    pub fn inputs<'a>(&'a self, q: Tensor<'a, D::Memory>) -> Result<Inputs<'a, D::Memory>> {
        let k = self.layout.as_token_major(self.k.view())?;
        let v = self.layout.as_token_major(self.v.view())?;
        Ok(Inputs::new(q, k, v).kv_scales(self.k_scale, self.v_scale))
    }

    /// K and V as they are stored.
    pub fn tensors(&self) -> [&DeviceTensor<D>; 2] {
        [&self.k, &self.v]
    }
}

pub(crate) fn page_size(spec: &crate::Spec) -> Result<usize> {
    let message = "the spec has no page_size, so it has no cache: see Spec::paged";
    spec.page_size.ok_or_else(|| Error::Invalid(message.into()))
}
