//! One pass through a model's layers.

use heedful_hal::reserve;

use super::{ModelCache, Shape, skipped};
use crate::{Backend, Error, Inputs, Outputs, Result, Tensor, error::ensure};

/// One pass through a model, which has its pages and its plans. Call [`attend`](Self::attend) for
/// each layer, and then [`finish`](Self::finish).
///
/// A step that ends before every layer has stored its keys is taken back, so a sequence never has
/// keys in only some layers.
#[must_use]
pub struct Step<'a, D: Backend> {
    cache: &'a mut ModelCache<D>,
    /// Each sequence, and the keys that it had before.
    sequences: Vec<(u64, usize)>,
    positions: Vec<i64>,
    /// For each layer, whether its cache still lacks the step's keys.
    is_due: Vec<bool>,
    /// Whether the caller knows that the step may be taken back.
    is_told: bool,
    is_planned: bool,
}

impl<'a, D: Backend> Step<'a, D> {
    pub(super) fn begin(
        cache: &'a mut ModelCache<D>,
        sequences: &[(u64, usize)],
        shape: Shape<'_>,
    ) -> Result<Self> {
        cache.make_room(sequences)?;
        let mut step = Self {
            sequences: sequences.iter().map(|&(id, _)| (id, cache.seq_len(id))).collect(),
            positions: Vec::new(),
            is_due: cache.layers.iter().map(|cached| cached.cache.is_some()).collect(),
            is_told: false,
            is_planned: false,
            cache,
        };
        if let Shape::Grouped(group, _) = shape {
            step.positions = group.positions();
        } else {
            for (&(_, tokens), &(_, context)) in sequences.iter().zip(&step.sequences) {
                reserve(&mut step.positions, tokens)?;
                step.positions.extend((context as i64..).take(tokens));
            }
        }
        let ModelCache { runtime, pools, layers, .. } = &mut *step.cache;
        for (index, pool) in pools.iter_mut().enumerate() {
            let (slots, copies) = (pool.take_pages(sequences), pool.pages.take_copies());
            let of_pool = layers.iter_mut().filter(|it| it.pool == index && !copies.is_empty());
            for cache in of_pool.flat_map(|cached| &mut cached.cache) {
                cache.copy_pages(runtime.device(), &copies)?;
            }
            pool.plan(sequences, slots?, shape)?;
        }
        step.is_planned = true;
        Ok(step)
    }

    /// Each token's position in its sequence, for rotary or learned embeddings. Padding has 0.
    pub fn positions(&self) -> &[i64] {
        &self.positions
    }

    /// Stores a layer's new keys and values, and attends with the layer's scale, softcap and slopes.
    ///
    /// `q`, `k` and `v` are `[tokens, heads, dim]`, or in a group `[rows, tokens, heads, dim]`. A
    /// latent layer has `None` for `v`, and one that shares another's cache has `None` for both.
    ///
    /// # Errors
    ///
    /// If a tensor does not fit the layer or the step. Nothing has then been written.
    pub fn attend<'t>(
        &mut self,
        layer: usize,
        q: Tensor<'t, D::Memory>,
        k: impl Into<Option<Tensor<'t, D::Memory>>>,
        v: impl Into<Option<Tensor<'t, D::Memory>>>,
        outputs: impl Into<Outputs<'t, D::Memory>>,
    ) -> Result<()> {
        self.attend_with(layer, q, k, v, outputs, |inputs| inputs)
    }

    /// Like [`attend`](Self::attend), where `more` adds the layer's other inputs, such as its
    /// [sinks](Inputs::sinks) or [key lists](Inputs::key_indices).
    pub fn attend_with<'t>(
        &mut self,
        layer: usize,
        q: Tensor<'t, D::Memory>,
        k: impl Into<Option<Tensor<'t, D::Memory>>>,
        v: impl Into<Option<Tensor<'t, D::Memory>>>,
        outputs: impl Into<Outputs<'t, D::Memory>>,
        more: impl FnOnce(Inputs<'t, D::Memory>) -> Inputs<'t, D::Memory>,
    ) -> Result<()> {
        let layers = self.cache.layers.len();
        ensure!(layer < layers, "the layer is {layer}, but the cache has {layers}");
        let numbers = self.cache.layers[layer].layer;
        // The cache takes the place of K and V later, once it is no longer being written.
        let inputs = Inputs::new(q, q, q).scale(numbers.scale);
        let inputs = more(numbers.softcap.map_or(inputs, |softcap| inputs.softcap(softcap)));
        let result = self.run(layer, inputs, [k.into(), v.into()], outputs.into());
        self.is_told = result.is_err();
        result
    }

    fn run(
        &mut self,
        layer: usize,
        inputs: Inputs<'_, D::Memory>,
        [k, v]: [Option<Tensor<'_, D::Memory>>; 2],
        mut outputs: Outputs<'_, D::Memory>,
    ) -> Result<()> {
        ensure!(
            !inputs.describes_kv(),
            "layer {layer} is given a scale or a format for K or V, but its cache keeps those: see \
             ModelCacheBuilder::each_cache"
        );
        let ModelCache { pools, layers, .. } = &mut *self.cache;
        let (source, (append, plan)) = (layers[layer].source, pools[layers[layer].pool].plans());
        if source == layer {
            let unkeyed = || Error::Invalid(format!("k is not given, but layer {layer} stores it"));
            let k = k.ok_or_else(unkeyed)?;
            plan.check(inputs_of(layers, layer, inputs)?, outputs.reborrow())?;
            layers[layer].cache.iter_mut().try_for_each(|cache| cache.store(append, k, v))?;
            self.is_due[layer] = false;
        } else {
            let is_bare = k.is_none() && v.is_none();
            ensure!(is_bare, "k or v is given, but layer {layer} reads layer {source}'s cache");
            ensure!(!self.is_due[source], "layer {layer} must attend after layer {source}");
        }
        plan.run(inputs_of(layers, layer, inputs)?, outputs.reborrow())
    }

    /// Ends the step.
    ///
    /// # Errors
    ///
    /// If a layer has not attended. The step has then been taken back.
    pub fn finish(mut self) -> Result<()> {
        self.is_told = true;
        self.first_due().map_or(Ok(()), |layer| Err(skipped(layer)))
    }

    /// Takes the step back, as if it had never begun.
    pub fn cancel(mut self) {
        self.is_planned = false;
    }

    fn first_due(&self) -> Option<usize> {
        self.is_due.iter().position(|&is_due| is_due)
    }
}

fn inputs_of<'a, D: Backend>(
    layers: &'a [super::CachedLayer<D>],
    layer: usize,
    inputs: Inputs<'a, D::Memory>,
) -> Result<Inputs<'a, D::Memory>> {
    let dry = || Error::Invalid("the cache is for a dry run, so it cannot attend".into());
    let inputs = layers[layers[layer].source].cache.as_ref().ok_or_else(dry)?.fill(inputs)?;
    let slopes = layers[layer].alibi_slopes.as_ref().filter(|_| inputs.alibi_slopes.is_none());
    Ok(slopes.map_or(inputs, |slopes| inputs.alibi_slopes(slopes.view())))
}

impl<D: Backend> Drop for Step<'_, D> {
    fn drop(&mut self) {
        if self.is_planned && self.first_due().is_none() {
            return;
        }
        self.cache.skipped = self.first_due().filter(|_| self.is_planned && !self.is_told);
        for &(sequence, seq_len) in &self.sequences {
            self.cache.pools.iter_mut().for_each(|pool| pool.pages.take_back(sequence, seq_len));
        }
    }
}

debug_fields!([D: Backend] Step<'_, D>: sequences);
