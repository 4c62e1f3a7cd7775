//! The shape of one serving step, and the limits on it.

use std::ops::Range;

use heedful::{
    Batch, Bucket, Error, KeyRanges, Mask, Result, Sequence, Spec,
    limits::{MAX_KEYS, MAX_SEQS, MAX_TOKENS, check_spec},
    model::MAX_LAYERS,
};

use super::visible::{Keys, of_each_token};
use crate::{KvTypes, kv_types::key_bytes};

/// More than any one device holds.
const MAX_TENSOR_BYTES: u128 = 1 << 39;
/// A page's id is held several times over, which counts when pages are tiny.
const TABLE_BYTES_PER_PAGE: u128 = 32;
const MAX_PAGES: u128 = 1 << 28;
/// Several times a causal prompt of 128k tokens on 64 heads, which takes a CPU many minutes.
const MAX_SCORES: u128 = 2_000_000_000_000;
/// The ranges of a spec that has key ranges and says no more: first keys, and a window.
const PLAUSIBLE_RANGES: (usize, usize) = (4, 1024);

/// The layers and sequences of one step, checked and of a size that can be timed.
#[derive(Debug, Clone, PartialEq)]
pub struct Workload {
    pub(super) name: String,
    pub(super) spec: Spec,
    pub(super) mask: Mask,
    pub(super) scale: Option<f32>,
    pub(super) softcap: f32,
    pub(super) layers: usize,
    pub(super) seqs: Vec<Lengths>,
    /// Whether K and V are stored head after head, in each page or in the whole tensor.
    pub(super) head_major: bool,
    /// Whether V is the first `v_head_dim` elements of K.
    pub(super) latent: bool,
    /// Each token's key ranges.
    pub(super) key_ranges: Option<Vec<Keys>>,
    /// A token's key lists: 1, or one for each KV head.
    pub(super) lists_per_token: usize,
    /// The size of the blocks on the mask tensor's diagonal, unless the mask is random.
    pub(super) mask_block: Option<usize>,
    /// Likewise for the bias.
    pub(super) bias_block: Option<usize>,
    /// The keys at the start of every sequence that are on the same pages.
    pub(super) shared_prefix: usize,
    /// Whether the shared prefix has a plan of its own, and the results are merged.
    pub(super) by_hand: bool,
    pub(super) beside: Option<String>,
    pub(super) at_least: Option<f64>,
}

/// One sequence. Its last new token stands at the position of its last key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Lengths {
    pub tokens: usize,
    pub keys: usize,
}

/// A sequence, and where it starts among the step's tokens and in the joined block tables.
#[derive(Debug, Clone, Copy)]
pub(super) struct Placed {
    pub lengths: Lengths,
    pub first_token: usize,
    pub first_entry: usize,
}

impl Lengths {
    pub fn position(&self, token: usize) -> i64 {
        self.keys as i64 - self.tokens as i64 + token as i64
    }

    pub fn visible_keys(&self, mask: &Mask, token: usize) -> Range<usize> {
        let positions = mask.visible_positions(self.position(token));
        let index = |position: i64| position.clamp(0, self.keys as i64) as usize;
        index(positions.start)..index(positions.end)
    }

    pub fn sequence(&self) -> Sequence {
        Sequence::new(self.tokens, self.keys)
    }
}

impl Workload {
    /// `layers` layers of one kind, on sequences given as `[new tokens, keys]`.
    ///
    /// Each feature that `spec` turns on gets plausible values.
    pub fn new(
        name: &str,
        spec: Spec,
        mask: Mask,
        layers: usize,
        seqs: &[[usize; 2]],
    ) -> Result<Self> {
        Self::draft(name, spec, mask, layers, seqs)?.checked()
    }

    /// A workload whose other fields may be set before it is [`checked`](Self::checked).
    pub(super) fn draft(
        name: &str,
        spec: Spec,
        mask: Mask,
        layers: usize,
        seqs: &[[usize; 2]],
    ) -> Result<Self> {
        check_spec(&spec)?;
        mask.check()?;
        within("layers", layers as u128, 1, MAX_LAYERS as u128)?;
        within("the length of seqs", seqs.len() as u128, 1, MAX_SEQS as u128)?;
        for (index, &[tokens, keys]) in seqs.iter().enumerate() {
            let field = format!("seqs[{index}][0], the new tokens,");
            within(&field, tokens as u128, 0, MAX_TOKENS as u128)?;
            within(&format!("seqs[{index}][1], the keys,"), keys as u128, 0, MAX_KEYS as u128)?;
        }
        let tokens = seqs.iter().map(|&[tokens, _]| tokens as u128).sum();
        within("the sum of new tokens in seqs", tokens, 1, MAX_TOKENS as u128)?;

        let seqs = Vec::from_iter(seqs.iter().map(|&[tokens, keys]| Lengths { tokens, keys }));
        let plausible_ranges = |most_per_query| {
            let (batch, (first, window)) = (seqs.iter().map(Lengths::sequence), PLAUSIBLE_RANGES);
            let first = if most_per_query > 1 { first } else { 0 };
            KeyRanges::first_keys_and_window(&batch.collect(), first, window)
                .map(|all| of_each_token(&all))
        };
        Ok(Self {
            name: name.into(),
            key_ranges: spec.key_ranges.map(plausible_ranges).transpose()?,
            spec,
            mask,
            scale: None,
            softcap: 50.0,
            layers,
            seqs,
            head_major: false,
            latent: false,
            lists_per_token: 1,
            mask_block: None,
            bias_block: None,
            shared_prefix: 0,
            by_hand: false,
            beside: None,
            at_least: None,
        })
    }

