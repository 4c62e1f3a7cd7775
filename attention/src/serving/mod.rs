//! A whole model's paged cache, and the step that keeps its pages, keys and plans in agreement.

mod builder;
mod pool;
mod step;

use std::{collections::HashSet, fmt, ops::Range};

pub use builder::ModelCacheBuilder;
use pool::{Pool, Shape};
pub use step::Step;

use crate::{
    Backend, DeviceTensor, Error, KvCache, Result, Runtime, error::ensure, model::Layer,
    prefill::Group,
};

/// The paged keys and values of every layer of a model, with the pages that each sequence holds.
///
/// A [`Step`] copies shared pages, appends, attends and frees in the one order that is right.
/// Sequences go by any `u64` that the caller likes, and begin with their first step.
///
/// ```
/// use heedful::{DType, Mask, ModelCache, Runtime, Spec, Tensor, TensorMut, model::Layer};
///
/// let layer = Layer::new(Spec::new(1, 1, 1, DType::F32).paged(16), Mask::causal());
/// let mut cache = ModelCache::new(&Runtime::cpu()?, &[layer], 100)?;
///
/// // Sequence 7 has two new tokens, and sequence 9 has one.
/// let mut step = cache.step(&[(7, 2), (9, 1)])?;
/// let (zeros, mut out) = (Tensor::from_slice(&[0.0; 3], &[3, 1, 1])?, [0.0; 3]);
/// let v = Tensor::from_slice(&[2.0, 4.0, 8.0], &[3, 1, 1])?;
/// step.attend(0, zeros, zeros, v, TensorMut::from_slice(&mut out, &[3, 1, 1])?)?;
/// step.finish()?;
/// assert_eq!((out, cache.seq_len(7)), ([2.0, 3.0, 8.0], 2));
/// # Ok::<(), heedful::Error>(())
/// ```
pub struct ModelCache<D: Backend> {
    runtime: Runtime<D>,
    /// One for each kind of layer, so that those with a window can give pages back. Never empty.
    pools: Vec<Pool<D>>,
    layers: Vec<CachedLayer<D>>,
    /// The layer that the last step left out, if nothing has told the caller yet.
    skipped: Option<usize>,
}

struct CachedLayer<D: Backend> {
    layer: Layer,
    pool: usize,
    /// The layer whose cache this one reads: itself, unless it shares one.
    source: usize,
    /// `None` if it shares one, and in a dry run.
    cache: Option<KvCache<D>>,
    alibi_slopes: Option<DeviceTensor<D>>,
}

impl<D: Backend> ModelCache<D> {
    /// Allocates `pages` pages for each of `layers`, whose specs must be paged.
    ///
    /// # Errors
    ///
    /// As [`ModelCacheBuilder::build`].
    pub fn new(runtime: &Runtime<D>, layers: &[Layer], pages: usize) -> Result<Self> {
        Self::builder(runtime, layers).pages(pages).build()
    }

