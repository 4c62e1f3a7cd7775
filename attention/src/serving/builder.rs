//! The options of a model's cache, and the allocation of its layers.

use super::{CachedLayer, ModelCache, Pool};
use crate::{
    Attention, Backend, DType, DeviceTensor, Error, KvCache, KvLayout, Result, Runtime,
    bucket::BucketSet,
    error::ensure,
    model::{Kind, Layer},
};

type Prepare<'a, D> = Box<dyn FnMut(usize, KvCache<D>) -> Result<KvCache<D>> + 'a>;

/// The options of a [`ModelCache`].
#[must_use]
pub struct ModelCacheBuilder<'a, D: Backend> {
    runtime: &'a Runtime<D>,
    layers: &'a [Layer],
    pages: Box<dyn Fn(&Kind) -> usize + 'a>,
    buckets: Option<&'a BucketSet>,
    prepare: Prepare<'a, D>,
    dry_run: bool,
}

impl<D: Backend> ModelCache<D> {
    /// Chooses buckets, scales, or fewer pages for the layers that have a window.
    pub fn builder<'a>(runtime: &'a Runtime<D>, layers: &'a [Layer]) -> ModelCacheBuilder<'a, D> {
        let (pages, prepare) = (Box::new(|_: &Kind| 0), Box::new(|_, cache| Ok(cache)));
        ModelCacheBuilder { runtime, layers, pages, buckets: None, prepare, dry_run: false }
    }
}

impl<'a, D: Backend> ModelCacheBuilder<'a, D> {
    /// Gives every layer this many pages.
    pub fn pages(self, pages: usize) -> Self {
        self.pages_for(move |_| pages)
    }

    /// Gives each kind of layer a number of pages of its own. A window needs fewer.
    pub fn pages_for(self, pages: impl Fn(&Kind) -> usize + 'a) -> Self {
        Self { pages: Box::new(pages), ..self }
    }

    /// Rounds every step up to one of `buckets`, as [`Attention::with_buckets`] does.
    pub fn buckets(self, buckets: &'a BucketSet) -> Self {
        Self { buckets: Some(buckets), ..self }
    }

    /// Passes each new cache through `prepare` with its layer's index, to give it a checkpoint's
    /// [scales](KvCache::with_scales).
    pub fn each_cache(
        self,
        prepare: impl FnMut(usize, KvCache<D>) -> Result<KvCache<D>> + 'a,
    ) -> Self {
        Self { prepare: Box::new(prepare), ..self }
    }

    /// Whether to store no keys. Steps then take pages and are planned, but cannot attend.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Allocates the caches.
    ///
    /// # Errors
    ///
    /// If there are no layers, a spec is not paged, the device lacks a feature or the memory, or a
    /// layer needs what a step cannot give: key ranges of its own, or compressed entries.
    pub fn build(mut self) -> Result<ModelCache<D>> {
        ensure!(!self.layers.is_empty(), "there are no layers, but a cache needs at least 1");
        let (mut pools, mut layers) = (Vec::new(), Vec::new());
        for index in 0..self.layers.len() {
            let named = |error| match error {
                Error::Invalid(why) => Error::Invalid(format!("layer {index}: {why}")),
                other => other,
            };
            layers.push(self.layer(index, &mut pools, &layers).map_err(named)?);
        }
        Ok(ModelCache { runtime: self.runtime.clone(), pools, layers, skipped: None })
    }

    fn layer(
        &mut self,
        index: usize,
        pools: &mut Vec<Pool<D>>,
        earlier: &[CachedLayer<D>],
    ) -> Result<CachedLayer<D>> {
        let layer @ Layer { spec, .. } = self.layers[index];
        ensure!(
            spec.key_ranges.is_none() && layer.compressed.is_none(),
            "key_ranges and compressed entries need plans of your own: see Attention::plan"
        );
        let pages = (self.pages)(&layer.kind());
        let pool = pools.iter().position(|pool| pool.serves(&layer)).unwrap_or(pools.len());
        if pool == pools.len() {
            pools.push(Pool::new(self.runtime, &layer, pages, self.buckets)?);
        }
        let source = match layer.shares_cache {
            false => Some(index),
            true => earlier.iter().rfind(|other| other.pool == pool).map(|other| other.source),
        };
        let unshared = || Error::Invalid("it shares a cache, but is the first of its kind".into());
        let source = source.ok_or_else(unshared)?;

        let mut cache = None;
        if source == index && !self.dry_run {
            let new = if layer.latent { KvCache::latent } else { KvCache::new };
            let new = new(&Attention::new(self.runtime, spec)?, pages, KvLayout::default())?;
            cache = Some((self.prepare)(index, new)?);
        }
        let upload = |slopes: Vec<f32>| {
            DeviceTensor::from_f32(self.runtime.device(), DType::F32, &[spec.q_heads], &slopes)
        };
        let alibi_slopes = layer.alibi_slopes().map(upload).transpose()?;
        Ok(CachedLayer { layer, pool, source, cache, alibi_slopes })
    }
}

debug_fields!([D: Backend] ModelCacheBuilder<'_, D>: layers);