    pub(super) fn checked(self) -> Result<Self> {
        check_spec(&self.spec)?;
        self.check_latent().and(self.check_shared_prefix()).map_err(Error::Invalid)?;
        within("the size of the tensors in bytes", self.tensor_bytes(), 0, MAX_TENSOR_BYTES)?;
        within("the number of pages", self.table_len(), 0, MAX_PAGES)?;
        let scores = self.most_pairs() * (self.spec.q_heads * self.layers) as u128;
        within("the number of scores in a step", scores, 0, MAX_SCORES)?;
        Ok(self)
    }

    fn check_latent(&self) -> Result<(), String> {
        let (Spec { head_dim, v_head_dim, .. }, types) = (self.spec, KvTypes::of(&self.spec));
        if self.latent && (v_head_dim > head_dim || types.k != types.v) {
            return Err(format!(
                "latent makes V a part of K, but V is {v_head_dim} of {} and K is {head_dim} of {}",
                types.v, types.k
            ));
        }
        Ok(())
    }

    fn check_shared_prefix(&self) -> Result<(), String> {
        let (prefix, spec) = (self.shared_prefix, self.spec);
        let context = self.seqs.iter().map(|seq| seq.keys.saturating_sub(seq.tokens)).min();
        let by_position = ![Mask::causal(), Mask::full()].contains(&self.mask)
            || (spec.alibi || spec.sinks || spec.mask || spec.bias)
            || (spec.key_ranges.is_some() || spec.key_lists.is_some());
        let rule = match (spec.page_size, context.unwrap_or(0)) {
            _ if prefix == 0 && self.by_hand => "by_hand needs one".into(),
            _ if prefix == 0 => return Ok(()),
            (None, _) => "only a cache shares keys: give a page_size".into(),
            (Some(size), _) if !prefix.is_multiple_of(size) => {
                format!("must be a multiple of page_size, which is {size}")
            }
            (_, context) if prefix > context => {
                format!("a sequence has only {context} keys before its new tokens")
            }
            _ if self.by_hand && by_position => {
                "by_hand takes no window, chunk, sinks, alibi, mask, bias, ranges or lists".into()
            }
            _ => return Ok(()),
        };
        Err(format!("shared_prefix is {prefix}, but {rule}"))
    }

    /// The name that reports and `--only` use.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The same workload, with `words` after its name and that of the one that it is beside.
    #[must_use]
    pub fn with_suffix(&self, words: &str) -> Self {
        let beside = self.beside.clone().map(|name| name + words);
        Self { name: self.name.clone() + words, beside, ..self.clone() }
    }

    /// The kind of layer.
    pub fn spec(&self) -> Spec {
        self.spec
    }

    /// How many layers a step runs.
    pub fn layers(&self) -> usize {
        self.layers
    }

    /// The smallest bucket that would hold the step.
    pub fn shape(&self) -> Bucket {
        Batch::from_iter(self.seqs.iter().map(Lengths::sequence)).shape()
    }

    /// The name of the workload in the same file that this one's speed is compared with.
    pub fn beside(&self) -> Option<&str> {
        self.beside.as_deref()
    }

    /// The ratio of speeds that this one should reach, [`beside`](Self::beside) the other.
    pub fn at_least(&self) -> Option<f64> {
        self.at_least
    }

    pub(super) fn placed(&self) -> impl Iterator<Item = Placed> {
        let (mut first_token, mut first_entry) = (0, 0);
        self.seqs.iter().map(move |&lengths| {
            let placed = Placed { lengths, first_token, first_entry };
            first_token += lengths.tokens;
            first_entry += lengths.keys.div_ceil(self.page_size());
            placed
        })
    }

    pub(super) fn tokens(&self) -> usize {
        self.seqs.iter().map(|seq| seq.tokens).sum()
    }

    pub(super) fn most_keys(&self) -> usize {
        self.seqs.iter().map(|seq| seq.keys).max().unwrap_or(0)
    }

    /// Keys in a page. Without a cache, each key counts as a page of its own.
    pub(super) fn page_size(&self) -> usize {
        self.spec.page_size.unwrap_or(1)
    }

    pub(super) fn shared_pages(&self) -> usize {
        self.shared_prefix / self.page_size()
    }

    /// The pages of a layer, in which those that are shared count once.
    pub(super) fn pages(&self) -> usize {
        self.table_entries() - (self.seqs.len() - 1) * self.shared_pages()
    }

    /// The rows of K and of V, and the keys in each.
    pub(super) fn kv_rows(&self) -> [usize; 2] {
        self.spec.page_size.map_or([1, self.pages()], |size| [self.pages(), size])
    }

    fn table_entries(&self) -> usize {
        self.seqs.iter().map(|seq| seq.keys.div_ceil(self.page_size())).sum()
    }

    /// The entries of the block table, of which there are none without a cache.
    fn table_len(&self) -> u128 {
        self.spec.page_size.map_or(0, |_| self.table_entries() as u128)
    }

    /// The memory of one layer's Q, K, V and output.
    pub(super) fn layer_bytes(&self) -> u128 {
        let slots = self.pages() as u128 * self.page_size() as u128;
        self.query_bytes() + slots * key_bytes(&self.spec, self.latent) as u128
    }

    /// The memory of a step. Layers share one mask tensor, one bias and their key lists.
    pub(super) fn tensor_bytes(&self) -> u128 {
        let per_pair = self.tokens() as u128 * self.most_keys() as u128 * self.bytes_per_pair();
        let shared = per_pair + self.list_bytes() + self.table_len() * TABLE_BYTES_PER_PAGE;
        self.layers as u128 * self.layer_bytes() + shared
    }
}

pub(super) fn within(field: &str, value: u128, min: u128, max: u128) -> Result<()> {
    if (min..=max).contains(&value) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{field} is {value}, but must be from {min} to {max}")))
}