    /// Begins a step in which each `(sequence, tokens)` has that many new tokens. They lie end to
    /// end in the step's tensors, in this order.
    ///
    /// # Errors
    ///
    /// If a sequence comes twice or has no new token, the step does not [fit](Self::fits), or it is
    /// beyond the buckets. Every sequence then has the keys that it had.
    pub fn step(&mut self, sequences: &[(u64, usize)]) -> Result<Step<'_, D>> {
        Step::begin(self, sequences, Shape::Packed)
    }

    /// Like [`step`](Self::step), where the tokens of a span, such as an image, see each other in
    /// the layers that have [`image_spans`](Layer::image_spans). Each sequence has a list of spans.
    pub fn step_with_spans(
        &mut self,
        sequences: &[(u64, usize)],
        spans: &[Vec<Range<usize>>],
    ) -> Result<Step<'_, D>> {
        ensure!(
            self.layers.iter().any(|cached| cached.layer.image_spans),
            "spans are given, but no layer has image_spans"
        );
        Step::begin(self, sequences, Shape::Spans(spans))
    }

    /// Like [`step`](Self::step), in the layout and the bucket of a `group` of prompts.
    /// `sequence_of` names the sequence of each prompt's index.
    pub fn step_in(
        &mut self,
        group: &Group,
        sequence_of: impl Fn(usize) -> u64,
    ) -> Result<Step<'_, D>> {
        let (positions, mut sequences) = (group.positions(), Vec::new());
        let tokens = group.first_token_indices().into_iter().zip(group.last_token_indices());
        for (prompt, (first, last)) in group.prompts().zip(tokens) {
            let (sequence, context) = (sequence_of(prompt), positions[first]);
            let keys = self.seq_len(sequence);
            ensure!(
                context == keys as i64,
                "prompt {prompt} follows {context} cached keys, but sequence {sequence} has {keys}"
            );
            sequences.push((sequence, last + 1 - first));
        }
        Step::begin(self, &sequences, Shape::Grouped(group, &sequence_of))
    }

    /// In a [dry run](ModelCacheBuilder::dry_run), takes the pages of a step and plans nothing.
    pub fn advance(&mut self, sequences: &[(u64, usize)]) -> Result<()> {
        let is_dry = self.layers.iter().all(|cached| cached.cache.is_none());
        ensure!(is_dry, "advance would leave keys unwritten, so it is only for a dry run");
        self.make_room(sequences)?;
        for pool in &mut self.pools {
            pool.take_pages(sequences)?;
            let _nothing_is_stored = pool.pages.take_copies();
        }
        Ok(())
    }

    fn make_room(&mut self, sequences: &[(u64, usize)]) -> Result<()> {
        if let Some(layer) = self.skipped.take() {
            return Err(skipped(layer));
        }
        let mut listed = HashSet::new();
        for &(sequence, tokens) in sequences {
            ensure!(listed.insert(sequence), "sequence {sequence} comes twice in one step");
            ensure!(tokens > 0, "sequence {sequence} has 0 new tokens, but must have at least 1");
        }
        self.pools.iter_mut().try_for_each(|pool| pool.make_room(sequences))
    }

    /// Whether there are pages for this step. To make room, it may give up those that windows hide.
    pub fn fits(&mut self, sequences: &[(u64, usize)]) -> bool {
        self.pools.iter_mut().all(|pool| pool.make_room(sequences).is_ok())
    }

    /// Starts `child` with the keys of `parent`. They share pages until one of them writes to one.
    ///
    /// # Errors
    ///
    /// If there is no sequence `parent`, or `child` has keys already.
    pub fn fork(&mut self, parent: u64, child: u64) -> Result<()> {
        self.pools.iter_mut().try_for_each(|pool| pool.pages.fork(parent, child))
    }

    /// Keeps only the first `seq_len` keys of a sequence, as after drafts are rejected.
    ///
    /// # Errors
    ///
    /// If it is shorter than that, or its next token would see keys that a window has let go.
    /// Nothing has then changed.
    pub fn truncate(&mut self, sequence: u64, seq_len: usize) -> Result<()> {
        self.pools.iter().try_for_each(|pool| pool.pages.check_truncate(sequence, seq_len))?;
        self.pools.iter_mut().try_for_each(|pool| pool.pages.truncate(sequence, seq_len))
    }

    /// Gives up now the pages that a window or chunk hides from a sequence's later tokens.
    ///
    /// Otherwise they are kept until its next step, or until pages run short, so that its last
    /// step's tokens can still be [taken back](Self::truncate).
    pub fn free_hidden(&mut self, sequence: u64) {
        self.pools.iter_mut().for_each(|pool| pool.free_hidden(sequence));
    }

    /// Forgets a sequence, and frees those of its pages that no other holds.
    pub fn free(&mut self, sequence: u64) {
        self.pools.iter_mut().for_each(|pool| pool.pages.free(sequence));
    }

    /// How many tokens a sequence has had, which is the position of its next.
    pub fn seq_len(&self, sequence: u64) -> usize {
        self.pools[0].pages.seq_len(sequence)
    }

    /// The pages that no sequence holds, in the kind of layer that has the fewest.
    pub fn free_pages(&self) -> usize {
        self.pools.iter().map(|pool| pool.pages.free_pages()).min().unwrap_or(0)
    }

    /// For each kind of layer, in the order of their first layers, the most pages held at once.
    pub fn peak_pages(&self) -> Vec<usize> {
        self.pools.iter().map(|pool| pool.pages.peak_pages()).collect()
    }

    /// The device memory that all layers' keys, values and scales take.
    pub fn bytes(&self) -> usize {
        self.layers.iter().flat_map(|cached| &cached.cache).map(KvCache::bytes).sum()
    }
}

fn skipped(layer: usize) -> Error {
    Error::Invalid(format!(
        "a step ended before layer {layer} had attended, so its tokens have been taken back"
    ))
}

impl<D: Backend> fmt::Debug for ModelCache<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut cache = f.debug_struct("ModelCache");
        cache.field("layers", &self.layers.len()).field("free_pages", &self.free_pages());
        cache.finish_non_exhaustive()
    }
}
